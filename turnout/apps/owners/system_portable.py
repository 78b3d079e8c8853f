"""Answers about sockets, processes and users from psutil, for Windows and any other system.

The system's tables name a socket's process outright, so a pid stands for the socket's inode.
"""

import errno
import ntpath
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import psutil

from turnout.apps.model import folded
from turnout.apps.process_model import (
    Events,
    Program,
    Socket,
    Status,
    number_of,
    script_in,
    shorten,
)
from turnout.core.addresses import Endpoint, as_address
from turnout.core.errors import is_shortage
from turnout.core.facts import Transport


def pid_at(transport: Transport, local: Endpoint, remote: Endpoint | None) -> int | None:
    """None unless exactly one process has such a socket."""
    try:
        table = psutil.net_connections(transport)
    except psutil.Error as error:
        raise OSError(errno.EACCES, "the table of sockets cannot be read") from error
    wildcards = ("::",) if ":" in local[0] else ("::", "0.0.0.0")
    exact, unbound = set[int | None](), set[int | None]()
    for row in table:
        if not row.laddr or row.laddr.port != local[1]:
            continue
        if row.status in (psutil.CONN_LISTEN, psutil.CONN_TIME_WAIT):
            continue
        if remote and row.raddr and (as_address(row.raddr.ip), row.raddr.port) != remote:
            continue
        if (address := as_address(row.laddr.ip)) == local[0]:
            exact.add(row.pid)
        elif address in wildcards and transport == "udp":
            unbound.add(row.pid)
    pids = exact or unbound
    return (pids.pop() or None) if len(pids) == 1 else None


class PortableSystem:
    def socket(
        self, transport: Transport, local: Endpoint, remote: Endpoint | None
    ) -> Socket | None:
        if pid := pid_at(transport, local, remote):
            with _unless_unreadable():
                return Socket(pid, number_of(psutil.Process(pid).username()))
        return None

    def socket_at(self, transport: Transport, local: Endpoint) -> Socket | None:
        return self.socket(transport, local, None)

    def ping_socket(self, is_ipv6: bool, identifier: int) -> Socket | None:
        return None  # only a gateway sees pings

    def likely_holder(self, inode: int) -> int | None:
        return inode

    def holders(self, inodes: Collection[int]) -> dict[int, tuple[int, int]]:
        return {pid: (pid, -1) for pid in inodes}

    def remember_holder(self, pid: int, descriptor: int) -> None:
        """Nothing is searched for, so nothing is worth remembering."""

    def pids(self) -> list[int]:
        return [pid for pid in psutil.pids() if pid]

    def status(self, pid: int) -> Status | None:
        with _unless_unreadable():
            process, parent = psutil.Process(pid), None
            with _unless_unreadable():
                parent = process.parent()  # None if a later process has taken the parent's pid
            started = round(process.create_time() * 1000)
            return Status(parent.pid if parent else 0, 0, 0, started, process.name())
        return None

    def program(self, pid: int) -> Program | None:
        executable = ""
        with _unless_unreadable():
            process = psutil.Process(pid)
            executable = process.exe()
        if not executable:
            return None
        paths = [executable]
        with _unless_unreadable():
            name = folded(ntpath.basename(executable)).removesuffix(".exe")
            if script := script_in(process.cmdline(), name, shorten(name)):
                paths.append(os.path.normpath(os.path.join(process.cwd(), script)))
        names = [ntpath.basename(path) for path in paths]
        return Program(names[-1], paths[-1], executable, frozenset(names), frozenset(paths))

    def events(self) -> Events:
        raise OSError(errno.ENOSYS, "this system does not announce them")

    def uid_of(self, user: str) -> int | None:
        return number_of(user)

    def active_uids(self) -> set[int]:
        return set()  # only this user's applications are listed

    def close(self) -> None:
        """Nothing is held open."""


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    """Passes over a process that cannot be read. psutil translates only some of Windows' errors."""
    try:
        yield
    except psutil.Error:
        pass
    except OSError as error:
        if is_shortage(error):
            raise
