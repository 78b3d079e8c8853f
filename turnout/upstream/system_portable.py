"""Systems with neither socket marks nor /proc."""

import errno
import socket


def set_mark(sock: socket.socket, mark: int) -> None:
    raise OSError(errno.ENOPROTOOPT, "this system has no socket marks")


def bind_to_link(sock: socket.socket, link: str) -> None:
    raise OSError(errno.ENOPROTOOPT, "this system cannot bind a socket to a link")


def can_mark(pid: int) -> bool:
    return False


def cpu_use(group: int) -> tuple[float, bool] | None:
    return None


def has_clients(pid: int, port: int) -> bool:
    """Cannot tell, so an old child stays until newer ones push it out."""
    return True
