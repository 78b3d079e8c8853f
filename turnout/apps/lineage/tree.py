"""What each process runs, and what started it.

Programs are recorded rather than the rules they met, so a rule added later applies to them too.
"""

import asyncio
import logging
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from turnout.apps.process_model import (
    UNSEEN,
    Event,
    Events,
    Executed,
    Exited,
    Forked,
    Loaded,
    Lost,
    Program,
    Renamed,
    Status,
    System,
)
from turnout.core.log_throttle import LogThrottle
from turnout.core.tasks import supervise

MAX_ANCESTORS = 48  # distinct programs remembered for one process
MAX_DEPTH = 128  # generations followed through live processes
MAX_EXITED = 1024
MAX_PROCESSES = 65536
MAX_UNTRACKED = 1024
MAX_READS_AT_ONCE = 32
MAX_ATTEMPTS = 16
SNAPSHOT_SECONDS = 0.5

_log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Run:
    """One exec. Forks and descendants share it, so a late reading reaches them all."""

    program: Program
    is_read: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    run: Run
    ancestors: tuple[Run, ...] = ()  # the nearest first

    def successor(self, program: Program, is_read: bool = False) -> "Image":
        # Only the nearest run of a program can decide anything.
        line = [self.run, *(each for each in self.ancestors if each.program != self.run.program)]
        if len(line) > MAX_ANCESTORS:
            middle = MAX_ANCESTORS // 2
            del line[middle + (line[middle].program is UNSEEN)]
        return Image(Run(program, is_read), tuple(line))

    def with_gap(self) -> "Image":
        """The image to go on from when other programs may have run since this one."""
        return self.successor(UNSEEN, True)


@dataclass(slots=True, eq=False)
class Process:
    image: Image
    parent: int
    pins: tuple[str, ...] = ()  # the innermost last
    status: Status | None = None
    is_confirmed: bool = False  # read again since it began to use the network


class Lineage:
    def __init__(self, system: System) -> None:
        self._system = system
        self._processes: dict[int, Process] = {}
        self._exited: dict[int, None] = {}
        self._unread: dict[int, int] = {}  # with the attempts so far
        self._doubted: set[int] = set()  # not checked since events were lost
        self._has_lost = False
        self._events: Events | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._snapshots: asyncio.Task[None] | None = None
        self._log_throttle = LogThrottle(_log, math.inf)
        self.on_change: Callable[[int], None] | None = None

    def start(self) -> None:
        if self._loop:
            return
        self._loop = asyncio.get_running_loop()
        self._processes.clear()
        try:
            self._events = self._system.events()
        except OSError as error:
            remedy = "; it takes root or CAP_PERFMON" if sys.platform == "linux" else ""
            self._log_throttle.warn(
                f"cannot follow processes as they start ({error.strerror}{remedy}): "
                "an app rule may miss a program whose launcher exits at once"
            )
            self._snapshots = supervise("follow the processes", self._keep_looking)
            return
        for descriptor in self._events.descriptors():
            self._loop.add_reader(descriptor, self._wake)

    def stop(self) -> None:
        if self._snapshots:
            self._snapshots.cancel()
        if self._events and self._loop:
            for descriptor in self._events.descriptors():
                self._loop.remove_reader(descriptor)
            self._events.close()
        self._events = self._loop = self._snapshots = None
        for table in (self._processes, self._exited, self._unread):
            table.clear()
        self._doubted.clear()
        self._has_lost = False

    async def snapshot(self) -> None:
        """Records the processes that no event announced, a few at a time."""
        self._catch_up()
        pids = self._system.pids()
        for pid in self._processes.keys() - set(pids) - self._exited.keys():
            self._retire(pid)
        new = [pid for pid in pids if pid not in self._processes or pid in self._exited]
        for count, pid in enumerate(new, 1):
            self._observe(pid)
            if count % MAX_READS_AT_ONCE == 0:
                await asyncio.sleep(0)
                self._catch_up()

    def get(self, pid: int) -> Process | None:
        """None if its program cannot be told."""
        self._catch_up()
        process = self._processes.get(pid) if self._events else None
        if not (process := process or self._observe(pid)):
            return None
        if not process.is_confirmed and (program := self._system.program(pid)):
            self._report(pid)
            # It may have joined a sandbox's group since its exec, or become a Wine program.
            image = process.image
            if image.run.program.executable in ("", program.executable):
                run = Run(program.with_earlier(image.run.program), True)
                process.image = Image(run, image.ancestors)
                process.is_confirmed = True
            else:
                self._catch_up()
                if process.image is image:  # its exec was among the events that were lost
                    process.image = self._unannounced(image).successor(program, True)
        return process if process.image.run.program.executable else None

    def images(self, pids: Collection[int] | None = None) -> dict[int, Image]:
        """The images of these processes, or of all. Some may have exited."""
        self._catch_up()
        known = self._processes
        return {pid: known[pid].image for pid in (known if pids is None else pids) if pid in known}

    def restore(self, earlier: Mapping[int, Image]) -> None:
        """Makes each process descend from its earlier image, and passes that to its children."""
        children = self._children()
        waiting: list[tuple[int, Image, set[Run] | None]]
        waiting = [(pid, image, None) for pid, image in earlier.items() if pid in self._processes]
        done = set(earlier)
        while waiting:
            pid, source, replaced = waiting.pop()
            process = self._processes[pid]
            old = process.image
            kept = [] if replaced is None else [run for run in old.ancestors if run not in replaced]
            process.image = Image(old.run, (*kept, *source.successor(Program()).ancestors))
            for child in set(children.get(pid, ())) - done:
                done.add(child)
                waiting.append((child, process.image, {old.run, *old.ancestors}))

    def pin(self, pid: int, key: str) -> None:
        self._catch_up()
        if not (root := self._observe(pid)) or key in root.pins:
            return
        for other in self._system.pids():
            if other not in self._processes:
                self._observe(other)
        children = self._children()
        outer, waiting = root.pins, [pid]
        while waiting:
            process = self._processes[member := waiting.pop()]
            if key not in process.pins:
                process.pins = (*outer, key, *(pin for pin in process.pins if pin not in outer))
                waiting += children.get(member, ())

    def unpin(self, key: str) -> None:
        for process in self._processes.values():
            if key in process.pins:
                process.pins = tuple(pin for pin in process.pins if pin != key)

    def pin_roots(self, key: str) -> list[tuple[int, int]]:
        """The pid and start time of each pinned process whose parent is not pinned."""
        self._catch_up()
        pinned = {pid for pid, process in self._processes.items() if key in process.pins}
        live = {pid: found for pid in sorted(pinned) if (found := self._system.status(pid))}
        return [(pid, found.started) for pid, found in live.items() if found.parent not in live]

    def pin_is_live(self, key: str) -> bool:
        self._catch_up()
        if not self._events:
            for pid in set(self._system.pids()) - self._processes.keys():
                self._observe(pid)
        holders = [pid for pid, process in self._processes.items() if key in process.pins]
        unread = set()
        for pid in reversed(holders):
            if not (found := self._observe(pid)):
                unread.add(pid)
            elif key in found.pins:
                return True
        # With no descriptor left nothing can be read, which does not mean that it has ended.
        unread.difference_update(self._exited)
        return bool(unread) and not unread.isdisjoint(self._system.pids())

    def _children(self) -> dict[int, list[int]]:
        children: dict[int, list[int]] = {}
        for child, process in self._processes.items():
            children.setdefault(process.parent, []).append(child)
        return children

    def _report(self, pid: int) -> None:
        if self.on_change:
            self.on_change(pid)

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(SNAPSHOT_SECONDS)
            await self.snapshot()

    def _catch_up(self) -> None:
        if self._events and (events := self._events.drain()):
            self._apply(events)

    def _wake(self) -> None:
        """Reads new programs while they last: only /proc has their arguments and sandbox."""
        self._catch_up()
        readings, attempts = [], {}
        for _ in range(min(len(self._unread), MAX_READS_AT_ONCE)):
            pid, attempts[pid] = self._unread.popitem()
            process = self._processes.get(pid)
            if process and not process.image.run.is_read and pid not in self._exited:
                readings.append((pid, process.image, self._system.program(pid)))
        # A reading counts only if no other exec came before it.
        self._catch_up()
        for pid, image, program in readings:
            if (process := self._processes.get(pid)) and process.image is image:
                if program and program.executable == image.run.program.executable:
                    image.run.program = program.with_earlier(image.run.program)
                    image.run.is_read = True
                    self._report(pid)
                elif pid not in self._exited and (tries := attempts[pid] + 1) < MAX_ATTEMPTS:
                    self._unread[pid] = tries  # still loading; its next mapping wakes us

    def _apply(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Lost):
                self._recover()
                continue
            pid = event.pid
            self._report(pid)
            if isinstance(event, Forked):
                parent = self._processes.get(event.parent) or self._observe(event.parent)
                image, pins = (parent.image, parent.pins) if parent else (self._root(Program()), ())
                self._store(pid, Process(image, event.parent, pins))
                if event.parent in self._doubted:
                    self._doubted.add(pid)
                if not image.run.is_read:
                    self._unread[pid] = 0
            elif not (process := self._processes.get(pid)):
                continue
            elif isinstance(event, Executed):
                self._exited.pop(pid, None)  # an exec by another thread ends the first
                earlier = process.image.with_gap() if pid in self._doubted else process.image
                process.image = earlier.successor(Program())
                process.is_confirmed = False
                self._unread[pid] = 0
            elif isinstance(event, Loaded) and not process.image.run.is_read:
                process.image.run.program = event.program
            elif isinstance(event, Renamed):
                process.is_confirmed = False
            elif isinstance(event, Exited):
                self._retire(pid)

    def _recover(self) -> None:
        self._log_throttle.warn(
            "processes started faster than they could be followed: "
            "those whose launcher is unknown take the most protective route that an app rule "
            "could give them, until they are started again"
        )
        self._has_lost = True
        self._doubted.update(self._processes)
        for process in self._processes.values():
            process.is_confirmed = False
        if self._loop and (self._snapshots is None or self._snapshots.done()):
            self._snapshots = supervise("read the processes again", self._verify)

    async def _verify(self) -> None:
        """After a loss, any record may be of an earlier program or an earlier process."""
        while True:
            for count, pid in enumerate(sorted(self._doubted), 1):
                if count % MAX_READS_AT_ONCE == 0:
                    await asyncio.sleep(0)
                self._catch_up()
                if pid in self._exited and self._system.status(pid):
                    self._forget(pid)
                self._observe(pid)
                self._doubted.discard(pid)
            await self.snapshot()
            if not self._doubted:
                return
            await asyncio.sleep(0)

    def _make_up_for_exec(self, process: Process, pid: int) -> None:
        program = self._system.program(pid)
        image, known = process.image, process.image.run.program
        if program and program.names - known.names:
            if known.executable not in ("", program.executable):
                image = image.with_gap()
            process.image = image.successor(program, True)

    def _unannounced(self, earlier: Image) -> Image:
        """What a program that no event announced descends from."""
        return earlier.with_gap() if self._has_lost else earlier

    def _root(self, program: Program, is_read: bool = False) -> Image:
        """The image of a process whose parent cannot be found."""
        return Image(Run(program, is_read), (Run(UNSEEN, True),) if self._has_lost else ())

    def _store(self, pid: int, process: Process) -> None:
        self._exited.pop(pid, None)
        self._processes[pid] = process
        self._report(pid)
        if len(self._processes) > (MAX_PROCESSES if self._loop else MAX_UNTRACKED):
            self._forget(next(iter(self._processes)))

    def _forget(self, pid: int) -> None:
        for table in (self._processes, self._exited, self._unread):
            table.pop(pid, None)

    def _retire(self, pid: int) -> None:
        """Keeps it a while: its other threads may run on, and orphans point to their leader."""
        self._exited[pid] = None
        self._report(pid)
        self._unread.pop(pid, None)
        if len(self._exited) > MAX_EXITED:
            oldest = next(iter(self._exited))
            del self._exited[oldest]
            if not self._system.status(oldest):
                self._forget(oldest)

    def _observe(self, pid: int, depth: int = 0) -> Process | None:
        """The live process, with its record checked or made from what the system shows now."""
        if not (status := self._system.status(pid)):
            return None
        process = self._processes.get(pid)
        if process and (process.status is None or process.status.started == status.started):
            if not self._events and process.status and process.status.layout != status.layout:
                process.image = self._after(process.image, pid)
                process.is_confirmed = False
            elif self._events and self._snapshots and not self._snapshots.done():
                self._make_up_for_exec(process, pid)
            process.status = status
            return process
        parent_pid, parent = self._starter(pid, status, depth)
        if parent:
            image = self._after(self._unannounced(parent.image), pid)
            process = Process(image, parent_pid, parent.pins, status)
        else:
            image = self._root(self._system.program(pid) or Program(), True)
            process = Process(image, 0, (), status)
        self._store(pid, process)
        return process

    def _after(self, earlier: Image, pid: int) -> Image:
        return earlier.successor(self._system.program(pid) or Program(), True)

    def _starter(self, own: int, status: Status, depth: int) -> tuple[int, Process | None]:
        if not self._loop or depth >= MAX_DEPTH:
            return 0, None
        parent = self._observe(status.parent, depth + 1)
        if not parent or not parent.status or parent.status.session != status.session:
            # An orphan: whoever leads its group or session is the best guess.
            for pid in (status.group, status.session):
                leader = self._processes.get(pid)
                seen = leader.status if leader and pid != own else None
                if seen and seen.session == status.session and seen.started <= status.started:
                    return pid, leader
        return status.parent, parent
