"""Keeps one child of an engine running for the wanted nodes, and lets older ones drain.

An unchanged node stays with an older child while that is busy, so that its flows do not hold one
more child for each change to other nodes.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Final

from turnout.core.errors import Failure
from turnout.core.tasks import supervise
from turnout.nodes.model import uses_udp
from turnout.upstream.engine.child import Engine, EngineChild, Target
from turnout.upstream.programs import SLOW_START, Backoff
from turnout.upstream.system import can_mark, has_clients

MAX_DRAINING: Final = 16
DRAIN_POLL_INTERVAL: Final = 1.0

log = logging.getLogger(__name__)


class _ConfigRefused(Failure):
    """The engine ran, and would not load what it was given."""


class EngineSupervisor:
    """`spare` targets join a child that starts anyway, and never cause a start themselves."""

    def __init__(
        self,
        engine: Engine,
        mark: int | None,
        wanted: Callable[[Engine], set[Target]],
        spare: Callable[[Engine], set[Target]],
    ) -> None:
        self._engine, self._mark, self._wanted, self._spare = engine, mark, wanted, spare
        self._current: EngineChild | None = None
        self._unwanted: list[EngineChild] = []
        self._started_at = 0.0
        self._draining: list[EngineChild] = []
        self._serving: list[EngineChild] = []  # those draining that take new flows, oldest first
        self._retiring: set[asyncio.Task[None]] = set()
        self._rejected: dict[Target, str] = {}
        self._failure: str | None = None
        self._backoff = Backoff()
        self._retry: asyncio.TimerHandle | None = None
        self._work: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()
        self._settled.set()
        self._stale = False

    def child_for(self, target: Target) -> EngineChild | None:
        for child in (*self._serving, self._current):
            if child and target in child.users and not child.life.done():
                return child
        return None

    def problem(self, target: Target) -> str | None:
        return None if self.child_for(target) else self._rejected.get(target, self._failure)

    def refresh(self) -> None:
        """Notes that the wanted targets may have changed."""
        self._stale = True
        if self._work is None or self._work.done():
            self._settled.clear()
            self._work = asyncio.create_task(self._catch_up())

    def replace_child(self) -> None:
        self._unwanted = [child for child in (*self._serving, self._current) if child]
        for child in self._unwanted:
            child.withdrawal.announce()
        self._serving.clear()
        self.refresh()

    async def settled(self) -> None:
        """Waits until a start that is under way has succeeded, failed or proved slow."""
        await self._settled.wait()

    async def close(self) -> None:
        if self._work:
            self._work.cancel()
            await asyncio.wait([self._work])
        self._settled.set()
        if self._retry:
            self._retry.cancel()
        child, self._current = self._current, None
        if child:
            await child.stop()
        for draining in list(self._draining):
            await draining.stop()
        await asyncio.gather(*self._retiring)

    async def _catch_up(self) -> None:
        while self._stale:
            self._stale = False
            self._settled.clear()
            if self._retry:
                self._retry.cancel()
            try:
                await self._reconcile()
            except Exception as error:  # whatever went wrong, it must be tried again
                self._retry_later(f"{self._engine.name} did not start ({error})")
        self._settled.set()

    async def _reconcile(self) -> None:
        unwanted, self._unwanted = self._unwanted, []
        unwanted += [c for c in (*self._serving, self._current) if c and c.is_stranded]
        self._serving = [old for old in self._serving if old not in unwanted]
        if self._current in unwanted:
            self._current = None
        for stranded in set(unwanted):
            await stranded.stop()  # its flows have lost their way out, so there is nothing to drain
        wanted, spare = self._wanted(self._engine), self._spare(self._engine)
        self._rejected = {t: why for t, why in self._rejected.items() if t in wanted or t in spare}
        wanted -= self._rejected.keys()
        targets = (wanted | spare) - self._rejected.keys() if wanted else set()
        for old in [old for old in self._serving if not self._may_serve(old, targets)]:
            self._stop_serving(old)
        served = set(self._current.users if self._current else ())
        # A node that went can stay in the child, unless it may hold a session open by itself.
        lingering = any(not wanted or uses_udp(gone.node) for gone in served - targets)
        if wanted <= served and not lingering:
            self._failure = None
            return
        try:
            child = await self._start(targets) if targets else None
        except _ConfigRefused as refusal:
            # An engine that refuses even an empty config is at fault itself.
            await (await self._start(set())).stop()
            if not await self._reject_culprits(list(targets), refusal):
                raise
            self._stale = True
            return
        if self._failure and child:
            log.info("%s is running now", self._engine.name)
        previous, self._current, self._failure = self._current, child, None
        if child:
            self._started_at = time.monotonic()
            child.life.add_done_callback(lambda _: self._exited(child))
        if previous:
            if previous not in self._unwanted and self._may_serve(previous, targets):
                self._serving.append(previous)
            previous.withdrawal.announce()
            await self._retire(previous)

    def _may_serve(self, old: EngineChild, targets: set[Target]) -> bool:
        """Whether an older child may take new flows.

        One that may hold a session with a node that went is left to drain, unless many already are.
        """
        is_crowded = len(self._draining) >= MAX_DRAINING // 2
        return not targets.isdisjoint(old.users) and (
            is_crowded or not any(uses_udp(gone.node) for gone in old.users.keys() - targets)
        )

    async def _start(self, targets: set[Target]) -> EngineChild:
        child = EngineChild(self._engine, targets, self._mark)
        slow = asyncio.get_running_loop().call_later(SLOW_START, self._note_slow_start)
        try:
            if not await child.started():
                await child.stop()
                raise (_ConfigRefused if child.refused_config else Failure)(child.last_words)
            if self._mark is not None and not can_mark(child.pid):
                # It would connect unmarked, without a word, and loop through the TUN.
                raise Failure("it lacks the privilege to mark its sockets")
        except BaseException:
            await child.stop()
            raise
        finally:
            slow.cancel()
        return child

    def _note_slow_start(self) -> None:
        """Lets the child go on starting, while flows and edits stop waiting for it."""
        self._failure = f"{self._engine.name} is still starting"
        log.warning("%s after %.0f s", self._failure, SLOW_START)
        self._settled.set()

    async def _reject_culprits(self, targets: list[Target], refusal: _ConfigRefused) -> bool:
        """Halves a refused set down to the nodes at fault, since the engine may not name them."""
        if len(targets) == 1:
            self._rejected[targets[0]] = reason = (
                f"{self._engine.name} rejects its settings ({refusal})"
            )
            log.error("%s cannot be used: %s", targets[0].node.describe(), reason)
            return True
        found = False
        for half in (targets[::2], targets[1::2]):
            try:
                await (await self._start(set(half))).stop()
            except _ConfigRefused as narrower:
                found |= await self._reject_culprits(half, narrower)
        return found

    def _exited(self, child: EngineChild) -> None:
        if child is self._current:
            self._current = None
            lived = time.monotonic() - self._started_at
            self._retry_later(f"{self._engine.name} stopped ({child.last_words})", lived)

    def _retry_later(self, failure: str, lived: float = 0.0) -> None:
        if failure != self._failure:
            log.error("%s; restarting it", failure)
        self._failure = failure
        if self._retry:
            self._retry.cancel()
        delay = self._backoff.next_delay(lived)
        self._retry = asyncio.get_running_loop().call_later(delay, self.refresh)

    async def _retire(self, child: EngineChild) -> None:
        self._draining.append(child)
        task = supervise(f"retire an old {self._engine.name}", lambda: self._drain(child))
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)
        if len(self._draining) > MAX_DRAINING:
            idle = (old for old in self._draining if not has_clients(old.pid, old.port))
            surplus = next(idle, None)
            if surplus is None:
                log.warning(
                    "too many old %s children: ending the oldest's flows", self._engine.name
                )
            surplus = surplus or self._draining[0]
            self._stop_serving(surplus)
            await surplus.stop()

    def _stop_serving(self, child: EngineChild) -> None:
        self._serving = [old for old in self._serving if old is not child]
        child.withdrawal.announce()

    async def _drain(self, child: EngineChild) -> None:
        # Two looks in a row, since a table that changes while it is read can hide a row.
        quiet_looks = 0
        while quiet_looks < 2:
            await asyncio.wait([child.life], timeout=DRAIN_POLL_INTERVAL)
            if child.life.done():
                break
            busy = await asyncio.to_thread(has_clients, child.pid, child.port)
            quiet_looks = 0 if busy else quiet_looks + 1
            if not busy:  # before the last look, which sees any flow that was on its way
                self._stop_serving(child)
        self._stop_serving(child)
        await child.stop()
        self._draining.remove(child)
