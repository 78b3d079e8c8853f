"""Socket options whose spelling differs between systems."""

import socket
import struct
import sys
from contextlib import suppress

from turnout.relay.interface import KEEPALIVE_IDLE

_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
_TCP_KEEPIDLE: int = getattr(socket, "TCP_KEEPIDLE", 0x10)  # macOS calls it TCP_KEEPALIVE
_DARWIN_SO_NWRITE = 0x1024


def tune(sock: socket.socket) -> None:
    with suppress(OSError):  # not TCP, or already reset, which the first read reports
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_KEEPIDLE, KEEPALIVE_IDLE)


def reset_on_close(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)


def reset(sock: socket.socket) -> None:
    """Closes so that the peer cannot take a refusal or a broken stream for a whole answer."""
    reset_on_close(sock)
    with suppress(OSError):
        sock.close()


def unacknowledged(sock: socket.socket) -> int | None:
    """How many written bytes a reset would destroy; None where the system does not say."""
    with suppress(OSError):
        if sys.platform == "linux":
            import fcntl
            import termios

            return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        if sys.platform == "darwin":
            return sock.getsockopt(socket.SOL_SOCKET, _DARWIN_SO_NWRITE)
    return None
