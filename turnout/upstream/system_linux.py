"""Socket marks, and what /proc tells about a child."""

import os
import socket
import sys
from contextlib import suppress

from turnout.privileges.capabilities_linux import Cap, effective_of

_LISTENING = "0A"


def set_mark(sock: socket.socket, mark: int) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark.to_bytes(4, sys.byteorder))


def bind_to_link(sock: socket.socket, link: str) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.encode())


def can_mark(pid: int) -> bool:
    """Whether the process has the privilege to mark its sockets."""
    try:
        return bool(effective_of(pid) & (Cap.NET_ADMIN | Cap.NET_RAW))
    except OSError:
        return False


def cpu_use(group: int) -> tuple[float, bool] | None:
    """A process group's CPU seconds, and whether any thread waits for a CPU or a disk.

    None if it cannot be read. The whole group counts, since the child may be a wrapper.
    """
    ticks, states = 0, set()
    with suppress(OSError):
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                fields = _stat(f"/proc/{pid}")
                if int(fields[2]) == group:
                    ticks += int(fields[11]) + int(fields[12])
                    for thread in os.listdir(f"/proc/{pid}/task"):
                        states.add(_stat(f"/proc/{pid}/task/{thread}")[0])
        if states:
            return ticks / os.sysconf("SC_CLK_TCK"), not states.isdisjoint((b"R", b"D"))
    return None


def _stat(folder: str) -> list[bytes]:
    """The fields after the name, which may itself hold spaces."""
    with open(f"{folder}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def has_clients(pid: int, port: int) -> bool:
    """Whether the process may still hold a connection that it accepted on `port`."""
    suffix = f":{port:04X}"
    try:
        with open(f"/proc/{pid}/net/tcp") as table:
            for row in table:
                _, local, _, state, _, _, _, _, _, inode, *_ = row.split()
                if local.endswith(suffix) and state != _LISTENING and inode != "0":
                    return True
    except OSError:
        return True
    return False
