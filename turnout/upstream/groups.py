"""Checks the members of groups, and picks each group's member from their recent checks."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Final

from turnout.config.groups import routes_named
from turnout.config.model import Config, Group, Pick
from turnout.core.protocols import Dialer, Refusal, Refused
from turnout.core.tasks import supervise
from turnout.upstream.manager import Upstreams

FAILURES_TO_FALL: Final = 2  # one lost packet moves nothing
PASSES_TO_RISE: Final = 3  # before a member takes traffic from one that works
MARGIN: Final = 1.2  # how much slower the member in use must be before it is left
MARGIN_SECONDS: Final = 0.010

IN_USE_INTERVAL: Final = 2.0
SPARE_INTERVAL: Final = 5.0  # or a second for each member, in a bigger group
MIN_INTERVAL: Final = 0.25  # however many flows fail
MIN_TIMEOUT, MAX_TIMEOUT = 1.0, 5.0
TIMEOUT_LATENCIES: Final = 4
FIRST_PICK_WAIT: Final = 1.0
MAX_PARALLEL_CHECKS: Final = 16  # of spare members; one in use never queues

Measure = Callable[[str, str | None, float], Awaitable[float]]  # node, URL, timeout: seconds
_Key = tuple[str, str | None]  # groups that ask the same of a node share its checks

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Record:
    """One member's checks."""

    latencies: deque[float] = field(default_factory=lambda: deque(maxlen=PASSES_TO_RISE))
    failures: int = 0  # in a row
    has_fallen: bool = False
    problem: str | None = None  # why it counts as down
    unreachable: bool = False  # not even its server answers

    @property
    def latency(self) -> float | None:
        return median(self.latencies) if self.latencies else None

    @property
    def is_stable(self) -> bool:
        return len(self.latencies) == PASSES_TO_RISE and not self.failures

    def passed(self, seconds: float) -> None:
        self.latencies.append(seconds)
        self.failures, self.problem, self.unreachable = 0, None, False

    def failed(self, problem: str, unreachable: bool) -> None:
        self.failures += 1
        self.unreachable = unreachable
        if unreachable or not self.latencies or self.failures >= FAILURES_TO_FALL:
            self.latencies.clear()
            self.problem, self.has_fallen = problem, True


def choose(pick: Pick, members: Mapping[str, Record], current: str | None) -> str | None:
    """`members` come in order of preference. None when none can be reached."""
    up = {name: record for name, record in members.items() if record.problem is None}
    if not up:
        # All failing alike may be the fault of what the checks ask, so a member is still tried.
        reachable = [name for name, record in members.items() if not record.unreachable]
        return (
            current if pick == "fastest" and current in reachable else next(iter(reachable), None)
        )
    return _failover(up, current) if pick == "failover" else _fastest(up, current)


def _failover(up: Mapping[str, Record], current: str | None) -> str:
    for name, record in up.items():
        proven = record.is_stable or (record.latencies and not record.has_fallen)
        if name == current or proven or not (current in up or record.has_fallen):
            return name
    return next(iter(up))


def _fastest(up: Mapping[str, Record], current: str | None) -> str:
    measured = sorted((n for n in up if up[n].latencies), key=lambda n: up[n].latency or 0)
    if current is None or current not in measured:
        return measured[0] if measured else min(up, key=lambda name: name != current)
    best_of_current = min(up[current].latencies)
    for name in measured:
        worst = max(up[name].latencies)
        if up[name].is_stable and worst * MARGIN + MARGIN_SECONDS < best_of_current:
            return name
    return current


@dataclass(slots=True)
class _Watch:
    record: Record = field(default_factory=Record)
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    checked: asyncio.Event = field(default_factory=asyncio.Event)  # replaced after each check
    task: asyncio.Task[None] | None = None


class Groups:
    def __init__(self, upstreams: Upstreams, measure: Measure, on_pick: Callable[[], None]) -> None:
        self._upstreams, self._measure, self._on_pick = upstreams, measure, on_pick
        self._groups: dict[str, Group] = {}
        self._watched: set[str] = set()
        self._picks: dict[str, str | None] = {}
        self._watches: dict[_Key, _Watch] = {}
        self._room = asyncio.Semaphore(MAX_PARALLEL_CHECKS)
        self._news = asyncio.Event()

    def configure(self, config: Config, changed_nodes: Collection[str]) -> None:
        """A subscription's nodes are left in peace until something uses it as a group."""
        before, named = self._groups, routes_named(config)
        self._groups = {
            name: replace(group, url=group.url or config.probe)
            for name, group in config.groups.items()
        }
        self._watched = {n for n in self._groups if n not in config.subscriptions or n in named}
        self._picks = {
            name: self._picks[name]
            for name, group in self._groups.items()
            if name in before and group.pick == before[name].pick
        }
        wanted = {key for name in self._watched for key in self._keys(name)}
        for key in [key for key in self._watches if key not in wanted or key[0] in changed_nodes]:
            self._stop(key)
        for name, group in self._groups.items():
            if name in self._watched:
                self._start(name)
                if name in before and group.every != before[name].every:
                    self._wake(name)
            self._repick(name)

    async def settled(self) -> None:
        """Gives new groups a moment to find a member that works."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_PICK_WAIT):
                while any(map(self._is_untried, self._watched)):
                    self._news.clear()
                    await self._news.wait()

    def in_use(self, route: str) -> str:
        """A group's pick. Any other route, and a group with no pick, stands for itself."""
        if route in self._groups and route not in self._watched:
            self._watched.add(route)
            self._start(route)
        return self._picks.get(route) or route

    def pick(self, name: str) -> str | None:
        return self._picks.get(name)

    def dialer(self, route: str) -> Dialer:
        node = self.in_use(route)
        if node in self._groups:
            raise Refused(Refusal.NODE_DOWN, f"group {route} is down: {self.problem(route)}")
        return self._upstreams.dialer(node)

    def problem(self, name: str) -> str | None:
        """Of a group, or of a node as its checks see it too."""
        if name not in self._groups:
            found = [w.record.problem for key, w in self._watches.items() if key[0] == name]
            return self._upstreams.problem(name) or (found[0] if found and all(found) else None)
        records = self._records(name)
        if not records:
            return "it has no nodes"
        if not all(record.problem for record in records.values()):
            return None
        node = self._picks.get(name) or next(iter(records))
        return f"no member passes its check ({node}: {records[node].problem})"

    def suspect(self, node: str) -> None:
        for key, watch in self._watches.items():
            if key[0] == node:
                watch.wake.set()

    async def recheck(self, name: str, node: str) -> None:
        """After a flow could not go through `node`: returns once the pick allows for that."""
        group = self._groups.get(name)
        if group and (watch := self._watches.get((node, group.url))):
            watch.wake.set()
            await watch.checked.wait()

    async def close(self) -> None:
        tasks = [watch.task for watch in self._watches.values() if watch.task]
        self._groups, self._watched, self._picks = {}, set(), {}
        for key in list(self._watches):
            self._stop(key)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _keys(self, name: str) -> list[_Key]:
        group = self._groups[name]
        return [(node, group.url) for node in group.nodes]

    def _start(self, name: str) -> None:
        for key in self._keys(name):
            if key not in self._watches:
                watch = self._watches[key] = _Watch()
                watch.task = supervise(f"check node {key[0]}", partial(self._watch, key, watch))

    def _stop(self, key: _Key) -> None:
        watch = self._watches.pop(key)
        watch.checked.set()
        if watch.task:
            watch.task.cancel()

    def _wake(self, name: str) -> None:
        for key in self._keys(name):
            self._watches[key].wake.set()

    def _is_untried(self, name: str) -> bool:
        pick = self._picks.get(name)
        return pick is not None and self._records(name)[pick] == Record()

    def _records(self, name: str) -> dict[str, Record]:
        records = {}
        for key in self._keys(name):
            record = self._watches[key].record if key in self._watches else Record()
            if not record.latencies and (problem := self._upstreams.problem(key[0])):
                record = Record(problem=problem, unreachable=True)
            records[key[0]] = record
        return records

    def _repick(self, name: str) -> None:
        is_new, old, records = name not in self._picks, self._picks.get(name), self._records(name)
        new = self._picks[name] = choose(self._groups[name].pick, records, old)
        if new == old and not is_new:
            return
        self._on_pick()
        if name not in self._watched:
            return
        if new is None:
            log.warning("group %s is down, so its traffic is refused: %s", name, self.problem(name))
            return
        why = records[old].problem if old in records else None
        log.info("group %s uses %s%s", name, new, f", since {old} is down: {why}" if why else "")
        self.suspect(new)  # it was a spare, which is seldom checked

    def _users(self, key: _Key) -> dict[str, Group]:
        groups = ((name, self._groups[name]) for name in self._watched)
        return {name: g for name, g in groups if g.url == key[1] and key[0] in g.nodes}

    async def _watch(self, key: _Key, watch: _Watch) -> None:
        record = watch.record
        while True:
            in_use = key[0] in self._picks.values()
            async with contextlib.nullcontext() if in_use else self._room:
                watch.wake.clear()
                await self._check(key, record)
            for name in self._users(key):
                self._repick(name)
            watch.checked.set()
            watch.checked = asyncio.Event()
            self._news.set()
            await asyncio.sleep(MIN_INTERVAL)
            # A doubt is settled at once, and so is how fast a new member is.
            if record.problem or record.is_stable or (record.has_fallen and not record.failures):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._interval(key) - MIN_INTERVAL):
                        await watch.wake.wait()

    async def _check(self, key: _Key, record: Record) -> None:
        timeout = MAX_TIMEOUT
        if record.latency is not None:
            usual = max(MIN_TIMEOUT, TIMEOUT_LATENCIES * record.latency)
            timeout = min(MAX_TIMEOUT, usual * (1 + record.failures))
        try:
            record.passed(await self._measure(*key, timeout))
        except Refused as refused:
            if refused.refusal is not Refusal.OVERLOADED:  # our trouble, not the node's
                is_down = refused.refusal is Refusal.NODE_DOWN
                record.failed(str(refused), is_down or bool(self._upstreams.problem(key[0])))

    def _interval(self, key: _Key) -> float:
        intervals = []
        for name, group in self._users(key).items():
            if self._picks[name] == key[0]:
                usual = IN_USE_INTERVAL
            elif self.problem(name):
                usual = max(IN_USE_INTERVAL, len(group.nodes) / MAX_PARALLEL_CHECKS)
            else:
                usual = max(SPARE_INTERVAL, len(group.nodes))
            intervals.append(group.every or usual)
        return min(intervals)
