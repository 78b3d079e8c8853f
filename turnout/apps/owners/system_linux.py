"""Asks Linux about sockets, processes and users.

The kernel gives only a socket's inode, so its holder is sought among the descriptors in /proc.
"""

import functools
import os
import pwd
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from time import monotonic

from turnout.apps import process_linux
from turnout.apps.lineage.events_linux import PerfEvents
from turnout.apps.owners import sockets_linux
from turnout.apps.owners.sockets_linux import ping_socket
from turnout.apps.process_linux import pids, read_text, status
from turnout.apps.process_model import Events, Socket
from turnout.core.addresses import Endpoint
from turnout.core.facts import Transport

MAX_RECENT = 12
MAX_NEWEST = 12
MAX_QUICK_EACH = 128  # descriptors tried in one process by a quick look
MAX_QUICK_LINKS = 512
MAX_SHARERS = 8
MAX_HISTORY = 4096  # descriptors remembered for one process
MAX_GUESSES = 16  # of each kind, in one process
SCAN_SECONDS = 2
SCAN_SECONDS_EACH = 0.001  # more for each socket sought

_NEAR = (1, -1, 2, 3, -2, 4)
_PROCESS_ID = re.compile(r"^Tgid:\s*([0-9]+)", re.M)


def _link(pid: int, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def _descriptors(pid: int, limit: int | None = None) -> list[int]:
    try:
        with os.scandir(f"/proc/{pid}/fd") as entries:
            return [int(entry.name) for entry in islice(entries, limit)][::-1]
    except OSError:
        return []


def _parent(pid: int) -> int:
    found = status(pid)
    return found.parent if found else 0


def _eldest(pid: int, descriptor: int, link: str, parent_of: Callable[[int], int] = _parent) -> int:
    """Of those that share a socket across fork, the one that made it, unless that is init."""
    for _ in range(MAX_SHARERS):
        parent = parent_of(pid)
        if parent <= 1 or _link(parent, descriptor) != link:
            break
        pid = parent
    return pid


class _History:
    """The descriptors at which one process's sockets were found.

    A new socket gets the lowest free descriptor. In a program that holds thousands, that is one
    whose connection has just timed out or failed, or the next free one after the last.
    """

    def __init__(self) -> None:
        self.last = self._highest = 0
        self._by_age: dict[int, None] = {}

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, descriptor: int) -> None:
        self._by_age.pop(descriptor, None)
        self._by_age[descriptor] = None
        self.last, self._highest = descriptor, max(self._highest, descriptor)
        if len(self._by_age) > MAX_HISTORY:
            del self._by_age[next(iter(self._by_age))]

    def guesses(self) -> Iterator[int]:
        oldest = islice(self._by_age, MAX_GUESSES)
        end = self._highest + 2
        above = islice(chain(range(self.last + 2, end), range(self.last)), MAX_GUESSES)
        first = [end - 1, *islice(reversed(self._by_age), 1, 5)]
        in_turn = chain.from_iterable(zip_longest(oldest, above, fillvalue=end))
        return chain(first, in_turn)

    def search(self, pid: int, link: str) -> int | None:
        """Tries them all, the oldest first. It opens the folder once, which halves the cost."""
        try:
            folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return None
        try:
            for descriptor in self._by_age:
                try:
                    if os.readlink(str(descriptor), dir_fd=folder) == link:
                        return descriptor
                except OSError:
                    continue
            return None
        finally:
            os.close(folder)


class RecentHolders:
    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}  # by pid; the latest comes last

    def remember(self, pid: int, descriptor: int) -> None:
        history = self._histories.pop(pid, None)
        self._histories[pid] = history = history or _History()
        history.add(descriptor)
        if len(self._histories) > MAX_RECENT:
            del self._histories[next(iter(self._histories))]

    def scan(self, inodes: Collection[int]) -> dict[int, tuple[int, int]]:
        """For a thread. The processes that held a socket lately are searched first."""
        return scan(inodes, list(self._histories)[::-1])

    def find(self, inode: int) -> int | None:
        link = f"socket:[{inode}]"
        for pid, descriptor in self._usual():
            if _link(pid, descriptor) == link:
                self.remember(pid, descriptor)
                return pid
        for pid, history in self._busy():
            if (found := history.search(pid, link)) is not None:
                self.remember(pid, found)
                return pid
        for task, descriptor in islice(self._plausible(), MAX_QUICK_LINKS):
            if _link(task, descriptor) == link:
                # The newest ids include threads.
                if not (process := _PROCESS_ID.search(read_text(f"/proc/{task}/status"))):
                    return None
                pid = _eldest(int(process[1]), descriptor, link)
                self.remember(pid, descriptor)
                return pid
        return None

    def _usual(self) -> Iterator[tuple[int, int]]:
        for pid, history in reversed(self._histories.items()):
            yield pid, history.last
            yield pid, history.last + 1
        for pid, history in self._busy():
            yield from ((pid, descriptor) for descriptor in history.guesses())

    def _busy(self) -> list[tuple[int, _History]]:
        """The latest two processes that have held more than a few sockets."""
        recent = reversed(self._histories.items())
        return [(pid, history) for pid, history in recent if len(history) > len(_NEAR)][:2]

    def _plausible(self) -> Iterator[tuple[int, int]]:
        recent = [(pid, history.last) for pid, history in reversed(self._histories.items())]
        for pid, last in recent[:3]:
            yield from ((pid, last + step) for step in _NEAR)
        newest = int(read_text("/proc/loadavg").rpartition(" ")[2] or 0)
        new = range(newest, max(newest - MAX_NEWEST, 0), -1)
        known = [pid for pid, _ in recent]
        for pid in dict.fromkeys([*known[:1], *new, *known]):
            descriptors = _descriptors(pid, MAX_QUICK_EACH)
            if not descriptors:
                self._histories.pop(pid, None)
            yield from ((pid, descriptor) for descriptor in descriptors)


def scan(inodes: Collection[int], likely: Collection[int] = ()) -> dict[int, tuple[int, int]]:
    wanted = {f"socket:[{inode}]": inode for inode in inodes}
    found = {}
    deadline = monotonic() + SCAN_SECONDS + SCAN_SECONDS_EACH * len(wanted)
    parent_of, own = functools.cache(_parent), os.getpid()
    # This process comes last: it has two descriptors for each flow, and is hardly ever the client.
    others = (each for each in dict.fromkeys([*likely, *reversed(pids())]) if each != own)
    for pid in [*others, own]:
        for descriptor in _descriptors(pid):
            if (link := _link(pid, descriptor)) in wanted:
                found[wanted.pop(link)] = _eldest(pid, descriptor, link, parent_of), descriptor
            if not wanted or monotonic() > deadline:
                return found
    return found


class LinuxSystem:
    socket_at = staticmethod(sockets_linux.socket_at)
    ping_socket = staticmethod(ping_socket)
    pids = staticmethod(process_linux.pids)
    status = staticmethod(process_linux.status)
    program = staticmethod(process_linux.program)

    def __init__(self) -> None:
        self._sockets: sockets_linux.ExactSockets | None = None
        self._recent = RecentHolders()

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
