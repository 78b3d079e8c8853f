"""Who may use a listener of the control API."""

import hmac
import socket
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Protocol

from turnout.control import transport
from turnout.core.errors import Failure

Headers = Mapping[str, str]  # names in lower case; the values of a repeated one joined by commas


class Denied(Failure):
    """A refusal made after the request was read."""


def user_at(connection: socket.socket) -> int | None:
    """The user at the other end. None for TCP outside Linux, where the kernel is not asked."""
    try:
        if connection.family != socket.AF_INET:
            return transport.peer_uid(connection)
        if sys.platform != "linux":
            return None
        from turnout.apps.owners.sockets_linux import peer_user

        user = peer_user(connection)
    except OSError as error:
        raise Denied(f"cannot tell which user is connecting: {error.strerror}") from None
    if user is None:
        raise Denied("cannot tell which user is connecting: the kernel knows no such socket")
    return user


class Admission(Protocol):
    def caller(self, connection: socket.socket) -> Hashable:
        """Whose share of connections this one uses. An OSError closes it."""

    def refusal(self, connection: socket.socket, headers: Headers) -> str | None:
        """Why a request is turned away, if it is. Asked before its body is kept."""


class ByUser:
    """For a Unix socket, whose peer the kernel names."""

    def __init__(self, users: Callable[[], Collection[str]]) -> None:
        self._users = users

    def caller(self, connection: socket.socket) -> int:
        return transport.peer_uid(connection)

    def refusal(self, connection: socket.socket, headers: Headers) -> str | None:
        if transport.may_control(self.caller(connection), self._users()):
            return None
        return "permission denied; only the daemon's owner, root and control.users may use it"


class ByToken:
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def caller(self, connection: socket.socket) -> Hashable:
        return str(connection.getpeername()[0])

    def refusal(self, connection: socket.socket, headers: Headers) -> str | None:
        if hmac.compare_digest(headers.get("authorization", "").encode(), self._expected):
            return None
        return "permission denied; the request lacks the token from the daemon's state folder"
