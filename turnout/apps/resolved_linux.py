"""Finds the sockets of the programs that may be waiting for systemd-resolved.

nss-resolve keeps a Varlink connection open for the length of each look-up, so the asker is at the
other end of one. That holds only while resolved has no other kind of client, and then none is
named. Its stub on port 53 has none, since that port is captured.

`BusLookUps` monitors the system bus for D-Bus clients. It gets only the calls of resolved's look-up
methods and resolved's replies, and reads only their headers.
"""

import asyncio
import errno
import functools
import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from turnout.apps.process_model import Socket

BUS_SOCKET = "/run/dbus/system_bus_socket"
PING_TIMEOUT = 1.0
LOOK_UP_TIMEOUT = 120.0  # resolved's own

_BUS = "org.freedesktop.DBus"
_CALL, _RETURN, _ERROR = 1, 2, 3
_PATH, _INTERFACE, _MEMBER, _REPLY_SERIAL, _DESTINATION, _SENDER, _SIGNATURE = 1, 2, 3, 5, 6, 7, 8
_FIXED_HEADER = 16
_MATCHES = (
    *(
        f"type='method_call',path='/org/freedesktop/resolve1',member='Resolve{what}'"
        for what in ("Hostname", "Address", "Record", "Service")
    ),
    *(f"type='{kind}',sender='org.freedesktop.resolve1'" for kind in ("method_return", "error")),
)

VARLINK_SOCKET = "/run/systemd/resolve/io.systemd.Resolve"
LATE_START_SECONDS = 5.0  # for look-ups that began before the bus was monitored
LISTENER_CHECK_SECONDS = 10

_USUAL_PORTS = (53, 5353, 5355)  # the stub, mDNS and LLMNR
_SOCK_DIAG, _BY_FAMILY, _REQUEST, _LISTEN = 4, 20, 1, 10
_SHOW_NAME_PEER_UID = 0x01 | 0x04 | 0x40
_NAME, _PEER, _UID = 0, 2, 7
_QUERY = struct.Struct("=IHH8xB3xIII8s")
_ANSWER = struct.Struct("=4xH12xB13x")  # message type, state
_ATTRIBUTE = struct.Struct("=HH")


class _Header(NamedTuple):
    kind: int
    serial: int
    fields: dict[int, str | int]


class BusLookUps:
    """Raises OSError if the bus cannot be reached. Use it from the event loop only."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str | int, str | int], float] = {}  # by caller and serial
        self._pings: dict[str | int, asyncio.Future[None]] = {}
        self._is_monitoring = False
        self._monitor = _Connection(self._on_monitored)
        try:
            # A monitor may send nothing, so pings need a connection of their own.
            self._pinger = _Connection(self._on_pong)
        except OSError:
            self._monitor.close()
            raise
        matches = b"".join(_padded(_string(match), 4) for match in _MATCHES[:-1])
        matches += _string(_MATCHES[-1])
        body = _padded(struct.pack("<I", len(matches)) + matches, 4) + bytes(4)
        self._request = self._monitor.call(f"{_BUS}.Monitoring", "BecomeMonitor", "asu", body)

    async def are_under_way(self) -> bool:
        """Raises OSError if that cannot be told."""
        # The bus may write a call to resolved before it writes our copy, but not after a later
        # ping's reply.
        serial = self._pinger.call(f"{_BUS}.Peer", "Ping")
        self._pings[serial] = pong = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([pong], timeout=PING_TIMEOUT)
            self._pinger.read()
        finally:
            del self._pings[serial]
        self._monitor.read()
        if not self.is_open:
            raise OSError(errno.ECONNRESET, "the system bus refuses a monitor, or has stopped")
        self._expire()
        return bool(self._calls) or not (pong.done() and self._is_monitoring)

    @property
    def is_open(self) -> bool:
        return self._monitor.is_open and self._pinger.is_open

    def close(self) -> None:
        self._monitor.close()
        self._pinger.close()

    def _on_pong(self, header: _Header) -> None:
        if pong := self._pings.get(header.fields.get(_REPLY_SERIAL, 0)):
            pong.set_result(None)

    def _on_monitored(self, header: _Header) -> None:
        kind, serial, fields = header
        if not self._is_monitoring:
            if fields.get(_SENDER) == _BUS and fields.get(_REPLY_SERIAL) == self._request:
                self._is_monitoring = kind == _RETURN
                if kind == _ERROR:
                    self.close()
        elif kind == _CALL:
            self._expire()
            self._calls[fields.get(_SENDER, ""), serial] = monotonic() + LOOK_UP_TIMEOUT
        elif kind in (_RETURN, _ERROR):
            self._calls.pop((fields.get(_DESTINATION, ""), fields.get(_REPLY_SERIAL, 0)), None)

    def _expire(self) -> None:
        while self._calls and self._calls[oldest := next(iter(self._calls))] < monotonic():
            del self._calls[oldest]


class _Connection:
    """Sends calls to the bus itself, and passes on the header of each message that arrives."""

    def __init__(self, on_message: Callable[[_Header], None]) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._serial = 0
        self._unread = bytearray()
        self._is_authenticated = False
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        user = str(os.geteuid()).encode().hex()
        try:
            self._socket.connect(BUS_SOCKET)
            self._socket.sendall(f"\0AUTH EXTERNAL {user}\r\nBEGIN\r\n".encode())
        except OSError:
            self._socket.close()
            raise
        self._loop.add_reader(self._socket.fileno(), self.read)
        self.call(_BUS, "Hello")

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def call(self, interface: str, member: str, signature: str = "", body: bytes = b"") -> int:
        """Returns the call's serial. A failure closes the connection."""
        self._serial = self._serial % 0xFFFFFFFF + 1
        fields = b""
        for code, kind, value in (
            (_PATH, b"o", _string("/org/freedesktop/DBus")),
            (_INTERFACE, b"s", _string(interface)),
            (_MEMBER, b"s", _string(member)),
            (_DESTINATION, b"s", _string(_BUS)),
            (_SIGNATURE, b"g", bytes([len(signature)]) + signature.encode() + b"\0"),
        ):
            fields = _padded(fields, 8) + bytes([code, 1]) + kind + b"\0" + value
        fixed = struct.pack("<cBBBIII", b"l", _CALL, 0, 1, len(body), self._serial, len(fields))
        try:
            self._socket.sendall(_padded(fixed + fields, 8) + body)
        except OSError:
            self.close()
        return self._serial

    def read(self) -> None:
        try:
            while data := self._socket.recv(65536):
                self._unread += data
                for header in self._headers():
                    self._on_message(header)
        except BlockingIOError:
            return
        except (OSError, ValueError, struct.error):
            pass  # reported by `are_under_way`
        self.close()

    def close(self) -> None:
        if self.is_open:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def _headers(self) -> Iterator[_Header]:
        unread = self._unread
        if not self._is_authenticated:
            if (end := unread.find(b"\r\n")) < 0:
                return
            if not unread.startswith(b"OK "):
                raise ValueError("not authenticated")
            del unread[: end + 2]
            self._is_authenticated = True
        while len(unread) >= _FIXED_HEADER:
            order = "<" if unread.startswith(b"l") else ">"
            kind, body_size, serial, size = struct.unpack_from(f"{order}xBxxIII", unread)
            if len(unread) < (end := _FIXED_HEADER + size + -size % 8 + body_size):
                return
            fields = bytes(unread[_FIXED_HEADER : _FIXED_HEADER + size])
            del unread[:end]
            yield _Header(kind, serial, dict(_fields(fields, order)))


def _fields(data: bytes, order: str) -> Iterator[tuple[int, str | int]]:
    at = 0
    while at < len(data):
        code, kind, size = struct.unpack_from("BxcxB", data, at)
        if kind == b"g":
            at += 6 + size
        elif kind in b"uso":
            (number,) = struct.unpack_from(f"{order}I", data, at + 4)
            at += 8
            yield code, number if kind == b"u" else data[at : at + number].decode()
            at += 0 if kind == b"u" else number + 1
        else:
            raise ValueError("a header field of an unknown type")
        at += -at % 8


def _string(text: str) -> bytes:
    return struct.pack("<I", len(text)) + text.encode() + b"\0"


def _padded(data: bytes, size: int) -> bytes:
    return data + bytes(-len(data) % size)


class _UnixSocket(NamedTuple):
    path: str
    is_listening: bool
    peer: int  # 0 if it has none, or that has closed
    uid: int


class ResolvedClients:
    """Use it from the event loop only."""

    def __init__(self) -> None:
        self._bus: BusLookUps | None = None
        self._trusted_at = 0.0

    def start(self) -> None:
        """Monitors the bus from now on, if resolved runs in this network namespace."""
        with suppress(OSError):  # `of` tries again, and reports it
            if self._bus is None and _resolved_runs_here():
                self._bus = BusLookUps()

    def stop(self) -> None:
        if self._bus:
            self._bus.close()
        self._bus = None

    async def of(self, pid: int) -> set[Socket] | None:
        """None if that process is not resolved. Empty if it may have clients that cannot be seen.

        Raises OSError if the kernel or the bus refuses to tell.
        """
        clients = _varlink_clients(pid)
        if clients is None:
            return None
        if await self._has_bus_clients():
            return set()
        period = int(monotonic() / LISTENER_CHECK_SECONDS)
        return set() if _has_extra_listener(pid, period) else clients

    def is_open(self, client: Socket) -> bool:
        return _is_open(client)

    async def _has_bus_clients(self) -> bool:
        if self._bus is None:
            try:
                self._bus = BusLookUps()
            except FileNotFoundError:  # this machine has no bus
                return False
            self._trusted_at = monotonic() + LATE_START_SECONDS
        bus = self._bus
        try:
            return await bus.are_under_way() or monotonic() < self._trusted_at
        except OSError:
            if bus is self._bus:
                self.stop()
            raise


def _resolved_runs_here() -> bool:
    return f" {VARLINK_SOCKET}\n".encode() in Path("/proc/thread-self/net/unix").read_bytes()


def _varlink_clients(pid: int) -> set[Socket] | None:
    """The far ends of a process's Varlink connections, as for `ResolvedClients.of`."""
    clients, is_resolved, has_unseen = set(), False, False
    with _open() as netlink:
        for path, inode in _sockets_of(pid):
            try:
                if not os.getxattr(path, "system.sockprotoname").startswith(b"UNIX"):
                    continue
                if not (held := _unix_socket(netlink, inode)):
                    # Both ends of a connection belong to the client's network namespace.
                    has_unseen |= os.stat(path).st_ino == inode
                    continue
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENODATA, errno.EOPNOTSUPP):  # just closed
                    continue
                raise
            if held.path == VARLINK_SOCKET:
                is_resolved |= held.is_listening
                if held.peer and (peer := _unix_socket(netlink, held.peer)):
                    clients.add(Socket(held.peer, peer.uid))
    if has_unseen and not (is_resolved or _can_ask_kernel()):
        raise OSError(errno.ENOENT, "the kernel lacks the unix_diag module")
    if not is_resolved:
        return None
    return set() if has_unseen else clients


def _is_open(client: Socket) -> bool:
    with _open() as netlink:
        return _unix_socket(netlink, client.inode) is not None


def _can_ask_kernel() -> bool:
    with socket.socket(socket.AF_UNIX) as own:
        return _is_open(Socket(os.fstat(own.fileno()).st_ino, 0))


def _sockets_of(pid: int) -> Iterator[tuple[str, int]]:
    for name in os.listdir(folder := f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if (link := os.readlink(path := f"{folder}/{name}")).startswith("socket:["):
                yield path, int(link[8:-1])


@functools.lru_cache(maxsize=1)
def _has_extra_listener(pid: int, _period: int) -> bool:
    """Whether `DNSStubListenerExtra` has opened a port that is not captured."""
    held = {inode for _, inode in _sockets_of(pid)}
    for table in ("udp", "udp6", "tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/{pid}/net/{table}") as file:
            rows: Iterator[list[str]] = map(str.split, islice(file, 1, None))
            if table.startswith("tcp"):  # listeners come first
                rows = takewhile(lambda row: int(row[3], 16) == _LISTEN, rows)
            for row in rows:
                is_listener = int(row[9]) in held and row[2].endswith(":0000")
                if is_listener and int(row[1][-4:], 16) not in _USUAL_PORTS:
                    return True
    return False


def _open() -> socket.socket:
    # The kernel answers within the send.
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _SOCK_DIAG)


def _unix_socket(netlink: socket.socket, inode: int) -> _UnixSocket | None:
    """None if this network namespace has no such socket."""
    request = socket.AF_UNIX, 0xFFF, inode, _SHOW_NAME_PEER_UID, b"\xff" * 8
    netlink.send(_QUERY.pack(_QUERY.size, _BY_FAMILY, _REQUEST, *request))
    answer = netlink.recv(4096)
    kind, state = _ANSWER.unpack_from(answer)
    if kind != _BY_FAMILY:
        return None
    found, at = {}, _ANSWER.size
    while at < len(answer):
        size, attribute = _ATTRIBUTE.unpack_from(answer, at)
        found[attribute] = answer[at + _ATTRIBUTE.size : at + size]
        at += (size + 3) & ~3
    peer, uid = (struct.unpack("=I", found.get(each, bytes(4)))[0] for each in (_PEER, _UID))
    path = os.fsdecode(found.get(_NAME, b"").rstrip(b"\0"))
    return _UnixSocket(path, state == _LISTEN, peer, uid)
