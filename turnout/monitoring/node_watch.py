"""Measures the nodes in use, and tells when one goes down, comes back or turns slow."""

import asyncio
import math
import time
from dataclasses import dataclass, field

from turnout.config.group_reports import routes_named
from turnout.config.model import Config
from turnout.core.protocols import Refusal, Refused
from turnout.daemon.runtime import Parts
from turnout.monitoring.node_events import NodeStory
from turnout.monitoring.notices import Notices
from turnout.nodes.model import Node
from turnout.router.probes import TEST_TIMEOUT

IDLE_SECONDS, WATCHED_SECONDS, DOUBT_SECONDS = 30.0, 5.0, 1.0  # between two measurements
SLOW_QUIET_SECONDS = 600.0


@dataclass(slots=True)
class _Followed:
    node: Node
    story: NodeStory = field(default_factory=NodeStory)
    measured_at: float = -math.inf
    measuring: asyncio.Task[None] | None = None


class NodeWatch:
    def __init__(self, parts: Parts, notices: Notices) -> None:
        self._parts, self._notices = parts, notices
        self._began = time.monotonic()
        self._followed: dict[str, _Followed] = {}  # a group's former pick stays, to see it fall
        self._routes: list[str] = []

    def follow(self, config: Config) -> None:
        self._routes = routes_named(config)
        in_use = set(self._routes)
        for route in self._routes:
            in_use.update(config.groups[route].nodes if route in config.groups else ())
        for name, followed in list(self._followed.items()):
            if name not in in_use or config.nodes.get(name) != followed.node:
                if followed.measuring:
                    followed.measuring.cancel()
                del self._followed[name]

    def tick(self, is_watched: bool) -> None:
        parts, now = self._parts, time.monotonic()
        nodes = parts.router.snapshot.config.nodes
        picks = set(filter(None, map(parts.groups.pick, self._routes)))
        for name in (*self._routes, *picks):
            if name in nodes and name not in self._followed:
                self._followed[name] = _Followed(nodes[name])
        for name, followed in self._followed.items():
            story = followed.story
            if problem := parts.groups.problem(name):
                story.forget_failures()
                followed.measured_at = -math.inf
                if name in self._routes:
                    parts.prober.latencies_ms.pop(name, None)
            self._tell_health(name, story, problem or story.failing, now)
            if problem or not self._is_due(followed, is_watched, now):
                continue
            followed.measured_at = now
            if name in picks:  # its group checks it
                if (latency := parts.prober.latencies_ms.get(name)) is not None:
                    self._tell_latency(name, story, latency)
            elif name in self._routes:
                followed.measuring = asyncio.create_task(self._measure(name, story))

    def failing(self, name: str) -> str | None:
        """Why a node that accepts connections is down all the same."""
        return followed.story.failing if (followed := self._followed.get(name)) else None

    async def close(self) -> None:
        tasks = [each.measuring for each in self._followed.values() if each.measuring]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _is_due(self, followed: _Followed, is_watched: bool, now: float) -> bool:
        if followed.measuring and not followed.measuring.done():
            return False
        if followed.story.is_in_doubt:
            return now - followed.measured_at >= DOUBT_SECONDS
        if is_watched:
            return now - followed.measured_at >= WATCHED_SECONDS
        return now - max(followed.measured_at, self._began) >= IDLE_SECONDS

    async def _measure(self, name: str, story: NodeStory) -> None:
        url = self._parts.router.snapshot.config.probe
        try:
            seconds = await self._parts.prober.measure(name, url, TEST_TIMEOUT)
        except Refused as refused:
            if refused.refusal is not Refusal.OVERLOADED:  # our trouble, not the node's
                story.failed(f"nothing gets through it: {refused}")
        else:
            self._tell_latency(name, story, seconds * 1000)

    def _tell_health(self, name: str, story: NodeStory, problem: str | None, now: float) -> None:
        change = story.health(problem is not None, now)
        if change == "down":
            self._notices.post("node_down", "error", f"Node {name} went down: {problem}", name)
        elif change == "up":
            self._notices.post("node_up", "info", f"Node {name} works again", name)

    def _tell_latency(self, name: str, story: NodeStory, latency: float) -> None:
        if story.measured(latency) and self._notices.is_news(("slow", name), SLOW_QUIET_SECONDS):
            message = f"Node {name} is slow: {latency:.0f} ms, and usually {story.baseline:.0f} ms"
            self._notices.post("node_slow", "warning", message, name)
