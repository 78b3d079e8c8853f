"""IP packets: parsing, reassembly, the refusals made from them, and TCP's translation."""

import struct
from socket import IPPROTO_TCP, IPPROTO_UDP

from fuzz.inputs import SEPARATOR, exact, joined
from turnout.core.addresses import pack
from turnout.ext.packets import Packet, checksum, parse
from turnout.ext.translation import Translation
from turnout.tun import crafting

MAX_LENGTH = 4096
WORDS = [SEPARATOR, b"\x45\0", b"\x60\0\0\0", b"\x2c", b"\x20\0", bytes(10) + b"\xff\xff"]

_LISTENER = ("198.18.0.1", "fd00::1")
_PORT = 7000
_translation = Translation(pack(_LISTENER[0]), _PORT, pack(_LISTENER[1]), _PORT)


def run(data: bytes) -> None:
    reassembler, slots = crafting.Reassembler(now=lambda: 0), []
    try:
        for part in data.split(SEPARATOR, 16):
            checksum(exact(part))
            _translation.rewrite(exact(part))
            packet = parse(exact(part))
            if packet is not None and packet.is_fragment:
                packet = reassembler.add(packet)
            if packet is None:
                continue
            assert packet.data.endswith(packet.payload) and packet.header_size <= len(packet.data)
            if packet.protocol == IPPROTO_UDP:
                _answer_udp(packet)
            elif packet.protocol == IPPROTO_TCP:
                reset = parse(crafting.reset_for(packet))
                assert reset and reset.ends == _reversed(packet)
                if packet.flags & crafting.SYN:
                    slots.append(_translation.open(packet))
                    _translate(packet, slots[-1])
    finally:
        for slot in slots:
            _translation.close(slot)
    assert _translation.count == 0


def _reversed(packet: Packet) -> tuple[str, int, str, int]:
    return *packet.ends[2:], *packet.ends[:2]


def _answer_udp(packet: Packet) -> None:
    client, remote = packet.ends[:2], packet.ends[2:]
    assert parse(crafting.port_unreachable(client, remote, packet.payload))
    reply = parse(crafting.datagram(remote, client, packet.payload))
    assert reply and (reply.ends, reply.payload) == (_reversed(packet), packet.payload)
    if len(pieces := crafting.split(reply.data)) > 1:
        reassembler = crafting.Reassembler()
        whole = [reassembler.add(parse(piece)) for piece in reversed(pieces)][-1]
        assert whole and (whole.ends, whole.payload) == (reply.ends, reply.payload)


def _translate(syn: Packet, slot: int) -> None:
    """There and back, with the payload and the checksum's worth kept."""
    if syn.source in _LISTENER and syn.source_port == _PORT:
        return
    inward = parse(_translation.rewrite(exact(syn.data)))
    assert inward and (inward.source_port, inward.destination_port) == (slot, _PORT)
    assert (inward.payload, _sum(inward)) == (syn.payload, _sum(syn))
    outward = parse(_translation.rewrite(exact(crafting.reset_for(inward))))
    assert outward and outward.ends == _reversed(syn) and _sum(outward) == 0


def _sum(packet: Packet) -> int:
    addresses = packet.data[8:40] if packet.data[0] >> 4 == 6 else packet.data[12:20]
    segment = packet.data[packet.header_size :]
    return checksum(addresses + struct.pack("!HH", 6, len(segment)) + segment) % 0xFFFF


def seeds() -> list[bytes]:
    found = []
    for client, remote in (("10.0.0.2", "192.0.2.1"), ("fd00::99", "2001:db8::1")):
        udp = crafting.datagram((client, 4000), (remote, 53), b"query")
        long = crafting.datagram((client, 4000), (remote, 53), bytes(1300))
        segment = struct.pack("!HHIIBBHHH", 4000, 443, 1, 0, 0x50, crafting.SYN, 100, 0, 0)
        syn = bytearray(crafting.datagram((client, 0), (remote, 0), bytes(12))[:-20] + segment)
        syn[6 if ":" in client else 9] = IPPROTO_TCP
        fin = syn[:-7] + bytes([crafting.FIN]) + syn[-6:]
        found += [udp, joined(*crafting.split(long)), joined(syn, fin)]
    options = syn[:4] + b"\0\x1c\0" + syn[7:40] + b"\6" + bytes(7) + syn[40:]
    return [*found, bytes(options)]
