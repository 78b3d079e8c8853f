"""Finds the process that holds a socket, among the descriptors in /proc."""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from time import monotonic

from turnout.apps.process_linux import pids, read_text, status

MAX_RECENT = 12
MAX_NEWEST = 12
MAX_QUICK_EACH = 128  # descriptors tried in one process by a quick look
MAX_QUICK_LINKS = 512
MAX_SHARERS = 8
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


class RecentHolders:
    def __init__(self) -> None:
        self._last: dict[int, int] = {}  # each process's last descriptor; the latest comes last

    def remember(self, pid: int, descriptor: int) -> None:
        self._last.pop(pid, None)
        self._last[pid] = descriptor
        if len(self._last) > MAX_RECENT:
            del self._last[next(iter(self._last))]

    def find(self, inode: int) -> int | None:
        link = f"socket:[{inode}]"
        for pid, descriptor in self._usual():
            if _link(pid, descriptor) == link:
                self.remember(pid, descriptor)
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
        for pid, last in reversed(self._last.items()):
            yield pid, last
            yield pid, last + 1

    def _plausible(self) -> Iterator[tuple[int, int]]:
        recent = list(reversed(self._last.items()))
        for pid, last in recent[:3]:
            yield from ((pid, last + step) for step in _NEAR)
        newest = int(read_text("/proc/loadavg").rpartition(" ")[2] or 0)
        new = range(newest, max(newest - MAX_NEWEST, 0), -1)
        known = [pid for pid, _ in recent]
        for pid in dict.fromkeys([*known[:1], *new, *known]):
            descriptors = _descriptors(pid, MAX_QUICK_EACH)
            if not descriptors:
                self._last.pop(pid, None)
            yield from ((pid, descriptor) for descriptor in descriptors)


def scan(inodes: Collection[int]) -> dict[int, tuple[int, int]]:
    wanted = {f"socket:[{inode}]": inode for inode in inodes}
    found = {}
    deadline = monotonic() + SCAN_SECONDS + SCAN_SECONDS_EACH * len(wanted)
    parent_of, own = functools.cache(_parent), os.getpid()
    # This process comes last: it has two descriptors for each flow, and is hardly ever the client.
    for pid in [*(each for each in reversed(pids()) if each != own), own]:
        for descriptor in _descriptors(pid):
            if (link := _link(pid, descriptor)) in wanted:
                found[wanted.pop(link)] = _eldest(pid, descriptor, link, parent_of), descriptor
            if not wanted or monotonic() > deadline:
                return found
    return found
