"""Keeps the lineage that `app:` rules depend on across a restart or a crash.

An orphan that was born after the last write has no record. It stays in its launcher's control
group, while services and desktop programs get their own, so only orphans in the groups of ruled
apps become unknown.
"""

import asyncio
import functools
import json
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic

import msgspec

from turnout.apps.lineage.tree import Image, Lineage, Run
from turnout.apps.process_linux import read_text, status
from turnout.apps.process_model import UNSEEN, Program, Status
from turnout.core.tasks import supervise
from turnout.storage.private import read_private, write_private

VERSION = 1
MAX_RECORDS = 4096
MAX_BYTES = 4 << 20
CHECK_SECONDS = 0.1
WRITE_SECONDS = 60.0  # for changes whose loss makes a process unknown rather than unruled

_log = logging.getLogger(__name__)

_Line = tuple[Program, ...]  # a process's program, then its ancestors
_Identity = tuple[int, int]  # a pid and its start time
_Census = dict[int, tuple[_Line, frozenset[str]]]


class _Stored(msgspec.Struct):
    version: int
    boot: str = ""
    since: int = 0  # a process that started at this time or later may have no record
    groups: frozenset[str] = frozenset()  # the control groups of ruled processes
    programs: list[Program] = []
    processes: list[tuple[int, int, list[int]]] = []  # pid, start time, indexes of its programs
    unrelated: frozenset[_Identity] = frozenset()  # orphans in those groups that no rule reaches


class LineageStore:
    """Saves and restores the processes for whose line of programs `rules_of` is not empty."""

    def __init__(
        self, path: Path, lineage: Lineage, rules_of: Callable[[_Line], frozenset[str]]
    ) -> None:
        self._path, self._lineage, self._rules_of = path, lineage, rules_of
        self._task: asyncio.Task[None] | None = None
        self._changed: set[int] = set()
        self._woken = asyncio.Event()
        self._groups: frozenset[str] = frozenset()
        self._written: object = None
        self._writing = threading.Lock()
        self._last_turn = 0
        self._has_warned = False

    async def follow(self) -> None:
        """Restores the records on the first call, and saves what the current rules need."""
        if self._task is None:
            self._restore()
            self._lineage.on_change = self._note
            self._task = supervise("save the lineage of processes", self._keep_saving)
        await self._save()

    def secure(self, pid: int) -> None:
        """Writes at once if a crash would leave this process with no rule and not unknown.

        It blocks, so that an app's first flow is never routed before its record exists.
        """
        if self._task and self._has_new_group({pid}):
            self._write(self._census(), self._next_turn())

    def discard(self) -> None:
        """Stops, and removes the file."""
        self._stop()
        self._write({}, self._next_turn())

    def close(self) -> None:
        """Stops, after a last write that leaves the next daemon the shortest gap."""
        if self._task:
            self._stop()
            self._written = None
            self._write(self._census(), self._next_turn())

    def _stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = self._lineage.on_change = None
        self._changed.clear()

    def _note(self, pid: int) -> None:
        self._changed.add(pid)
        self._woken.set()

    async def _keep_saving(self) -> None:
        due: float | None = None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if due is None else max(due - monotonic(), 0)):
                    await self._woken.wait()
            self._woken.clear()
            changed, self._changed = self._changed, set()
            if self._has_new_group(changed) or (due is not None and due <= monotonic()):
                due = None
                await self._save()
            if due is None and (self._has_warned or (self._groups and changed)):
                due = monotonic() + WRITE_SECONDS
            await asyncio.sleep(CHECK_SECONDS)

    def _has_new_group(self, pids: set[int]) -> bool:
        ruled = (pid for pid, (_, rules) in self._census(pids).items() if rules)
        return any(_group_of(pid) not in self._groups and status(pid) for pid in ruled)

    def _census(self, pids: set[int] | None = None) -> _Census:
        @functools.cache
        def judged(image: Image) -> tuple[_Line, frozenset[str]]:
            line = tuple(run.program for run in (image.run, *image.ancestors))
            return line, self._rules_of(line)

        return {pid: judged(image) for pid, image in self._lineage.images(pids).items()}

    def _next_turn(self) -> int:
        self._last_turn += 1
        return self._last_turn

    async def _save(self) -> None:
        await asyncio.to_thread(self._write, self._census(), self._next_turn())

    def _write(self, census: _Census, turn: int) -> None:
        with self._writing:
            if turn != self._last_turn:  # a later census replaces this one
                return
            stored, essence = _survey(census)
            if essence == self._written:
                return
            try:
                if stored.groups:
                    write_private(self._path, _encode(stored))
                else:
                    self._path.unlink(missing_ok=True)
            except OSError as error:
                if not self._has_warned:
                    _log.warning("a restart would take detached programs off app rules: %s", error)
                self._written, self._has_warned = None, True
            else:
                self._written, self._has_warned = essence, False
            self._groups = stored.groups

    def _restore(self) -> None:
        try:
            stored, lines = _decode(read_private(self._path))
        except FileNotFoundError:
            stored, lines = _Stored(VERSION), {}
        except (OSError, ValueError, LookupError, msgspec.DecodeError) as error:
            _log.warning(
                "%s cannot be read, so app rules miss programs whose launcher has exited: %s",
                self._path,
                error,
            )
            stored, lines = _Stored(VERSION), {}
        if not stored.groups or stored.boot != _boot():
            return
        census = self._census()
        live = _statuses(census)
        # An app that started in the gap may have left orphans too.
        groups = stored.groups | {_group_of(pid) for pid in live if census[pid][1]}
        earlier = {}
        for pid, found in live.items():
            if line := lines.get((pid, found.started)):
                earlier[pid] = line
            elif (
                found.started >= stored.since
                and (pid, found.started) not in stored.unrelated
                and _may_be_orphan(pid, live)
                and _group_of(pid) in groups
            ):
                earlier[pid] = (UNSEEN, *census[pid][0][1:])
        self._lineage.restore({pid: _image_of(line) for pid, line in earlier.items()})


def _survey(census: _Census) -> tuple[_Stored, object]:
    """Returns the records, and the part of them whose change is worth a write."""
    if not any(rules for _, rules in census.values()):
        return _Stored(VERSION), ()
    live = _statuses(census)
    ruled = sorted((pid for pid in live if census[pid][1]), key=lambda pid: live[pid].started)
    groups = frozenset(group for pid in ruled if (group := _group_of(pid)) is not None)
    orphans = {pid for pid in live if _may_be_orphan(pid, live) and _group_of(pid) in groups}
    since = max((found.started for found in live.values()), default=0)
    if len(ruled) > MAX_RECORDS:
        since = live[ruled[MAX_RECORDS]].started
    indexes: dict[Program, int] = {}
    processes = []
    for pid in ruled[:MAX_RECORDS]:
        line = [indexes.setdefault(each, len(indexes)) for each in dict.fromkeys(census[pid][0])]
        processes.append((pid, live[pid].started, line))
    unrelated = [(pid, live[pid].started) for pid in sorted(orphans) if not census[pid][1]]
    stored = _Stored(
        VERSION,
        _boot(),
        since,
        groups,
        list(indexes),
        processes,
        frozenset(unrelated[:MAX_RECORDS]),
    )
    # /proc leads from the others to a parent with the same rules, so they cause no write.
    roots = {
        (pid, live[pid].started, census[pid][1])
        for pid in ruled
        if pid in orphans or census.get(live[pid].parent, ((), None))[1] != census[pid][1]
    }
    return stored, (stored.groups, stored.unrelated, roots)


def _encode(stored: _Stored) -> bytes:
    """Uses the standard library's JSON, which can hold file names that are not UTF-8."""
    data = json.dumps(msgspec.to_builtins(stored), separators=(",", ":")).encode()
    if len(data) <= MAX_BYTES or not stored.processes:
        return data
    return _encode(_Stored(VERSION, stored.boot, 0, stored.groups, unrelated=stored.unrelated))


def _decode(data: bytes) -> tuple[_Stored, dict[_Identity, _Line]]:
    stored = msgspec.convert(json.loads(data), _Stored)
    if stored.version != VERSION:
        raise ValueError(f"version {stored.version} is not {VERSION}")
    programs = [UNSEEN if each == UNSEEN else each for each in stored.programs]
    return stored, {
        (pid, started): tuple(programs[index] for index in line)
        for pid, started, line in stored.processes[:MAX_RECORDS]
    }


def _image_of(line: _Line) -> Image:
    return Image(Run(line[0], True), tuple(Run(program, True) for program in line[1:]))


def _statuses(census: _Census) -> dict[int, Status]:
    return {pid: found for pid in census if (found := status(pid))}


def _may_be_orphan(pid: int, live: Mapping[int, Status]) -> bool:
    """Whether its parent may have adopted it. /proc does not show which are subreapers."""
    own = live[pid]
    if not own.session and own.parent in (0, 2):  # a kernel thread
        return False
    if own.parent == 1 or not (parent := live.get(own.parent)):
        return True
    return parent.session != own.session or (own.group != parent.group and own.group not in live)


def _group_of(pid: int) -> str | None:
    """The process's control groups: empty on a kernel without them, None once it has ended."""
    return read_text(f"/proc/{pid}/cgroup") or ("" if status(pid) else None)


def _boot() -> str:
    """Identifies this boot. A restarted container has the same boot id, but a new init."""
    init = status(1)
    return f"{read_text('/proc/sys/kernel/random/boot_id').strip()} {init.started if init else 0}"
