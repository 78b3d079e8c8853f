"""Keeps the firewall's tables in step with the snapshot and with DNS answers."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from turnout.core.tasks import supervise
from turnout.firewall.policy import (
    LIVE_TABLE,
    PERSISTENT_TABLE,
    Changes,
    Firewall,
    FirewallError,
    Learned,
    Policy,
)
from turnout.gateway.bypass import learned_changes
from turnout.router.judge import Judge

log = logging.getLogger(__name__)

Result = TypeVar("Result")

MAX_ADDITIONS_AT_ONCE = 2000
_ADDITIONS_IN_BATCH = 200
_ADDRESSES_BETWEEN_YIELDS = 1000


class FirewallSync:
    def __init__(self, judge: Judge, firewall: Firewall) -> None:
        self._judge = judge
        self._firewall = firewall
        self._thread = ThreadPoolExecutor(1, "firewall")
        self._lock = asyncio.Lock()
        self._waiting: set[str] = set()
        self._backlog: list[str] = []  # addresses that may enter the bypass tables
        self._filling: asyncio.Task[None] | None = None
        self.policy: Policy | None = None

    async def apply(self, policy: Policy, repair: bool = False) -> None:
        """One transaction takes in the policy and every learned address that it changes.

        Only a great many new bypass entries follow later, since the gateway sends their flows
        direct meanwhile.
        """
        async with self._lock:
            changes = await self._all_changes(is_kernel_in_doubt=repair or self.policy is None)
            later = []
            if self.policy and policy.steering and policy.steering.gateway and not repair:
                later = self._take_additions(changes)
            if changes or repair or policy != self.policy:
                await self._write(policy, changes, repair)
            self._backlog = later
            if later and (self._filling is None or self._filling.done()):
                self._filling = supervise("fill the bypass tables", self._fill)

    async def learn(self, addresses: Sequence[str]) -> None:
        """Returns once the kernel holds what these addresses call for."""
        if self._lock.locked() or self._changes(addresses):
            self._waiting.update(addresses)
            await asyncio.shield(self._flush(addresses))

    async def has_guard(self) -> bool:
        return PERSISTENT_TABLE in await self._run(self._firewall.tables)

    async def held(self) -> tuple[set[str], dict[str, int]]:
        tables = await self._run(self._firewall.tables)
        table = PERSISTENT_TABLE if self.policy and self.policy.kill_switch else LIVE_TABLE
        return tables, await self._run(lambda: self._firewall.held(table))

    async def run_locked(self, work: Callable[[], Result]) -> Result:
        """For a call that only one backend has."""
        async with self._lock:
            return await self._run(work)

    async def close(self) -> None:
        async with self._lock:
            if self._filling is not None:
                self._filling.cancel()  # between writes, since each holds the lock
            self.policy = None
            await self._run(self._firewall.close)
        self._thread.shutdown()

    def _take_additions(self, changes: dict[str, Learned | None]) -> list[str]:
        """Takes the new bypass entries out of `changes`, if there are too many to wait for."""
        held = self._firewall.learned
        new = [
            each for each, entry in changes.items() if entry and entry.bypass and each not in held
        ]
        if len(new) <= MAX_ADDITIONS_AT_ONCE:
            return []
        for each in new:
            del changes[each]
        return new

    async def _fill(self) -> None:
        """Each address is judged when it is written, so a later edit or answer is respected."""
        while self._backlog:
            addresses = self._backlog[-_ADDITIONS_IN_BATCH:]
            del self._backlog[-_ADDITIONS_IN_BATCH:]
            await self._flush(addresses)
            await asyncio.sleep(0)

    async def _flush(self, addresses: Sequence[str]) -> None:
        """Answers that arrive during one write share the next."""
        async with self._lock:
            waiting, self._waiting = self._waiting, set()
            changes = self._changes(waiting.union(addresses))
            if not changes or self.policy is None:
                return
            try:
                await self._run(lambda: self._firewall.learn(changes))
            except FirewallError as error:
                log.warning("a bypass table refused a change, so all is written again: %s", error)
                # Every address, since stale entries may be what has filled the set.
                changes = await self._all_changes(is_kernel_in_doubt=True)
                await self._write(self.policy, changes, repair=True)

    async def _write(self, policy: Policy, changes: Changes, repair: bool) -> None:
        # No answer may leave on the strength of entries that the kernel may have lost.
        self._judge.changes.answers_went_stale()
        await self._run(lambda: self._firewall.apply(policy, changes, repair))
        self.policy = policy

    async def _all_changes(self, is_kernel_in_doubt: bool) -> dict[str, Learned | None]:
        """Traffic goes on meanwhile. An answer that comes now waits for its own turn."""
        if is_kernel_in_doubt:
            self._judge.changes.answers_went_stale()
        observed = self._judge.observed
        addresses = observed.addresses()
        addresses += observed.unnamed(self._firewall.learned)
        changes: dict[str, Learned | None] = {}
        for start in range(0, len(addresses), _ADDRESSES_BETWEEN_YIELDS):
            changes |= self._changes(addresses[start : start + _ADDRESSES_BETWEEN_YIELDS])
            await asyncio.sleep(0)
        return changes

    def _changes(self, addresses: Iterable[str]) -> Changes:
        return learned_changes(self._judge, addresses, self._firewall.learned)

    async def _run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
