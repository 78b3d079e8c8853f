"""Socket marks, and what /proc tells about a child."""

import socket
import sys
from pathlib import Path

_CAP_NET_ADMIN = 1 << 12
_CAP_NET_RAW = 1 << 13
_LISTENING = "0A"


def set_mark(sock: socket.socket, mark: int) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark.to_bytes(4, sys.byteorder))


def bind_to_link(sock: socket.socket, link: str) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.encode())


def can_mark(pid: int) -> bool:
    """Whether the process has the privilege to mark its sockets."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    effective = int(status.partition("CapEff:")[2].split()[0], 16)
    return bool(effective & (_CAP_NET_ADMIN | _CAP_NET_RAW))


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
