"""Linux's answers about sockets, processes and users."""

import os
import pwd
from collections.abc import Collection
from contextlib import suppress

from turnout.apps import process_linux
from turnout.apps.lineage.events_linux import PerfEvents
from turnout.apps.owners import holders_linux, sockets_linux
from turnout.apps.owners.sockets_linux import ping_socket
from turnout.apps.process_model import Events, Socket
from turnout.core.addresses import Endpoint
from turnout.core.facts import Transport


class LinuxSystem:
    socket_at = staticmethod(sockets_linux.socket_at)
    ping_socket = staticmethod(ping_socket)
    pids = staticmethod(process_linux.pids)
    status = staticmethod(process_linux.status)
    program = staticmethod(process_linux.program)

    def __init__(self) -> None:
        self._sockets: sockets_linux.ExactSockets | None = None
        self._recent = holders_linux.RecentHolders()

    def socket(
        self, transport: Transport, local: Endpoint, remote: Endpoint | None
    ) -> Socket | None:
        if self._sockets is None:
            self._sockets = sockets_linux.ExactSockets()
        return self._sockets.find(transport, local, remote)

    def likely_holder(self, inode: int) -> int | None:
        return self._recent.find(inode)

    def holders(self, inodes: Collection[int]) -> dict[int, tuple[int, int]]:
        return self._recent.scan(inodes)

    def remember_holder(self, pid: int, descriptor: int) -> None:
        self._recent.remember(pid, descriptor)

    def events(self) -> Events:
        return PerfEvents()

    def uid_of(self, user: str) -> int | None:
        try:
            return pwd.getpwnam(user).pw_uid
        except KeyError:
            return None

    def active_uids(self) -> set[int]:
        uids = set()
        for pid in self.pids():
            with suppress(OSError):
                uids.add(os.stat(f"/proc/{pid}").st_uid)
        return uids

    def close(self) -> None:
        if self._sockets:
            self._sockets.close()
            self._sockets = None
