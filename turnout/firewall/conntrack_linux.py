"""The kernel's connection table, over netlink.

The messages are packed here, since pyroute2 takes about a millisecond for each and some are on
the path of a flow's first packet.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from turnout.core import marks
from turnout.core.addresses import family_of, pack, unpack
from turnout.firewall.netlink import (
    CREATE,
    NESTED,
    REQUEST,
    attach_filter,
    attribute,
    attributes,
    netfilter_socket,
)

_NEW, _GET, _DELETE = 0x100, 0x101, 0x102
_ACKNOWLEDGE, _DUMP = 0x4, 0x300
_ERROR, _DONE = 2, 3
_ORIGINAL, _STATUS, _PROTOCOL_INFO, _MARK, _SENT, _RECEIVED, _MASK = 1, 3, 4, 8, 9, 10, 21
_REPLY, _TIMEOUT, _ID = 2, 7, 12
_DESTROYED = 1 << 2  # the group of those events
_SO_RCVBUFFORCE = 33
_ENDINGS_BYTES = 1 << 20  # room for some two thousand
_MAX_ENDINGS = 4096
_TRANSLATED = 0x30
_TCP_CLOSING = range(6, 9)  # LAST_ACK, TIME_WAIT and CLOSE
# Where a ping's id, type and code go, and the type of a request.
_PING = {socket.IPPROTO_ICMP: (4, 8), socket.IPPROTO_ICMPV6: (7, 128)}


class Ends(NamedTuple):
    """A connection as its first packet showed it. A ping's id stands in for the source port."""

    protocol: int
    source: str
    source_port: int
    destination: str
    destination_port: int

    def reversed(self) -> "Ends":
        return Ends(
            self.protocol, self.destination, self.destination_port, self.source, self.source_port
        )


class Tracked(NamedTuple):
    ends: Ends
    mark: int  # Turnout's bits alone; DIRECT whether or not its hello has been read
    translated: bool
    closed: bool
    sent: int
    received: int
    id: int


class Conntrack:
    """Not for use by two threads at once."""

    def __init__(self) -> None:
        self._socket = netfilter_socket()

    def get(self, ends: Ends) -> Tracked | None:
        found = list(self._ask(_GET, _ACKNOWLEDGE, family_of(ends.source), _tuple(ends)))
        return found[0] if found else None

    def delete(self, ends: Ends) -> None:
        list(self._ask(_DELETE, _ACKNOWLEDGE, family_of(ends.source), _tuple(ends)))

    def revoke(self, tracked: Tracked) -> None:
        """Takes its verdict from a connection, whose next packet is then judged again."""
        if tracked.translated:
            self.delete(tracked.ends)
        else:  # deleted, it could come back as an inbound flow if the far end spoke next
            self.set_mark(tracked.ends, marks.REVOKED)

    def clear_mark(self, ends: Ends) -> None:
        self.set_mark(ends, 0)

    def set_mark(self, ends: Ends, mark: int) -> None:
        list(self._ask(_NEW, _ACKNOWLEDGE, family_of(ends.source), _tuple(ends) + _marked(mark)))

    def create(self, ends: Ends, mark: int, seconds: int) -> None:
        """With no translation."""
        fields = _tuple(ends) + _tuple(ends.reversed(), _REPLY) + _marked(mark)
        fields += attribute(_TIMEOUT, seconds.to_bytes(4))
        list(self._ask(_NEW, _ACKNOWLEDGE | CREATE, family_of(ends.source), fields))

    def prolong(self, ends: Ends, seconds: int) -> None:
        """Holds until the connection's next packet, which sets its state's timeout again."""
        timeout = attribute(_TIMEOUT, seconds.to_bytes(4))
        list(self._ask(_NEW, _ACKNOWLEDGE, family_of(ends.source), _tuple(ends) + timeout))

    def dump(self, mark: int | None = None) -> list[Tracked]:
        return list(self._ask(_GET, _DUMP, 0, b"" if mark is None else _marked(mark)))

    def stream(self, mark: int, mask: int) -> Iterator[Tracked]:
        """Ask nothing else until it has ended."""
        return self._ask(_GET, _DUMP, 0, _marked(mark, mask))

    def close(self) -> None:
        self._socket.close()

    def _ask(self, kind: int, flags: int, family: int, fields: bytes) -> Iterator[Tracked]:
        header = struct.pack("=IHHIIB3x", 20 + len(fields), kind, REQUEST | flags, 0, 0, family)
        self._socket.send(header + fields)
        while True:
            batch, at = self._socket.recv(65536), 0
            while at < len(batch):
                size, kind = struct.unpack_from("=IH", batch, at)
                if kind in (_ERROR, _DONE):
                    (code,) = struct.unpack_from("=i", batch, at + 16)
                    if -code not in (0, errno.ENOENT, errno.EINVAL):
                        raise OSError(-code, os.strerror(-code))
                    return
                yield _tracked(attributes(batch[at + 20 : at + size]))
                at += (size + 3) & ~3


class Endings:
    """The last state of each direct or WireGuard connection that the kernel has dropped."""

    def __init__(self) -> None:
        self.overflowed = False
        self._socket = netfilter_socket()
        try:
            self._socket.setblocking(False)
            with contextlib.suppress(PermissionError):  # in a user namespace
                self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _ENDINGS_BYTES)
            _keep_only_carried(self._socket)
            self._socket.bind((0, _DESTROYED))
        except OSError:
            self._socket.close()
            raise

    def drain(self) -> list[bytes]:
        """Each is for `ending`."""
        messages = []
        for _ in range(_MAX_ENDINGS):
            try:
                messages.append(self._socket.recv(4096))
            except BlockingIOError:
                break
            except OSError:
                self.overflowed = True
        return messages

    def close(self) -> None:
        self._socket.close()


def ending(message: bytes) -> Tracked:
    return _tracked(attributes(message[20:]))


def _keep_only_carried(listener: socket.socket) -> None:
    """A classic BPF filter on the top byte of the mark."""
    steps = [
        (0x00, 0, 0, 20),  # A = where the attributes begin
        (0x01, 0, 0, _MARK),  # X = the one to find
        (0x20, 0, 0, 0xFFFFF00C),  # A = its offset, by SKF_AD_NLATTR
        (0x15, 7, 0, 0),  # none: drop
        (0x07, 0, 0, 0),  # X = A
        (0x50, 0, 0, 4),  # A = the first byte of its value
        (0x54, 0, 0, marks.DIRECT_MASK >> 24),
        (0x15, 2, 0, marks.DIRECT >> 24),  # direct: keep
        (0x54, 0, 0, marks.EXITS_MASK >> 24),
        (0x15, 0, 1, marks.EXITS[0] >> 24),  # an exit: keep
        (0x06, 0, 0, 0xFFFF),
        (0x06, 0, 0, 0),
    ]
    attach_filter(listener, steps)


def _marked(mark: int, mask: int = marks.MASK) -> bytes:
    return attribute(_MARK, mark.to_bytes(4)) + attribute(_MASK, mask.to_bytes(4))


def _tuple(ends: Ends, direction: int = _ORIGINAL) -> bytes:
    first = 3 if ":" in ends.source else 1
    addresses = attribute(first, pack(ends.source)) + attribute(first + 1, pack(ends.destination))
    transport = attribute(1, bytes([ends.protocol]))
    if ends.protocol in _PING:
        at, request = _PING[ends.protocol]
        transport += attribute(at, ends.source_port.to_bytes(2))
        transport += attribute(at + 1, bytes([request])) + attribute(at + 2, b"\0")
    else:
        transport += attribute(2, ends.source_port.to_bytes(2))
        transport += attribute(3, ends.destination_port.to_bytes(2))
    parts = attribute(1 | NESTED, addresses) + attribute(2 | NESTED, transport)
    return attribute(direction | NESTED, parts)


def _tracked(fields: dict[int, bytes]) -> Tracked:
    parts = attributes(fields[_ORIGINAL])
    source, destination = map(unpack, attributes(parts[1]).values())
    transport = attributes(parts[2])
    protocol = transport[1][0]
    source_port = transport.get(_PING[protocol][0] if protocol in _PING else 2, b"")
    state = b""
    if protocol == socket.IPPROTO_TCP and _PROTOCOL_INFO in fields:
        state = attributes(attributes(fields[_PROTOCOL_INFO]).get(1, b"")).get(1, b"")
    mark = int.from_bytes(fields.get(_MARK, b"")) & marks.MASK
    return Tracked(
        Ends(
            protocol,
            source,
            int.from_bytes(source_port),
            destination,
            int.from_bytes(transport.get(3, b"")),
        ),
        mark=marks.DIRECT if mark in (marks.UNCHECKED, marks.CHECKING) else mark,
        translated=bool(int.from_bytes(fields.get(_STATUS, b"")) & _TRANSLATED),
        closed=int.from_bytes(state) in _TCP_CLOSING,
        sent=int.from_bytes(attributes(fields.get(_SENT, b"")).get(2, b"")),
        received=int.from_bytes(attributes(fields.get(_RECEIVED, b"")).get(2, b"")),
        id=int.from_bytes(fields.get(_ID, b"")),
    )
