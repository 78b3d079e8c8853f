"""Groups packets into flows, and tells who began each one.

TCP segments are put back in order before they reach the sniffers and the DNS reader.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import ip_address
from socket import IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_TCP, IPPROTO_UDP

from turnout.core.addresses import Endpoint
from turnout.core.app_protocols import Candidates, datagram_protocol, stream_protocols
from turnout.core.private import is_private_address
from turnout.core.protocols import Answer
from turnout.core.sniffing import INCOMPLETE, Incomplete, QuicSniffer, sniff_stream
from turnout.dns import wire
from turnout.dns.digest import digest
from turnout.ext.packets import Packet
from turnout.replay.capture import Seen
from turnout.router.flow import Flow
from turnout.tun.crafting import ACK, FIN, RST, SYN

MAX_HELD_SEGMENTS = 256
MAX_HELD_BYTES = 1 << 16
MAX_STRAY_SEGMENTS = 8  # looked through for a hello when the handshake was not captured
MAX_OPENING = 1024
SEQUENCES = 1 << 32

MAX_OPEN_FLOWS = 65_536
IDLE = 300.0  # for all but an open TCP connection, which only a new SYN ends
_FIRST_UNPRIVILEGED, _FIRST_EPHEMERAL = 1024, 32_768
_ECHOES = {IPPROTO_ICMP: (b"\x08", b"\x00"), IPPROTO_ICMPV6: (b"\x80", b"\x81")}


class _Reordering:
    """One direction of a TCP connection. Of bytes sent twice, the first copy counts."""

    def __init__(self, start: int | None) -> None:
        self.next = start
        self.held: dict[int, bytes] = {}

    def add(self, sequence: int, data: bytes) -> bytes:
        """The bytes that are now in order."""
        if len(data) > len(self.held.get(sequence, b"")):
            self.held[sequence] = data
        if (start := self.next) is None:
            return b""
        half, ready = SEQUENCES // 2, b""
        for offset, at in sorted(((at - start + half) % SEQUENCES - half, at) for at in self.held):
            if offset > len(ready):
                break
            ready += self.held.pop(at)[len(ready) - offset :]
        self.next = (start + len(ready)) % SEQUENCES
        return ready

    @property
    def is_full(self) -> bool:
        held = self.held.values()
        return len(held) > MAX_HELD_SEGMENTS or sum(map(len, held)) > MAX_HELD_BYTES


class StreamSniffer:
    def __init__(self, start: int | None) -> None:
        self._stream = _Reordering(start)
        self._data = b""

    def feed(self, sequence: int, data: bytes) -> str | Incomplete | None:
        stream = self._stream
        if stream.next is None and sniff_stream(data) is not None:
            stream.next = sequence
        if ready := stream.add(sequence, data):
            self._data += ready
            return sniff_stream(self._data)
        astray = stream.next is None and len(stream.held) >= MAX_STRAY_SEGMENTS
        return None if astray or stream.is_full else INCOMPLETE


class DnsStream:
    """The messages that a DNS server sends over TCP."""

    def __init__(self, start: int) -> None:
        self._stream = _Reordering(start)
        self._data = b""

    def feed(self, sequence: int, data: bytes) -> list[bytes]:
        data = self._data + self._stream.add(sequence, data)
        messages, at = [], 0
        while (end := at + 2 + int.from_bytes(data[at : at + 2])) <= len(data):
            messages.append(data[at + 2 : end])
            at = end
        self._data = data[at:]
        return messages

    @property
    def is_stuck(self) -> bool:
        return self._stream.is_full


def answer_in(reply: bytes) -> Answer | None:
    """None for a message that answers nothing. Raises `ValueError` for a damaged one."""
    if wire.flags_of(reply) & (wire.QR | wire.OPCODE | wire.TC | wire.RCODE) != wire.QR:
        return None
    # The question comes from the reply, since the query may not have been captured.
    query = wire.read_query(bytes(4) + reply[4:6] + bytes(6) + reply[wire.HEADER.size :])
    if query is None or query.error == wire.FORMERR:
        raise ValueError("no question")
    if query.error or reply[6:8] == bytes(2):
        return None
    return digest(query, reply, ipv6=True, strip_ech=False).answer


_Key = tuple[int, Endpoint, Endpoint]


@dataclass(slots=True, eq=False)
class Track:
    protocol: int
    client: Endpoint
    server: Endpoint
    started: float
    last_seen: float
    start: int | None = None  # the sequence number of the client's first byte
    server_start: int | None = None
    closed: bool = False
    packets: int = 0
    sent: int = 0
    received: int = 0
    sniffing: bool = True
    sniffed: str | None = None
    protocols: Candidates = ()  # by the first bytes; empty until there are some
    opening: bytes = b""  # those bytes, while more could tell
    reader: StreamSniffer | QuicSniffer | DnsStream | None = None
    flows: list[Flow] = field(default_factory=list)  # as each configuration judges it

    def identify(self, packet: Packet, payload: bytes, from_client: bool) -> None:
        if len(self.protocols) == 1 or not payload:
            return
        if self.protocol == IPPROTO_UDP:
            self.protocols = (datagram_protocol(payload),) if from_client else ()
        elif self.protocol != IPPROTO_TCP:
            return
        elif not from_client:
            self.protocols = self.protocols or ("ssh" if payload.startswith(b"SSH-") else None,)
        elif (
            self.start is None
            or sequence_of(packet) == (self.start + len(self.opening)) % SEQUENCES
        ):
            data = self.opening + payload
            self.protocols = stream_protocols(data)
            if len(data) > MAX_OPENING:  # only an HTTP request's first line is so long
                self.protocols = self.protocols[:1]
            self.opening = data if self.protocols[1:] else b""

    def is_over(self, now: float) -> bool:
        return now - self.last_seen > IDLE and (self.closed or self.protocol != IPPROTO_TCP)


def sequence_of(packet: Packet) -> int:
    """Of a TCP segment's first byte of data."""
    return (_number(packet, 4) + bool(packet.flags & SYN)) % SEQUENCES


def _number(packet: Packet, offset: int) -> int:
    at = packet.header_size + offset
    return int.from_bytes(packet.data[at : at + 4])


class Tracker:
    def __init__(self, is_named: Callable[[str], bool], on_end: Callable[[Track], None]) -> None:
        self._is_named, self._on_end = is_named, on_end
        self._open: OrderedDict[_Key, Track] = OrderedDict()
        self.crowded_out = 0

    def follow(self, seen: Seen, now: float) -> tuple[Track, bool] | None:
        """The packet's flow, and whether the client sent it. None for ICMP other than ping."""
        packet = seen.packet
        protocol, flags = packet.protocol, packet.flags
        sender = packet.source, packet.source_port
        receiver = packet.destination, packet.destination_port
        if protocol in _ECHOES:
            if packet.payload[:1] not in _ECHOES[protocol]:
                return None
            identifier = int.from_bytes(packet.payload[4:6])
            sender, receiver = (sender[0], identifier), (receiver[0], identifier)
        key = (protocol, sender, receiver) if sender < receiver else (protocol, receiver, sender)
        track = self._open.get(key)
        if track is not None and (track.is_over(now) or (flags & SYN and _reopens(track, packet))):
            self._on_end(self._open.pop(key))
            track = None
        if track is None:
            self._make_room(now)
            begun_by_sender = self._begun_by_sender(seen)
            client, server = (sender, receiver) if begun_by_sender else (receiver, sender)
            track = self._open[key] = Track(protocol, client, server, now, now)
        self._open.move_to_end(key)
        track.last_seen = now
        track.packets += 1
        if from_client := sender == track.client:
            track.sent += seen.size
        else:
            track.received += seen.size
        if flags & SYN and from_client:
            track.start = sequence_of(packet)
        elif flags & SYN:
            track.server_start = sequence_of(packet)
            if track.start is None and flags & ACK:
                track.start = _number(packet, 8)
        elif flags & (FIN | RST):
            track.closed = True
        return track, from_client

    def end_all(self) -> None:
        while self._open:
            self._on_end(self._open.popitem(last=False)[1])

    def _make_room(self, now: float) -> None:
        while self._open:
            is_over = next(iter(self._open.values())).is_over(now)
            if not is_over and len(self._open) < MAX_OPEN_FLOWS:
                return
            _, oldest = self._open.popitem(last=False)
            self.crowded_out += not (is_over or oldest.closed)
            self._on_end(oldest)

    def _begun_by_sender(self, seen: Seen) -> bool:
        packet = seen.packet
        if packet.protocol in _ECHOES:
            return packet.payload[:1] == _ECHOES[packet.protocol][0]
        if packet.flags & SYN:
            return not packet.flags & ACK
        if packet.protocol == IPPROTO_TCP and isinstance(sniff_stream(seen.payload), str):
            return True
        sender = self._signs_of_server(packet.source, packet.source_port)
        if sender <= self._signs_of_server(packet.destination, packet.destination_port):
            return True
        to_many = packet.destination == "255.255.255.255"
        return to_many or ip_address(packet.destination).is_multicast or _opens_quic(seen)

    def _signs_of_server(self, address: str, port: int) -> tuple[bool, ...]:
        """The strongest sign first."""
        return (
            port < _FIRST_UNPRIVILEGED,
            self._is_named(address),
            not is_private_address(address),
            port < _FIRST_EPHEMERAL,
        )


def _opens_quic(seen: Seen) -> bool:
    return seen.packet.protocol == IPPROTO_UDP and isinstance(QuicSniffer().feed(seen.payload), str)


def _reopens(track: Track, syn: Packet) -> bool:
    """Whether a SYN begins another connection between the same ports."""
    if syn.flags & ACK:
        return track.closed and track.server_start not in (None, sequence_of(syn))
    if track.start != sequence_of(syn):
        return True
    return track.closed and track.server_start is not None  # else it is a refused SYN, sent again
