"""Unix socket details on Linux."""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

assert sys.platform == "linux"

_UCRED = struct.Struct("iII")  # pid, uid, gid


def peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    return int(_UCRED.unpack(credentials)[1])


def peer_pid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    return int(_UCRED.unpack(credentials)[0])


def make_private(unbound: socket.socket) -> None:
    # bind() copies this mode to the file, so the process-wide umask need not change.
    os.fchmod(unbound.fileno(), 0o600)


@contextmanager
def short_alias(folder: Path) -> Iterator[Path]:
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
