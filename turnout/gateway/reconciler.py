"""What every host has: the task that mends the system when it changes, and the kernel's status."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Awaitable, Callable

from turnout.control.messages import KernelStatus
from turnout.core.errors import Failure
from turnout.core.tasks import supervise
from turnout.firewall.policy import LIVE_TABLE, PERSISTENT_TABLE
from turnout.gateway.firewall_sync import FirewallSync
from turnout.router.judge import Judge

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.05  # changes come in bursts
TICK_SECONDS = 1.0
UPKEEP_SECONDS = 300.0
SLEEP_SECONDS = 3.0

Step = Callable[[], Awaitable[None]]


class Reconciler:
    def __init__(self, tick: Step, tidy: Step, repair: Step, on_wake: Callable[[], None]) -> None:
        self._tick, self._tidy, self._repair, self._on_wake = tick, tidy, repair, on_wake
        self._changed = asyncio.Event()
        self.problem: str | None = None

    def start(self, exits: contextlib.AsyncExitStack) -> None:
        exits.push_async_callback(_cancel, supervise("watch the network", self._keep))

    def notice(self) -> None:
        self._changed.set()

    async def _keep(self) -> None:
        asleep, tidied = _time_asleep(), time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), TICK_SECONDS)
                await asyncio.sleep(SETTLE_SECONDS)
            if (asleep_now := _time_asleep()) - asleep > SLEEP_SECONDS:
                self._on_wake()
            asleep = asleep_now
            try:
                # The repair comes first, so that a chore that keeps failing cannot hold it off.
                if self._changed.is_set() or self.problem:
                    self._changed.clear()
                    await asyncio.shield(self._repair())
                await self._tick()
                if time.monotonic() - tidied > UPKEEP_SECONDS:
                    tidied = time.monotonic()
                    self.notice()  # the next repair drops what has expired
                    await self._tidy()
            except Exception as error:  # whatever went wrong, the next tick tries again
                problem = f"the gateway or the kill switch may be incomplete: {error}"
                if problem != self.problem:
                    log.error("%s", problem, exc_info=not isinstance(error, Failure | OSError))
                self.problem = problem
            else:
                self.problem = None


async def kernel_status(firewall_sync: FirewallSync, judge: Judge) -> KernelStatus:
    tables, held = await firewall_sync.held()
    policy = firewall_sync.policy
    return KernelStatus(
        steering=LIVE_TABLE in tables,
        guard=PERSISTENT_TABLE in tables and policy is not None and policy.kill_switch,
        bypass_addresses=held["bypass"],
        bypass_ranges=held["direct"],
        withheld_addresses=held["withheld"],
        contested=judge.contested(),
    )


def _time_asleep() -> float:
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
    return time.time() - time.monotonic()


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
