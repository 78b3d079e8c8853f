"""Runs the health checks that groups share, and spares a node those that its traffic answers."""

import asyncio
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from typing import Final

from turnout.core.protocols import Carrier, Refusal, Refused
from turnout.upstream.picking import Record

MIN_INTERVAL: Final = 0.25  # however many flows fail
UNPROVEN_SECONDS: Final = 2.0  # between the checks of a node whose use brings no answer
ANSWER_WAIT: Final = 1.0  # what a flow gets to make a check needless
REFRESH_SECONDS: Final = 30.0  # for the latency of a node whose flows are answered
SLOWDOWN, SLOWDOWN_SECONDS = 2.0, 0.05  # a check this much slower is soon repeated
FLOWS_WATCHED: Final = 8  # of each node
FLOW_WATCH_SECONDS: Final = 5.0
MIN_TIMEOUT, MAX_TIMEOUT = 1.0, 5.0
TIMEOUT_LATENCIES: Final = 4

Measure = Callable[[str, str | None, float], Awaitable[float]]  # node, URL, timeout: seconds
Key = tuple[str, str | None]  # a node and a URL: groups that ask the same share the checks
Clock = Callable[[], float]

_UNTRIED: Final = Record()

log = logging.getLogger(__name__)


class Checks:
    def __init__(
        self,
        measure: Measure,
        server_problem: Callable[[str], str | None],
        on_result: Callable[[Key, bool], None],
        clock: Clock = time.monotonic,
    ) -> None:
        """`on_result` is also told whether the node has just gone down or come back."""
        self._measure, self._server_problem = measure, server_problem
        self._on_result, self._clock = on_result, clock
        self._records: dict[str, dict[str | None, Record]] = {}  # by node and URL
        self.running: dict[Key, asyncio.Task[None]] = {}
        self._doubted: set[Key] = set()
        self._used: dict[Key, tuple[float, float]] = {}  # unproven since when, and `every`
        self._flows: defaultdict[str, deque[tuple[float, Carrier]]] = defaultdict(
            lambda: deque(maxlen=FLOWS_WATCHED)
        )
        self._answered: dict[str, float] = {}  # when each node's last answered flow began

    def record(self, key: Key) -> Record:
        record = self._stored(key)
        if not record.latencies and (problem := self._server_problem(key[0])):
            return Record(problem=problem, unreachable=True, checked_at=record.checked_at)
        return record

    def problem(self, node: str) -> str | None:
        """Why every kind of check fails on the node, if it does."""
        found = [record.problem for record in self._records.get(node, {}).values()]
        return found[0] if found and all(found) else None

    def answered_at(self, node: str) -> float:
        return self._answered.get(node, -math.inf)

    def used(self, key: Key, every: float | None) -> None:
        self._used.setdefault(key, (self._clock(), every or REFRESH_SECONDS))

    def carried(self, node: str, carrier: Carrier) -> None:
        self._flows[node].append((self._clock(), carrier))

    def suspect(self, node: str) -> None:
        self._doubted.update((node, url) for url in self._records.get(node, ()))
        self._settle_doubts()

    def start(self, key: Key) -> asyncio.Task[None]:
        """Returns the check that is under way, if there is one."""
        if key not in self.running:
            self._doubted.discard(key)
            self.running[key] = asyncio.create_task(self._check(key))
        return self.running[key]

    def follow_traffic(self) -> bool:
        """Starts the checks that use and doubt call for. Returns whether more may fall due."""
        now = self._clock()
        for node, flows in list(self._flows.items()):
            if begun := [moment for moment, carrier in flows if carrier.received]:
                self._answered[node] = begun[-1]
            while flows and flows[0][0] <= max(self.answered_at(node), now - FLOW_WATCH_SECONDS):
                flows.popleft()
            if not flows:
                del self._flows[node]
        for key, (since, every) in list(self._used.items()):
            record = self._stored(key)
            proven = max(record.checked_at, self.answered_at(key[0]))
            is_rested = now - record.checked_at >= UNPROVEN_SECONDS
            is_silent = proven < since <= now - ANSWER_WAIT and is_rested
            every = min(every, UNPROVEN_SECONDS) if _has_slowed(record) else every
            if is_silent or now - record.checked_at >= every:
                self.start(key)
            elif proven < since:
                continue
            del self._used[key]
        self._settle_doubts()
        return bool(self._used or self._flows or self._doubted)

    def follow_servers(self) -> None:
        """Checks one node whose server has gone down or come back since its last check."""
        for node, records in self._records.items():
            is_down = bool(self._server_problem(node))
            for url, record in records.items():
                if record.server_was_down != is_down and (node, url) not in self.running:
                    self.start((node, url))
                    return

    def keep_only(self, is_wanted: Callable[[Key], bool]) -> list[asyncio.Task[None]]:
        """Forgets the other checks, and returns those that it cancelled."""
        kept = (
            (node, {url: record for url, record in records.items() if is_wanted((node, url))})
            for node, records in self._records.items()
        )
        self._records = {node: records for node, records in kept if records}
        self._answered = {n: at for n, at in self._answered.items() if n in self._records}
        self._used = {key: use for key, use in self._used.items() if is_wanted(key)}
        self._doubted = set(filter(is_wanted, self._doubted))
        cancelled = [self.running.pop(key) for key in list(self.running) if not is_wanted(key)]
        for task in cancelled:
            task.cancel()
        return cancelled

    def _stored(self, key: Key) -> Record:
        records = self._records.get(key[0])
        return records.get(key[1], _UNTRIED) if records else _UNTRIED

    def _settle_doubts(self) -> None:
        for key in list(self._doubted):
            if self._clock() - self._stored(key).checked_at >= MIN_INTERVAL:
                self.start(key)

    async def _check(self, key: Key) -> None:
        node, url = key
        record = self._records.setdefault(node, {}).setdefault(url, Record())
        was_down, timeout = bool(record.problem), MAX_TIMEOUT
        if record.latency is not None:
            usual = max(MIN_TIMEOUT, TIMEOUT_LATENCIES * record.latency)
            timeout = min(MAX_TIMEOUT, usual * (1 + record.failures))
        try:
            record.passed(await self._measure(node, url, timeout))
        except Refused as refused:
            if refused.refusal is not Refusal.OVERLOADED:  # our trouble, not the node's
                is_down = refused.refusal is Refusal.NODE_DOWN
                record.failed(str(refused), is_down or bool(self._server_problem(node)))
        except Exception:
            log.exception("cannot check node %s", node)
        if self.running.get(key) is not asyncio.current_task():
            return  # it was forgotten meanwhile
        del self.running[key]
        record.checked_at = self._clock()
        record.server_was_down = bool(self._server_problem(node))
        if record.failures and not record.problem:
            self._doubted.add(key)
        self._on_result(key, was_down != bool(record.problem))


def _has_slowed(record: Record) -> bool:
    latencies = record.latencies
    return bool(latencies) and latencies[-1] > min(latencies) * SLOWDOWN + SLOWDOWN_SECONDS
