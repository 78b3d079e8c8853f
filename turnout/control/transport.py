"""Both ends of the control socket, whatever the length of its path."""

import os
import socket
import stat
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from turnout.storage.paths import state_dir, sudo_user

if sys.platform == "linux":
    from turnout.control import system_linux as system
else:
    from turnout.control import system_darwin as system

MAX_SOCKET_PATH = 103  # sun_path holds 104 bytes on macOS and 108 on Linux


def peer_uid(connection: socket.socket) -> int:
    """The user at the other end, as the kernel recorded it."""
    return system.peer_uid(connection)


def peer_pid(connection: socket.socket) -> int:
    return system.peer_pid(connection)


def may_control(uid: int, users: Collection[str]) -> bool:
    """The one place that decides who may use the API. `users` holds names or numbers."""
    if sys.platform == "win32":
        return False  # it has no Unix sockets, so nobody comes this way
    if uid in (0, os.geteuid()) or str(uid) in users or uid == _owner_behind_sudo():
        return True
    import pwd

    for name in users:
        with suppress(KeyError, ValueError):
            if pwd.getpwnam(name).pw_uid == uid:
                return True
    return False


def admit_users(path: Path, users: Collection[str]) -> None:
    """Lets others reach the socket only while some are listed; `may_control` tells them apart.

    They may pass through the state folder, but not list it.
    """
    mode = stat.S_IMODE(path.parent.stat().st_mode)
    path.chmod(0o666 if users or _owner_behind_sudo() else 0o600)
    if users and mode & 0o011 != 0o011:
        path.parent.chmod(mode | 0o011)
    elif not users and mode == 0o711:  # any other mode is its owner's choice
        path.parent.chmod(0o700)


def _owner_behind_sudo() -> int | None:
    """Whoever started the daemon with sudo, on a state folder of their own, is its owner."""
    with suppress(OSError):
        if (uid := sudo_user()) and state_dir().stat().st_uid == uid:
            return uid
    return None


def connect(path: Path, timeout: float) -> socket.socket:
    connection = _unix_socket()
    try:
        connection.settimeout(timeout)
        with _address(path) as address:
            connection.connect(address)
    except BaseException:
        connection.close()
        raise
    return connection


@contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    """A socket that only its owner can open. The caller must hold the single-instance lock."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.is_socket():
        path.unlink()
    with _address(path) as address, _unix_socket() as listener:
        system.make_private(listener)
        listener.bind(address)
        try:
            path.chmod(0o600)
            listener.listen()
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _unix_socket() -> socket.socket:
    if sys.platform == "win32":
        raise OSError("this system has no Unix sockets")
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)


@contextmanager
def _address(path: Path) -> Iterator[str]:
    if len(os.fsencode(path)) <= MAX_SOCKET_PATH:
        yield str(path)
    else:
        with system.short_alias(path.parent) as folder:
            yield str(folder / path.name)
