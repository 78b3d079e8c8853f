"""macOS's answers about sockets, processes and users."""

import errno
import os
import pwd
from collections.abc import Collection

from turnout.apps import records_darwin as records
from turnout.apps.kernel_darwin import Kernel
from turnout.apps.process_model import Events, Program, Socket, Status
from turnout.core.addresses import Endpoint
from turnout.core.facts import Transport


class DarwinSystem:
    """The kernel's table names each socket's process, so a `Socket`'s inode is that pid."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._resolver_uid = self.uid_of("_mdnsresponder")

    def socket(
        self, transport: Transport, local: Endpoint, remote: Endpoint | None
    ) -> Socket | None:
        holder = records.holder_in(self._kernel.sockets(transport), transport, local, remote)
        if holder is None:
            return None
        # The resolver asks for one app, but then gives the answer to all.
        if holder.delegator <= 0 or holder.uid == self._resolver_uid:
            return Socket(holder.pid, holder.uid)
        delegator = records.process_in(self._kernel.process(holder.delegator))
        return Socket(holder.delegator, delegator.uid if delegator else holder.uid)

    def socket_at(self, transport: Transport, local: Endpoint) -> Socket | None:
        return self.socket(transport, local, None)

    def ping_socket(self, is_ipv6: bool, identifier: int) -> Socket | None:
        """A ping's identifier is the program's own choice, and no table has it."""
        return None

    def likely_holder(self, inode: int) -> int | None:
        return inode

    def holders(self, inodes: Collection[int]) -> dict[int, tuple[int, int]]:
        """A search could find no more than `likely_holder` did."""
        return {}

    def remember_holder(self, pid: int, descriptor: int) -> None:
        """Every look-up names the holder afresh."""

    def pids(self) -> list[int]:
        return self._kernel.pids()

    def status(self, pid: int) -> Status | None:
        if pid <= 0 or not (found := records.process_in(self._kernel.process(pid))):
            return None
        try:
            session = os.getsid(pid)
        except OSError:
            return None
        layout = self._kernel.executable(pid)
        return Status(found.parent, found.group, session, found.started, layout)

    def program(self, pid: int) -> Program | None:
        if not (executable := self._kernel.executable(pid)):
            return None
        arguments = records.arguments_in(self._kernel.arguments(pid))
        folder = records.folder_in(self._kernel.folders(pid))
        return records.program_of(executable, arguments, folder)

    def events(self) -> Events:
        raise OSError(errno.ENOTSUP, "macOS announces them only to programs that Apple entitles")

    def uid_of(self, user: str) -> int | None:
        try:
            return pwd.getpwnam(user).pw_uid
        except KeyError:
            return None

    def active_uids(self) -> set[int]:
        processes = (records.process_in(self._kernel.process(pid)) for pid in self.pids())
        return {process.uid for process in processes if process}

    def close(self) -> None:
        """Nothing is held open."""
