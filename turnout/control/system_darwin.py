"""Unix socket details on macOS."""

import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SOL_LOCAL = 0
_LOCAL_PEERCRED = 1
_LOCAL_PEERPID = 2
_XUCRED = struct.Struct("IIh16I")  # version, uid, number of groups, groups


def peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(_SOL_LOCAL, _LOCAL_PEERCRED, _XUCRED.size)
    return int(_XUCRED.unpack(credentials)[1])


def peer_pid(connection: socket.socket) -> int:
    return connection.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID)


def make_private(unbound: socket.socket) -> None:
    """A socket has no mode here until it is bound; it gets one before it listens."""


@contextmanager
def short_alias(folder: Path) -> Iterator[Path]:
    # $TMPDIR is itself long on macOS.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        alias = Path(scratch, "state")
        alias.symlink_to(folder.absolute())
        yield alias
