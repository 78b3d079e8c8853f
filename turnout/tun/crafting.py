"""The packets that the daemon makes: UDP replies and refusals."""

import struct
from socket import IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_TCP, IPPROTO_UDP

from turnout.core.addresses import Endpoint, pack
from turnout.ext.packets import Packet, checksum, parse

FIN, SYN, RST, ACK = 1, 2, 4, 16
MAX_UDP_PAYLOAD = 65_507
_HOP_LIMIT = 64
_CHECKSUM_AT = {IPPROTO_TCP: 16, IPPROTO_UDP: 6, IPPROTO_ICMP: 2, IPPROTO_ICMPV6: 2}


def datagram(source: Endpoint, destination: Endpoint, payload: bytes) -> bytes:
    header = struct.pack("!HHHH", source[1], destination[1], 8 + len(payload), 0)
    return _packet(source[0], destination[0], IPPROTO_UDP, header + payload)


def reset_for(packet: Packet) -> bytes:
    """The reset that a closed port answers with (RFC 9293, section 3.10.7.1)."""
    sequence, acknowledged = struct.unpack_from("!II", packet.data, packet.header_size + 4)
    if packet.flags & ACK:
        numbers, flags = (acknowledged, 0), RST
    else:
        length = len(packet.payload) + bool(packet.flags & SYN) + bool(packet.flags & FIN)
        numbers, flags = (0, (sequence + length) & 0xFFFFFFFF), RST | ACK
    ports = packet.destination_port, packet.source_port
    segment = struct.pack("!HHIIBBHHH", *ports, *numbers, 5 << 4, flags, 0, 0, 0)
    return _packet(packet.destination, packet.source, IPPROTO_TCP, segment)


def port_unreachable(client: Endpoint, destination: Endpoint, payload: bytes) -> bytes:
    protocol, kind = (IPPROTO_ICMPV6, b"\1\4") if ":" in client[0] else (IPPROTO_ICMP, b"\3\3")
    quoted = datagram(client, destination, payload)[:512]
    return _packet(destination[0], client[0], protocol, kind + bytes(6) + quoted)


def with_checksum(packet: Packet) -> Packet:
    """Finishes the checksum of TCP or UDP, which the kernel may have left to the hardware."""
    header, body = packet.data[: packet.header_size], packet.data[packet.header_size :]
    addresses = pack(packet.source) + pack(packet.destination)
    return parse(header + _checksummed(addresses, packet.protocol, body)) or packet


def with_ipv4_checksum(header: bytes) -> bytes:
    blank = header[:10] + b"\0\0" + header[12:]
    return header[:10] + checksum(blank).to_bytes(2) + header[12:]


def _packet(source: str, destination: str, protocol: int, body: bytes) -> bytes:
    addresses = pack(source) + pack(destination)
    body = _checksummed(addresses, protocol, body)
    if len(addresses) == 32:
        return struct.pack("!IHBB", 6 << 28, len(body), protocol, _HOP_LIMIT) + addresses + body
    header = struct.pack("!BBHIBBH", 0x45, 0, 20 + len(body), 0, _HOP_LIMIT, protocol, 0)
    return with_ipv4_checksum(header + addresses) + body


def _checksummed(addresses: bytes, protocol: int, body: bytes) -> bytes:
    pseudo = (
        b"" if protocol == IPPROTO_ICMP else addresses + struct.pack("!HH", protocol, len(body))
    )
    before, after = body[: _CHECKSUM_AT[protocol]], body[_CHECKSUM_AT[protocol] + 2 :]
    return before + (checksum(pseudo + before + bytes(2) + after) or 0xFFFF).to_bytes(2) + after
