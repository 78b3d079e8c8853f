"""Feeds captured segments, in whatever order they came, to the sniffers and the DNS digest."""

from turnout.core.protocols import Answer
from turnout.core.sniffing import INCOMPLETE, Incomplete, sniff_stream
from turnout.dns import wire
from turnout.dns.digest import digest

MAX_HELD_SEGMENTS = 256
MAX_HELD_BYTES = 1 << 16
MAX_STRAY_SEGMENTS = 8  # looked through for a hello when the handshake was not captured
SEQUENCES = 1 << 32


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
