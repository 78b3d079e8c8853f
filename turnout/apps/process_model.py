"""What is known about processes, and what a platform must supply to find it out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from turnout.core.addresses import Endpoint
from turnout.core.facts import Transport

SHORT_NAME_BYTES = 15  # all that the kernel keeps of a command's name


@dataclass(frozen=True, slots=True)
class Program:
    """Everything that a rule can know a process by."""

    name: str = ""  # to show: a script's rather than its interpreter's
    path: str = ""
    executable: str = ""  # as the process itself sees it
    names: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()  # only those that mean the same file on the host
    short_name: str = ""  # of a script or link that was gone before its full name could be read
    flatpak: str | None = None
    snap: str | None = None
    steam: str | None = None

    def with_earlier(self, earlier: "Program") -> "Program":
        """Processes overwrite their arguments and change folder, so nothing seen is dropped."""
        names = self.names | earlier.names
        explained = any(shorten(name) == earlier.short_name for name in names)
        shown = earlier if self.names <= earlier.names and earlier.path else self
        return replace(
            self,
            name=shown.name,
            path=shown.path,
            names=names,
            paths=self.paths | earlier.paths,
            short_name="" if explained else earlier.short_name,
        )


# Among a process's ancestors: whatever ran there while events were being lost.
UNSEEN = Program(name="(unseen)")


def shorten(name: str) -> str:
    cut = name.encode(errors="surrogateescape")[:SHORT_NAME_BYTES]
    return cut.decode(errors="surrogateescape")


class Status(NamedTuple):
    parent: int
    group: int
    session: int
    started: int
    layout: object  # changes at an exec, and not at a fork


class Socket(NamedTuple):
    inode: int
    uid: int


class Forked(NamedTuple):
    pid: int
    parent: int


class Executed(NamedTuple):
    pid: int


class Loaded(NamedTuple):
    """Follows `Executed`."""

    pid: int
    program: Program


class Renamed(NamedTuple):
    pid: int


class Exited(NamedTuple):
    pid: int


class Lost:
    """Some events were dropped."""


Event = Forked | Executed | Loaded | Renamed | Exited | Lost


class Events(Protocol):
    def descriptors(self) -> list[int]:
        """One of these is readable when there is something to drain."""

    def drain(self) -> Sequence[Event]: ...

    def close(self) -> None: ...


class LineageKeeper(Protocol):
    """Keeps lineage across a restart."""

    async def follow(self) -> None: ...

    def secure(self, pid: int) -> None: ...

    def discard(self) -> None: ...

    def close(self) -> None: ...


class ResolverClients(Protocol):
    """The programs that wait for the system's resolver."""

    def start(self) -> None: ...

    def stop(self) -> None: ...

    async def of(self, pid: int) -> set[Socket] | None:
        """Their sockets. None for another process; empty if some cannot be seen."""

    def is_open(self, client: Socket) -> bool: ...


class System(Protocol):
    def socket(
        self, transport: Transport, local: Endpoint, remote: Endpoint | None
    ) -> Socket | None:
        """One exact query."""

    def socket_at(self, transport: Transport, local: Endpoint) -> Socket | None:
        """The only socket with this local end. Slower, and safe in any thread."""

    def ping_socket(self, is_ipv6: bool, identifier: int) -> Socket | None:
        """Slow, and safe in any thread."""

    def likely_holder(self, inode: int) -> int | None:
        """Tries only recently seen and new processes."""

    def holders(self, inodes: Collection[int]) -> dict[int, tuple[int, int]]:
        """Each socket's process and descriptor. Slow, and safe in any thread."""

    def remember_holder(self, pid: int, descriptor: int) -> None: ...

    def pids(self) -> list[int]: ...

    def status(self, pid: int) -> Status | None:
        """None once the process has ended."""

    def program(self, pid: int) -> Program | None: ...

    def events(self) -> Events:
        """Raises OSError where they cannot be had."""

    def uid_of(self, user: str) -> int | None: ...

    def active_uids(self) -> set[int]: ...

    def close(self) -> None: ...
