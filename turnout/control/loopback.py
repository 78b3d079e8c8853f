"""The control API without Unix sockets: loopback TCP, and a token that only the owner can read."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from turnout.core.errors import Failure
from turnout.storage.files import make_folder, write_atomically

LOOPBACK = "127.0.0.1"
VERSION = 1


class _Endpoint(msgspec.Struct):
    version: int
    pid: int
    port: int
    token: str


def is_needed() -> bool:
    return not hasattr(socket, "AF_UNIX")


def is_offered(state: Path) -> bool:
    return os.path.exists(_endpoint_file(state))


@contextmanager
def listening(state: Path) -> Iterator[tuple[socket.socket, str]]:
    """A listener and its new token. The caller must hold the single-instance lock."""
    import secrets

    path, token = _endpoint_file(state), secrets.token_urlsafe(32)
    make_folder(path.parent)
    if sys.platform == "win32":
        from turnout.control.access_windows import keep_to_owner

        keep_to_owner(path.parent)
    with socket.create_server((LOOPBACK, 0)) as listener:
        endpoint = _Endpoint(VERSION, os.getpid(), listener.getsockname()[1], token)
        write_atomically(path, msgspec.json.encode(endpoint))
        try:
            yield listener, token
        finally:
            with suppress(OSError):  # Windows refuses while a client reads it
                path.unlink()


def connect(state: Path, timeout: float) -> tuple[socket.socket, str]:
    """A connection, and the token to send on it."""
    from turnout.control.instance import running_pid

    path = _endpoint_file(state)
    try:
        endpoint = msgspec.json.decode(path.read_bytes(), type=_Endpoint)
    except msgspec.DecodeError:
        endpoint = None
    pid = running_pid(state)
    if pid is not None and (endpoint is None or endpoint.version != VERSION):
        raise Failure(f"cannot read {path}; restart the daemon")
    if endpoint is None or endpoint.pid != pid:
        # After a crash anyone may hold that port, and requests can carry secrets.
        raise ConnectionRefusedError
    return socket.create_connection((LOOPBACK, endpoint.port), timeout), endpoint.token


def _endpoint_file(state: Path) -> Path:
    return state / "control" / "endpoint.json"
