"""Measures the nodes in use, and tells when one goes down, comes back or turns slow.

A node works only once data has come back through it, in a flow or in a check.
"""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from turnout.config.groups import routes_in_use
from turnout.config.model import Config
from turnout.control.messages import NodeHealth
from turnout.core.protocols import Refusal, Refused
from turnout.core.verdict import BLOCK, DIRECT
from turnout.monitoring.events import Notices
from turnout.nodes.model import Node
from turnout.router.flow import Flow
from turnout.router.probes import TEST_TIMEOUT, Prober
from turnout.router.router import Router
from turnout.upstream.groups import FEW_MEMBERS, Groups

DOWN_SECONDS = 2.0  # a shorter outage is not reported
UP_SECONDS = 2.0  # doubled by each relapse
MAX_UP_SECONDS = 300.0
RELAPSE_SECONDS = 600.0
BASELINE_SAMPLES, MIN_BASELINE_SAMPLES = 20, 3
SLOW_FACTOR, SLOW_MARGIN_MS = 3, 150.0
IN_A_ROW = 3

IDLE_SECONDS, WATCHED_SECONDS, DOUBT_SECONDS = 30.0, 5.0, 1.0  # between two measurements
SLOW_QUIET_SECONDS = 600.0
RETRY_STEP_SECONDS = 2.0  # the wait for a failing node's next check grows by this
MIN_TIMEOUT, TIMEOUT_BASELINES = 2.0, 4
ANSWER_SECONDS = 3.0  # after which a flow counts as unanswered
FLOWS_AWAITED = 8  # of each node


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
        self._unanswered = 0  # flows in a row
        self._checks_may_be_wrong = False  # flows were answered where they failed

    @property
    def baseline(self) -> float | None:
        return median(self._usual) if len(self._usual) >= MIN_BASELINE_SAMPLES else None

    @property
    def is_in_doubt(self) -> bool:
        """Whether the next measurement should come soon."""
        if self._checks_may_be_wrong:
            return self._unanswered >= IN_A_ROW and self._failures < IN_A_ROW
        is_silent = self._unanswered >= (IN_A_ROW if self._usual else 1)
        is_failing = (is_silent or self._failures > 0) and self._failures < IN_A_ROW
        return bool(self._high and not self._is_slow) or is_failing

    @property
    def failing(self) -> str | None:
        """Why nothing gets through. Flows that are answered outweigh the checks."""
        is_borne_out = not self._checks_may_be_wrong or self._unanswered >= IN_A_ROW
        return self._cause if self._failures >= IN_A_ROW and is_borne_out else None

    @property
    def retry_after(self) -> float:
        """Between the checks of a failing node."""
        return RETRY_STEP_SECONDS * (1 + self._failures - IN_A_ROW) if self.failing else math.inf

    @property
    def timeout(self) -> float:
        """For the next check. A quick node that stalls is found out sooner."""
        if not self._usual:
            return TEST_TIMEOUT
        usual = max(MIN_TIMEOUT, TIMEOUT_BASELINES * max(self._usual) / 1000)
        return min(TEST_TIMEOUT, usual * (1 + self._failures))

    def answered(self) -> None:
        self._checks_may_be_wrong |= self._failures > 0
        self._failures = self._unanswered = 0

    def unanswered(self) -> None:
        self._unanswered += 1
        if self._checks_may_be_wrong and self._unanswered == IN_A_ROW:
            self._failures = 0  # the old ones prove nothing

    def passed(self) -> None:
        self._failures = self._unanswered = 0
        self._checks_may_be_wrong = False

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
        self.passed()
        usual = self.baseline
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
    doubted_at: float = 0.0  # by the wall clock; the answers to older flows say nothing new


class NodeWatch:
    def __init__(self, router: Router, groups: Groups, prober: Prober, notices: Notices) -> None:
        self._router, self._groups, self._prober = router, groups, prober
        self._notices = notices
        self._began = time.monotonic()
        self._followed: dict[str, _Followed] = {}  # a group's former pick stays, to see it fall
        self._routes: list[str] = []
        self._answered: dict[str, Node] = {}  # each as it was when a flow got data from it
        self._awaited: dict[str, list[Flow]] = {}  # flows with no answer so far
        self._looked_again: dict[str, float] = {}

    def see(self, flow: Flow) -> None:
        """Takes note of a flow that has begun, grown or ended."""
        if flow.way in (DIRECT, BLOCK) or flow.carrier is None:
            return
        if flow.carrier.received:
            self._take_answer(flow)
        elif flow.entered is None and not flow.in_kernel:  # the kernel's counts come late
            awaited = self._awaited.setdefault(flow.way, [])
            if len(awaited) < FLOWS_AWAITED:
                awaited.append(flow)

    def has_answered(self, name: str) -> bool:
        """Whether data has come back through a node since it was last down."""
        return (
            name in self._answered
            or name in self._prober.latencies_ms
            or self._groups.has_handshake(name)
        )

    def look_again(self) -> None:
        """While somebody looks: checks a node that is shown as down, since it may be back."""
        now, nodes = time.monotonic(), self._router.snapshot.config.nodes
        down = {n: self._looked_again.get(n, -math.inf) for n in nodes if self._groups.problem(n)}
        self._looked_again, gap = down, DOUBT_SECONDS if len(nodes) <= FEW_MEMBERS else IDLE_SECONDS
        if not down or now - max(down.values()) < gap:
            return
        name = min(down, key=down.__getitem__)
        if now - down[name] >= WATCHED_SECONDS:
            down[name] = now
            self._groups.look_again(name)

    def review_flows(self) -> None:
        """Tells the flows that have been answered from those that have waited too long."""
        now, awaited, self._awaited = time.time(), self._awaited, {}
        for name, flows in awaited.items():
            for flow in flows:
                if flow.carrier and flow.carrier.received:
                    self._take_answer(flow)
                elif now - flow.started < ANSWER_SECONDS:
                    self._awaited.setdefault(name, []).append(flow)
                elif (followed := self._followed.get(name)) and flow.carrier and flow.carrier.sent:
                    followed.events.unanswered()

    def _take_answer(self, flow: Flow) -> None:
        followed = self._followed.get(flow.way)
        if followed and flow.started < followed.doubted_at:
            return
        if node := self._router.snapshot.config.nodes.get(flow.way):
            self._answered[flow.way] = node
            self._awaited.pop(flow.way, None)
            if followed:
                followed.events.answered()

    def follow(self, config: Config) -> None:
        self._answered = {n: v for n, v in self._answered.items() if config.nodes.get(n) == v}
        self._routes = routes_in_use(config)
        in_use = set(self._routes)
        for route in self._routes:
            in_use.update(config.groups[route].nodes if route in config.groups else ())
        for name, followed in list(self._followed.items()):
            if name not in in_use or config.nodes.get(name) != followed.node:
                if followed.measuring:
                    followed.measuring.cancel()
                del self._followed[name]
                self._awaited.pop(name, None)
        for name in self._routes:
            if name in config.nodes:
                self._followed.setdefault(name, _Followed(config.nodes[name]))

    def tick(self, is_watched: bool) -> None:
        now = time.monotonic()
        nodes = self._router.snapshot.config.nodes
        picks = set(filter(None, map(self._groups.node_of, self._routes)))
        self.review_flows()
        if is_watched:
            self.look_again()
        for name in picks:
            if name in nodes and name not in self._followed:
                self._followed[name] = _Followed(nodes[name])
        for name, followed in self._followed.items():
            events = followed.events
            if problem := self._groups.problem(name):
                events.forget_failures()
                followed.measured_at = -math.inf
                if name in self._routes:
                    self._prober.latencies_ms.pop(name, None)
            elif name in picks:
                self._take_groups_check(name, followed)
            elif followed.passes != self._prober.passes[name]:  # such as by `node test`
                followed.passes = self._prober.passes[name]
                events.passed()
            if trouble := problem or events.failing:
                self._answered.pop(name, None)
            if problem:
                followed.doubted_at = time.time()
            if trouble or not events.is_down or self.has_answered(name):
                self._report_health(name, events, trouble, now)
            if problem or not self._is_due(followed, is_watched, now):
                continue
            followed.measured_at = now
            if name in picks:  # its group checks it, and while idle that must do
                if is_watched or events.is_in_doubt:
                    self._groups.suspect(name)
            elif name in self._routes:
                followed.measuring = asyncio.create_task(self._measure(name, followed))

    def failing(self, name: str) -> str | None:
        """Why a node that accepts connections is down all the same."""
        return followed.events.failing if (followed := self._followed.get(name)) else None

    def problem(self, name: str) -> str | None:
        """Why a node or a group carries nothing, if so."""
        if problem := self._groups.problem(name) or self.failing(name):
            return problem
        end = self._router.snapshot.config.follow_choices(name)
        why = self.failing(end)
        return why and f"its chosen member {end} is down: {why}"

    def health(self, name: str) -> NodeHealth:
        end = self._router.snapshot.config.follow_choices(name)
        if end in (DIRECT, BLOCK):
            return "direct" if end == DIRECT else "block"
        if self.problem(name):
            return "down"
        return "up" if self.has_answered(self._groups.node_of(name) or name) else "untried"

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
        if followed.events.is_down and followed.measured_at == -math.inf:
            return True  # its server answers again
        if now - followed.measured_at >= followed.events.retry_after:
            return True
        # They share the idle rate, so that it does not grow with the rules.
        sharing = max(1, sum(route in self._followed for route in self._routes))
        return now - max(followed.measured_at, self._began) >= IDLE_SECONDS * sharing

    async def _measure(self, name: str, followed: _Followed) -> None:
        url, events, began = self._router.snapshot.config.probe, followed.events, time.time()
        had_answered = self.has_answered(name)
        try:
            seconds = await self._prober.measure(name, url, events.timeout)
        except Refused as refused:
            if refused.refusal is not Refusal.OVERLOADED:  # our trouble, not the node's
                followed.doubted_at = began if had_answered else followed.doubted_at
                events.failed(
                    "nothing comes back through it, so it may have stalled or may reject the "
                    f"account: {refused}"
                )
        else:
            followed.passes = self._prober.passes[name]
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
