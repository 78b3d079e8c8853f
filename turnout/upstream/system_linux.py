"""Socket marks, and what /proc tells about a child."""

import socket
import sys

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
