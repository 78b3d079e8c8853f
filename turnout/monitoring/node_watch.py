"""Measures the nodes in use, and tells when one goes down, comes back or turns slow."""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from turnout.config.groups import routes_in_use
from turnout.config.model import Config
from turnout.core.protocols import Refusal, Refused
from turnout.monitoring.events import Notices
from turnout.nodes.model import Node
from turnout.router.probes import TEST_TIMEOUT, Prober
from turnout.router.router import Router
from turnout.upstream.groups import Groups

DOWN_SECONDS = 2.0  # a shorter outage is not reported
UP_SECONDS = 2.0  # doubled by each relapse
MAX_UP_SECONDS = 300.0
RELAPSE_SECONDS = 600.0
BASELINE_SAMPLES, MIN_BASELINE_SAMPLES = 20, 3
SLOW_FACTOR, SLOW_MARGIN_MS = 3, 150.0
IN_A_ROW = 3

IDLE_SECONDS, WATCHED_SECONDS, DOUBT_SECONDS = 30.0, 5.0, 1.0  # between two measurements
SLOW_QUIET_SECONDS = 600.0


class NodeEvents:
    """Turns one node's health and latencies into the few changes that are worth a notice."""

    def __init__(self) -> None:
        self.is_down = False  # as last reported
        self._differs_since: float | None = None
        self._up_after, self._reported_up = UP_SECONDS, -math.inf
        self._usual: deque[float] = deque(maxlen=BASELINE_SAMPLES)
        self._high: list[float] = []
        self._is_slow = False
        self._failures = 0
        self._cause = ""

    @property
    def baseline(self) -> float | None:
        return median(self._usual) if len(self._usual) >= MIN_BASELINE_SAMPLES else None

    @property
    def is_in_doubt(self) -> bool:
        """Whether the next measurement should come soon."""
        return bool(self._high and not self._is_slow) or 0 < self._failures < IN_A_ROW

    @property
    def failing(self) -> str | None:
        """Why checks fail that used to pass. One that never passed may be the wrong check."""
        return self._cause if self._failures >= IN_A_ROW and self._usual else None

    def health(self, is_down: bool, now: float) -> Literal["down", "up"] | None:
        if is_down == self.is_down:
            self._differs_since = None
            return None
        if self._differs_since is None:
            self._differs_since = now
        if now - self._differs_since < (DOWN_SECONDS if is_down else self._up_after):
            return None
        self.is_down, self._differs_since = is_down, None
        if not is_down:
            self._reported_up = now
            return "up"
        is_relapse = now - self._reported_up < RELAPSE_SECONDS
        self._up_after = min(2 * self._up_after, MAX_UP_SECONDS) if is_relapse else UP_SECONDS
        return "down"

    def failed(self, cause: str) -> None:
        self._failures, self._cause = self._failures + 1, cause

    def forget_failures(self) -> None:
        self._failures = 0

    def measured(self, milliseconds: float) -> bool:
        """Whether the node has just turned slow. If it stays so, that becomes its baseline."""
        self._failures, usual = 0, self.baseline
        if usual is None or milliseconds <= max(SLOW_FACTOR * usual, usual + SLOW_MARGIN_MS):
            self._usual.append(milliseconds)
            self._high, self._is_slow = [], False
            return False
        if self._is_slow:
            self._usual.append(milliseconds)
            return False
        self._high.append(milliseconds)
        self._is_slow = len(self._high) >= IN_A_ROW
        return self._is_slow


@dataclass(slots=True)
class _Followed:
    node: Node
    events: NodeEvents = field(default_factory=NodeEvents)
    measured_at: float = -math.inf
    measuring: asyncio.Task[None] | None = None
    passes: int = 0  # the prober's count when its last latency was taken


class NodeWatch:
    def __init__(self, router: Router, groups: Groups, prober: Prober, notices: Notices) -> None:
        self._router, self._groups, self._prober = router, groups, prober
        self._notices = notices
        self._began = time.monotonic()
        self._followed: dict[str, _Followed] = {}  # a group's former pick stays, to see it fall
        self._routes: list[str] = []

    def follow(self, config: Config) -> None:
        self._routes = routes_in_use(config)
        in_use = set(self._routes)
        for route in self._routes:
            in_use.update(config.groups[route].nodes if route in config.groups else ())
        for name, followed in list(self._followed.items()):
            if name not in in_use or config.nodes.get(name) != followed.node:
                if followed.measuring:
                    followed.measuring.cancel()
                del self._followed[name]

    def tick(self, is_watched: bool) -> None:
        now = time.monotonic()
        nodes = self._router.snapshot.config.nodes
        picks = set(filter(None, map(self._groups.node_of, self._routes)))
        for name in (*self._routes, *picks):
            if name in nodes and name not in self._followed:
                self._followed[name] = _Followed(nodes[name])
        for name, followed in self._followed.items():
            events = followed.events
            if problem := self._groups.problem(name):
                events.forget_failures()
                followed.measured_at = -math.inf
                if name in self._routes:
                    self._prober.latencies_ms.pop(name, None)
            self._report_health(name, events, problem or events.failing, now)
            if name in picks and not problem:
                self._take_groups_check(name, followed)
            if problem or not self._is_due(followed, is_watched, now):
                continue
            followed.measured_at = now
            if name in picks:  # its group checks it, and while idle that must do
                if is_watched or events.is_in_doubt:
                    self._groups.suspect(name)
            elif name in self._routes:
                followed.measuring = asyncio.create_task(self._measure(name, events))

    def failing(self, name: str) -> str | None:
        """Why a node that accepts connections is down all the same."""
        return followed.events.failing if (followed := self._followed.get(name)) else None

    async def close(self) -> None:
        tasks = [each.measuring for each in self._followed.values() if each.measuring]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _take_groups_check(self, name: str, followed: _Followed) -> None:
        latency, passes = self._prober.latencies_ms.get(name), self._prober.passes[name]
        if latency is not None and passes != followed.passes:
            followed.passes = passes
            self._report_latency(name, followed.events, latency)

    def _is_due(self, followed: _Followed, is_watched: bool, now: float) -> bool:
        if followed.measuring and not followed.measuring.done():
            return False
        if followed.events.is_in_doubt:
            return now - followed.measured_at >= DOUBT_SECONDS
        if is_watched:
            return now - followed.measured_at >= WATCHED_SECONDS
        # They share the idle rate, so that it does not grow with the rules.
        sharing = max(1, sum(route in self._followed for route in self._routes))
        return now - max(followed.measured_at, self._began) >= IDLE_SECONDS * sharing

    async def _measure(self, name: str, events: NodeEvents) -> None:
        url = self._router.snapshot.config.probe
        try:
            seconds = await self._prober.measure(name, url, TEST_TIMEOUT)
        except Refused as refused:
            if refused.refusal is not Refusal.OVERLOADED:  # our trouble, not the node's
                events.failed(f"nothing gets through it: {refused}")
        else:
            self._report_latency(name, events, seconds * 1000)

    def _report_health(
        self, name: str, events: NodeEvents, problem: str | None, now: float
    ) -> None:
        change = events.health(problem is not None, now)
        if change == "down":
            self._notices.post("node_down", "error", f"Node {name} went down: {problem}", name)
        elif change == "up":
            self._notices.post("node_up", "info", f"Node {name} works again", name)

    def _report_latency(self, name: str, events: NodeEvents, latency: float) -> None:
        if events.measured(latency) and self._notices.is_news(("slow", name), SLOW_QUIET_SECONDS):
            message = f"Node {name} is slow: {latency:.0f} ms, and usually {events.baseline:.0f} ms"
            self._notices.post("node_slow", "warning", message, name)
