"""What is known about processes, and what a platform must supply to find it out.

It also holds what all platforms share: finding the script or Windows program in a process's
arguments.
"""

import ntpath
import re
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from turnout.core.addresses import Endpoint
from turnout.core.conditions import is_windows_path
from turnout.core.facts import Transport

SHORT_NAME_BYTES = 15  # all that the kernel keeps of a command's name

_VERSION = re.compile(r"(?<=[a-z])[0-9][0-9.]*[a-z]?$")
_WINE = re.compile(r"wine(64)?(-preloader|-stable|-development)?")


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


def number_of(user: str) -> int:
    """Neither case nor a leading `DOMAIN\\` counts."""
    return zlib.crc32(user.rpartition("\\")[2].casefold().encode(errors="replace"))


class _Syntax(NamedTuple):
    inline: str  # options after which there is no script file
    valued: str  # options that take the next argument


_SHELL = _Syntax(r"-[a-zA-Z]*[cs][a-zA-Z]*", r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file")
_NODE = _Syntax(r"-[ep]|--eval|--print", r"-r|--require|--import|--loader|run")
_JAVA = _Syntax(r"-m|--module", r"-cp|-classpath|-p|--(class|module)-path|--add-[a-z]+")
_INTERPRETERS = {
    **dict.fromkeys(("sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "fish", "tcsh"), _SHELL),
    **dict.fromkeys(("python", "pypy"), _Syntax(r"-[bBdEiIOqsSuv]*c.*", r"-[WX]")),
    **dict.fromkeys(("node", "nodejs", "bun", "deno", "electron"), _NODE),
    **dict.fromkeys(("perl", "ruby"), _Syntax(r"-[alnpw]*[eE].*", r"-[Ir]")),
    **dict.fromkeys(("lua", "luajit"), _Syntax(r"-e", r"-l")),
    **dict.fromkeys(("mono", "mono-sgen", "dotnet", "gjs", "tclsh"), _Syntax(r"-c", r"exec")),
    "php": _Syntax(r"-r", r"-[cd]"),
    "java": _JAVA,
}


def is_interpreter(name: str) -> bool:
    return _VERSION.sub("", name) in _INTERPRETERS


def script_in(arguments: Sequence[str], executable_name: str, short_name: str) -> str | None:
    """The script as it was written. `short_name` is the kernel's name for the process."""
    if not arguments:
        return None
    names = (executable_name, arguments[0].rpartition("/")[2])
    if all(shorten(name) != short_name for name in names):
        # After `#!` the kernel names the process for the script, whatever runs it.
        for argument in arguments[1:3]:
            if shorten(argument.rpartition("/")[2]) == short_name:
                return argument
    for name in names:
        if syntax := _INTERPRETERS.get(_VERSION.sub("", name)):
            return _first_operand(arguments[1:], syntax)
    return None


def _first_operand(arguments: Sequence[str], syntax: _Syntax) -> str | None:
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "-" or re.fullmatch(syntax.inline, argument, re.S):
            return None
        if re.fullmatch(syntax.valued, argument):
            next(remaining, None)
        elif not argument.startswith(("-", "+")):
            return argument or None
    return None


def windows_program_in(arguments: Sequence[str], executable_name: str) -> str | None:
    """Wine starts with the program as an argument, and then moves it to the front."""
    if _WINE.fullmatch(executable_name):
        candidates = arguments[:4]
    else:
        candidates = [first for first in arguments[:1] if is_windows_path(first)]
    found = next((each for each in candidates if each.lower().endswith(".exe")), None)
    return ntpath.normpath(found) if found and is_windows_path(found) else found
