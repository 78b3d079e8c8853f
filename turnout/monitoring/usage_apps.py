"""Finds the programs behind this machine's flows for the lasting totals, when no rule asked."""

import asyncio
import heapq
import time
from collections.abc import Callable, Iterable

from turnout.apps.owners.lookup import Owners
from turnout.core.tasks import supervise
from turnout.router.flow import Flow
from turnout.router.local import is_ours

WAIT_SECONDS = 0.25  # most flows that are over by then carried little
REST_FACTOR = 100  # so that looking takes at most a hundredth of a core
MAX_AT_ONCE = 200


class AppFinder:
    """Looks for each flow once, off its path. What it finds has no bearing on any route."""

    def __init__(self, owners: Owners, on_found: Callable[[Flow, str], None]) -> None:
        self._owners, self._on_found = owners, on_found
        self._waiting: list[Flow] = []
        self._looking: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()

    def look_soon(self, flow: Flow) -> None:
        """A flow for which there is no room is left for `find`."""
        if len(self._waiting) < MAX_AT_ONCE and is_ours(flow.client[0]):
            self._waiting.append(flow)
            if self._looking is None or self._looking.done():
                self._looking = supervise("find the apps behind the traffic", self._look)

    async def find(self, flows: Iterable[Flow]) -> None:
        """Takes the busiest of them first."""
        async with self._lock:
            unknown = [flow for flow in flows if flow.unclaimed and is_ours(flow.client[0])]
            sockets = {}
            busiest = heapq.nlargest(MAX_AT_ONCE, unknown, lambda flow: sum(flow.unclaimed or ()))
            for flow in busiest:
                remote = flow.listener or (flow.host, flow.port)
                if flow.protocol is None and (
                    socket := self._owners.socket_of(flow.transport, flow.client, remote)
                ):
                    sockets[flow] = socket
            holders = await self._owners.holders_of(set(sockets.values())) if sockets else {}
            for flow in busiest:
                owner = holders.get(sockets[flow]) if flow in sockets else None
                if flow.counted_app is None:
                    self._on_found(flow, owner.name if owner else "")

    def close(self) -> None:
        if self._looking is not None:
            self._looking.cancel()

    async def _look(self) -> None:
        await asyncio.sleep(WAIT_SECONDS)
        while self._waiting:
            flows, self._waiting, began = self._waiting, [], time.monotonic()
            await self.find(flows)
            await asyncio.sleep(max(WAIT_SECONDS, REST_FACTOR * (time.monotonic() - began)))
