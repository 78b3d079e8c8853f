"""Tells whether systemd-resolved has a D-Bus look-up under way, by monitoring the system bus.

The monitor gets only the calls of resolved's look-up methods and resolved's replies, and only
their headers are read.
"""

import asyncio
import errno
import os
import socket
import struct
from collections.abc import Callable, Iterator
from time import monotonic
from typing import NamedTuple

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
