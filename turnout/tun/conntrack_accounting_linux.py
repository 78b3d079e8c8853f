"""Follows the flows that the kernel carries: which are open, and the bytes of each."""

import asyncio
import contextlib
import heapq
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from turnout.core import marks
from turnout.core.protocols import Exit
from turnout.core.tasks import paced, supervise
from turnout.firewall.conntrack_linux import Conntrack, Endings, Tracked, ending
from turnout.router.changes import Checkpoint
from turnout.router.flow import Flow
from turnout.router.router import Router
from turnout.tun.kernel_flows_linux import KernelFlows, carried, cut, digest_carried, routes_of

log = logging.getLogger(__name__)

MAX_BUSIEST = 2048
MAX_EARLIER = 8192


@dataclass(slots=True)
class _Entry:
    """Stands in as its flow's carrier."""

    flow: Flow
    tracked: Tracked
    judged_at: Checkpoint | None
    sent: int = 0
    received: int = 0
    is_missing: bool = False
    earlier: tuple[int, int] = (0, 0)  # what conntrack counted before this flow was met

    def close(self) -> None:
        """Only conntrack can end it."""


class ConntrackAccounting:
    """Every change of a count goes into the flow table's journal."""

    def __init__(self, router: Router, exits: Callable[[], Mapping[str, Exit]]) -> None:
        self._router, self._exits = router, exits
        self._entries: dict[int, _Entry] = {}  # by conntrack's id
        # A connection can outlive a daemon or a verdict, and its bytes must not count twice.
        self._earlier: dict[int, tuple[int, int]] = {}  # by `_identity`, oldest first
        self._lock = asyncio.Lock()
        self._endings: Endings | None = None
        self._collecting: asyncio.Task[None] | None = None
        self._has_warned = False

    async def start(self) -> None:
        self._earlier = await asyncio.to_thread(_counts_so_far)
        try:
            self._endings = Endings()
        except OSError as error:
            log.warning("totals will miss kernel flows that end unwatched: %s", error.strerror)

    def close(self) -> None:
        if self._collecting:
            self._collecting.cancel()
        if self._endings:
            self._endings.close()
        self._endings = None

    async def poll(self, known: KernelFlows) -> list[Flow]:
        """The open flows."""
        async with self._lock:
            await self._take_endings(known)
            live = await self._take_dump(await carried(), known)
            await self._bring_up_to_date(live, known)
            return [entry.flow for entry in live]

    async def poll_busiest(self, known: KernelFlows) -> list[Flow]:
        """Like `poll`, but it judges nothing, and a flood of flows takes it no memory."""
        async with self._lock:
            await self._take_endings(known)
            dump = await digest_carried(partial(_busiest, set(self._entries)))
            return [entry.flow for entry in await self._take_dump(dump, known)]

    def collect_soon(self, known: KernelFlows) -> None:
        """Takes the last counts of the flows that have ended, without holding up a repair."""

        async def collect() -> None:
            async with self._lock:
                await self._take_endings(known)

        if self._collecting is None or self._collecting.done():
            self._collecting = supervise("count the kernel's flows", collect)

    def count(self, doomed: Collection[Tracked], known: KernelFlows) -> None:
        """For flows that lose their mark, and so will have no ending."""
        routes = routes_of(self._exits())
        for tracked in doomed:
            self._take(tracked, routes, known)

    def finish(self, tracked: Tracked, known: KernelFlows) -> None:
        """Takes the last counts of a flow that has ended before its conntrack entry."""
        self._finish(tracked, routes_of(self._exits()), known)
        self._remember(tracked)

    async def cut(self, ids: Collection[int], known: KernelFlows) -> list[Flow]:
        flows = [flow for flow in await self.poll(known) if flow.id in ids]
        entries = [flow.carrier for flow in flows if isinstance(flow.carrier, _Entry)]
        await asyncio.to_thread(cut, [entry.tracked for entry in entries])
        return flows

    async def _take_dump(self, dump: list[Tracked], known: KernelFlows) -> list[_Entry]:
        """Returns the entries that are open."""
        routes, live, present = routes_of(self._exits()), [], set()
        async for tracked in paced(dump):
            if (entry := self._take(tracked, routes, known)) is None:
                continue
            present.add(tracked.id)
            if not tracked.closed:
                live.append(entry)
        # One that ended during the dump is kept for its ending, which is read next time.
        for number, entry in list(self._entries.items()):
            if entry.is_missing and number not in present:
                self._entries.pop(number).flow.release_carrier()
                self._remember(entry.tracked)
            entry.is_missing = number not in present
        return live

    async def _take_endings(self, known: KernelFlows) -> None:
        if self._endings is None or not (ended := self._endings.drain()):
            return
        if self._endings.overflowed and not self._has_warned:
            self._has_warned = True
            log.warning("kernel flows end faster than they are counted, so totals may fall short")
        routes = routes_of(self._exits())
        async for tracked in paced(map(ending, ended)):
            if tracked.translated or tracked.mark == marks.DIRECT:
                self._finish(tracked, routes, known)

    def _finish(self, tracked: Tracked, routes: Mapping[int, str], known: KernelFlows) -> None:
        self._take(tracked, routes, known)
        if entry := self._entries.pop(tracked.id, None):
            entry.flow.release_carrier()
            known.forget(entry.flow)

    def _take(
        self, tracked: Tracked, routes: Mapping[int, str], known: KernelFlows
    ) -> _Entry | None:
        entry = self._entries.get(tracked.id)
        if entry is None or entry.tracked.ends != tracked.ends:
            if (flow := known.flow_for(tracked, routes.get(tracked.mark))) is None:
                return None
            entry = flow.carrier = self._entries[tracked.id] = _Entry(flow, tracked, None)
            if self._earlier:
                entry.earlier = self._earlier.pop(_identity(tracked), (0, 0))
        entry.tracked = tracked
        sent, received = tracked.sent - entry.earlier[0], tracked.received - entry.earlier[1]
        if sent > entry.sent or received > entry.received:
            entry.sent = max(entry.sent, sent)
            entry.received = max(entry.received, received)
            self._router.table.record(entry.flow)
        return entry

    def _remember(self, tracked: Tracked) -> None:
        if len(self._earlier) >= MAX_EARLIER:
            del self._earlier[next(iter(self._earlier))]
        self._earlier[_identity(tracked)] = tracked.sent, tracked.received

    async def _bring_up_to_date(self, entries: list[_Entry], known: KernelFlows) -> None:
        for entry in entries:
            if not entry.flow.id:
                self._router.table.count(entry.flow, time.time())
        checkpoint = self._router.judge.changes.checkpoint()
        stale = [each for each in entries if not each.judged_at or each.judged_at.rules_changed]
        verdicts = await known.verdicts_now([entry.flow for entry in stale])
        for entry, verdict in zip(stale, verdicts, strict=True):
            entry.judged_at, entry.flow.verdict = checkpoint, verdict


def _size(tracked: Tracked) -> int:
    return tracked.sent + tracked.received


def _busiest(followed: Collection[int], flows: Iterator[Tracked]) -> list[Tracked]:
    """The busiest flows, and those whose id is in `followed`."""
    kept: dict[int, Tracked] = {}

    def keeping_followed() -> Iterator[Tracked]:
        for each in flows:
            if each.id in followed:
                kept[each.id] = each
            yield each

    busiest = heapq.nlargest(MAX_BUSIEST, keeping_followed(), _size)
    return [*kept.values(), *(each for each in busiest if each.id not in kept)]


def _identity(tracked: Tracked) -> int:
    return hash((tracked.id, tracked.ends))


def _counts_so_far() -> dict[int, tuple[int, int]]:
    """Of the busiest connections that are older than the gateway, the smallest first. It blocks."""
    with contextlib.closing(Conntrack()) as conntrack:
        counted = (each for each in conntrack.stream(0, 0) if each.sent or each.received)
        busiest = heapq.nlargest(MAX_EARLIER, counted, _size)
    return {_identity(each): (each.sent, each.received) for each in reversed(busiest)}
