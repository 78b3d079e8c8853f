"""Hears on the routing socket that a route, an address or a link has changed."""

import asyncio
import socket
import struct
from collections.abc import Callable

# struct rt_msghdr of net/route.h, up to rtm_flags. All messages begin with length, version, type.
_HEADER = struct.Struct("=3xB4xI")
_ROUTE_CHANGES = (0x1, 0x2, 0x3)  # RTM_ADD, RTM_DELETE, RTM_CHANGE
_LINK_CHANGES = (0xC, 0xD, 0xE)  # RTM_NEWADDR, RTM_DELADDR, RTM_IFINFO
_PER_HOST = 0x400 | 0x20000  # RTF_LLINFO, RTF_WASCLONED: these come and go with the traffic
_READS_PER_TURN = 64


def is_change(message: bytes) -> bool:
    if len(message) < _HEADER.size:
        return False
    kind, flags = _HEADER.unpack_from(message)
    return kind in _LINK_CHANGES or (kind in _ROUTE_CHANGES and not flags & _PER_HOST)


class Watcher:
    def __init__(self, routing: socket.socket, on_change: Callable[[], None]) -> None:
        self._socket, self._on_change = routing, on_change
        self._loop = asyncio.get_running_loop()
        routing.setblocking(False)
        self._loop.add_reader(routing.fileno(), self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                if is_change(self._socket.recv(2048)):
                    self._on_change()
            except BlockingIOError:
                return
            except OSError:  # messages were lost
                self._on_change()
                return
