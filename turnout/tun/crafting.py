"""Builds the packets that the daemon sends, and splits and joins IP fragments."""

import random
import struct
import time
from collections.abc import Callable
from socket import IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_TCP, IPPROTO_UDP

from turnout.core.addresses import Endpoint, pack
from turnout.ext.packets import Packet, checksum, parse
from turnout.router.shares import FairCache

FIN, SYN, RST, ACK = 1, 2, 4, 16
MAX_UDP_PAYLOAD = 65_507
_HOP_LIMIT = 64
_CHECKSUM_AT = {IPPROTO_TCP: 16, IPPROTO_UDP: 6, IPPROTO_ICMP: 2, IPPROTO_ICMPV6: 2}

MAX_UNFINISHED = 256
MAX_PIECES = 128
TIMEOUT = 5.0
_PIECE = 1216  # with any headers, within the 1280 bytes that every link carries
_IPV6_FRAGMENT = 44


def datagram(source: Endpoint, destination: Endpoint, payload: bytes) -> bytes:
    header = struct.pack("!HHHH", source[1], destination[1], 8 + len(payload), 0)
    return _packet(source[0], destination[0], IPPROTO_UDP, header + payload)


def is_syn(packet: Packet) -> bool:
    """Whether it opens a TCP connection."""
    return packet.protocol == IPPROTO_TCP and packet.flags & (SYN | ACK) == SYN


def sequence_of(segment: Packet) -> int:
    return int.from_bytes(segment.data[segment.header_size + 4 : segment.header_size + 8])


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


def echo_reply(ping: Packet) -> bytes:
    kind = b"\x81" if ping.protocol == IPPROTO_ICMPV6 else b"\0"
    return _packet(ping.destination, ping.source, ping.protocol, kind + ping.payload[1:])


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


def split(data: bytes) -> list[bytes]:
    size = 40 if data[0] >> 4 == 6 else (data[0] & 15) * 4
    header, body, identity = data[:size], data[size:], random.randrange(1, 1 << 16)
    pieces = []
    for offset in range(0, len(body), _PIECE):
        part, more = body[offset : offset + _PIECE], offset + _PIECE < len(body)
        if data[0] >> 4 == 6:
            extension = struct.pack("!BBHI", header[6], 0, offset | more, identity)
            pieces.append(_ipv6(header, _IPV6_FRAGMENT, extension + part))
        else:
            pieces.append(_ipv4(header, identity, more << 13 | offset // 8, part))
    return pieces


class _Unfinished:
    def __init__(self, started: float) -> None:
        self.started = started
        self.parts: dict[int, bytes] = {}
        self.size: int | None = None


class Reassembler:
    """Joins the packets that reach the TUN in fragments."""

    def __init__(self, now: Callable[[], float] = lambda: time.monotonic()) -> None:
        self._now = now
        self._unfinished: FairCache[tuple[str, int, int], _Unfinished] = FairCache(MAX_UNFINISHED)

    def add(self, piece: Packet) -> Packet | None:
        """The whole packet, once this piece completes it."""
        data, at = piece.data, piece.header_size
        if is_ipv6 := ":" in piece.source:
            protocol, _, field, identity = struct.unpack_from("!BBHI", data, at)
            offset, more, part = field & ~7, field & 1, data[at + 8 :]
        else:
            identity, field, _, protocol = struct.unpack_from("!HHBB", data, 4)
            offset, more, part = (field & 0x1FFF) * 8, field & 0x2000, data[at:]
        key = piece.destination, protocol, identity
        whole = self._unfinished.pop(piece.source, key)
        if whole is None or self._now() - whole.started > TIMEOUT:
            whole = _Unfinished(self._now())
        whole.parts[offset] = part
        if not more:
            whole.size = offset + len(part)
        held = sum(map(len, whole.parts.values()))
        if at + max(held, offset + len(part)) > 0xFFFF or len(whole.parts) > MAX_PIECES:
            return None
        if whole.size is None or held < whole.size:
            self._unfinished.put(piece.source, key, whole)
            return None
        body = b""
        for offset, part in sorted(whole.parts.items()):
            if offset != len(body):  # overlaps are dropped (RFC 5722)
                return None
            body += part
        if len(body) != whole.size:  # pieces beyond the last
            return None
        joined = parse(
            _ipv6(data, protocol, body) if is_ipv6 else _ipv4(data[:at], identity, 0, body)
        )
        return None if joined is None or joined.is_fragment else joined


def _ipv4(header: bytes, identity: int, field: int, body: bytes) -> bytes:
    changed = struct.pack("!HHH", len(header) + len(body), identity, field)
    return with_ipv4_checksum(header[:2] + changed + header[8:]) + body


def _ipv6(header: bytes, protocol: int, body: bytes) -> bytes:
    return header[:4] + struct.pack("!HB", len(body), protocol) + header[7:40] + body
