"""Adds each flow's bytes to the lasting totals, and saves those now and then."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from turnout.apps.owners.lookup import Owners
from turnout.control.messages import UsageKind, UsageQuery, UsageReport, UsageRow
from turnout.core.addresses import as_address
from turnout.core.errors import Failure
from turnout.core.names import registrable
from turnout.core.tasks import supervise
from turnout.core.text import printable
from turnout.core.verdict import BLOCK, DIRECT
from turnout.monitoring.usage_apps import AppFinder
from turnout.monitoring.usage_store import (
    MAX_ROWS,
    OTHER,
    UNITS,
    Counts,
    Tables,
    TotalsStore,
    add_row,
    merge,
    name_devices,
    trim,
)
from turnout.router.devices import Devices
from turnout.router.flow import Flow

log = logging.getLogger(__name__)

SORT_SECONDS = 2.0  # soon, while an address still belongs to the same device
SWEEP_SECONDS = 60.0
SAVE_SECONDS = 600.0
REST_FACTOR = 200  # a slow sweep is made less often
MAX_UNSORTED = 2048
MAX_RECENT_ROWS = 4096
MAX_UNSAVED_PERIODS = 12
MAX_KEY_LENGTH = 100

_Key = tuple[str, str | None, str, str]  # the source's address, the app, the host and the way


class UsageMeter:
    """`sweep` has the new bytes of every open flow passed to `count`, and returns those flows."""

    def __init__(
        self,
        store: TotalsStore,
        owners: Owners,
        devices: Devices,
        sweep: Callable[[], Awaitable[list[Flow]]],
    ) -> None:
        self._store, self._devices, self._sweep = store, devices, sweep
        self._app_finder = AppFinder(owners, self._claim)
        self._is_on = False
        # Bytes pass through these in turn, so that a flow costs only one look-up.
        self._unsorted: dict[_Key, list[int]] = {}
        self._recent: Tables = _no_tables()
        self._unsaved: dict[str, Tables] = {}  # by period
        self._recent_since = time.time()
        self._file_turn = asyncio.Lock()
        self._keeping: asyncio.Task[None] | None = None
        self._problem: str | None = None

    def record(self, enabled: bool) -> None:
        """Call `catch_up` first, so that open flows' bytes fall on the right side of the switch."""
        self._is_on = enabled
        if self._keeping is None:
            self._keeping = supervise("keep the usage totals", self._keep)

    def count(self, flow: Flow, sent: int, received: int) -> None:
        if not self._is_on or flow.way == BLOCK:
            return
        if flow.counted_app is None:
            if owner := flow.program:
                self._claim(flow, owner.name)
            elif (earlier := flow.unclaimed) is not None:
                flow.unclaimed = earlier[0] + sent, earlier[1] + received
            else:
                flow.unclaimed = sent, received
                self._app_finder.look_soon(flow)
        if not sent and not received:
            return
        key = flow.client[0], flow.counted_app, flow.name or flow.host, flow.way
        if row := self._unsorted.get(key):
            row[0] += sent
            row[1] += received
            return
        if not self._unsorted:
            asyncio.get_running_loop().call_later(SORT_SECONDS, self._sort)
        self._unsorted[key] = [sent, received]
        if len(self._unsorted) >= MAX_UNSORTED:
            self._sort()

    async def catch_up(self) -> None:
        """Counts what the open flows have carried so far."""
        flows = await self._sweep()
        if self._is_on:
            with contextlib.suppress(OSError):  # they are looked for again next time
                await self._app_finder.find(flows)

    async def report(self, query: UsageQuery) -> UsageReport:
        report = await self._by_key(query)
        name_devices(report, self._devices.label_of)
        report.is_counting = self._is_on
        if self._problem:
            report.notes.append(f"The latest totals are not saved: {self._problem}")
        return report

    async def device_rows(self) -> dict[str, UsageRow]:
        """All that each device has sent and received, by its key."""
        rows = (await self._by_key(UsageQuery(by="device"))).rows
        return {row.key: row for row in rows if row.key != OTHER}

    async def wipe(self) -> None:
        await self.catch_up()
        async with self._file_turn:
            self._unsorted, self._recent, self._unsaved = {}, _no_tables(), {}
            self._problem = None
            await asyncio.to_thread(self._store.wipe)

    async def close(self) -> None:
        self._app_finder.close()
        async with self._file_turn:  # never in the middle of a write
            if self._keeping is not None:
                self._keeping.cancel()
        if self._is_on:
            await self._sweep()
        await self.save()

    async def save(self) -> None:
        async with self._file_turn:
            self._file_recent()
            if self._unsaved:
                await asyncio.to_thread(self._write)

    async def _by_key(self, query: UsageQuery) -> UsageReport:
        if self._is_on:
            await self.catch_up()
        async with self._file_turn:
            self._file_recent()
            return await asyncio.to_thread(self._store.report, query, time.time(), self._unsaved)

    async def _keep(self) -> None:
        saved, rest = time.monotonic(), SWEEP_SECONDS
        while True:
            await asyncio.sleep(rest)
            began = time.monotonic()
            if self._is_on:
                await self.catch_up()
            rest = min(max(SWEEP_SECONDS, REST_FACTOR * (time.monotonic() - began)), SAVE_SECONDS)
            is_new_hour = UNITS[0].period_at(time.time()) != UNITS[0].period_at(self._recent_since)
            if is_new_hour or began - saved >= SAVE_SECONDS:
                saved = began
                await self.save()

    def _claim(self, flow: Flow, app: str) -> None:
        """Gives an app the bytes that its flow carried before it was known. "" is no app."""
        flow.counted_app = app
        if self._is_on and app and flow.unclaimed:
            self._add("app", app, _counts(flow.way, *flow.unclaimed))
        flow.unclaimed = None

    def _sort(self) -> None:
        unsorted, self._unsorted = self._unsorted, {}
        devices = {source: self._devices.key_of(source) for source in {key[0] for key in unsorted}}
        for (source, app, host, way), (sent, received) in unsorted.items():
            counts = _counts(way, sent, received)
            self._add("device", devices[source], counts)
            self._add("site", host, counts)
            self._add("node", way, counts)
            if app:
                self._add("app", app, counts)

    def _add(self, kind: UsageKind, key: str, counts: Counts) -> None:
        add_row(table := self._recent[kind], key, counts)
        trim(table, MAX_RECENT_ROWS)

    def _file_recent(self) -> None:
        """Puts the recent bytes under the hour, day and month in which they began."""
        self._sort()
        recent, self._recent = self._recent, _no_tables()
        began, self._recent_since = self._recent_since, time.time()
        if not any(recent.values()):
            return
        if self._recent_since - began > 2 * SAVE_SECONDS or began > self._recent_since:
            began = self._recent_since  # the machine slept, or its clock was set
        tables = _as_stored(recent)
        for unit in UNITS:
            merge(self._unsaved.setdefault(unit.period_at(began), {}), tables)

    def _write(self) -> None:
        problem = None
        for period in list(self._unsaved):
            try:
                self._store.add(period, self._unsaved[period])
                del self._unsaved[period]
            except Failure as error:
                problem = str(error)
        try:
            self._store.expire(time.time())
        except Failure as error:
            problem = problem or str(error)
        while len(self._unsaved) > MAX_UNSAVED_PERIODS:
            # The oldest hour goes first, since its day and month hold its bytes too.
            del self._unsaved[min(self._unsaved, key=lambda each: (each[0] != "h", each))]
        if problem and not self._problem:
            log.warning("the usage totals are not being kept: %s", problem)
        self._problem = problem


def _no_tables() -> Tables:
    return {kind: {} for kind in MAX_ROWS}


def _counts(way: str, sent: int, received: int) -> Counts:
    return [sent, received, 0, 0] if way == DIRECT else [0, 0, sent, received]


def _as_stored(recent: Tables) -> Tables:
    """Cuts each name to its site, and makes every key short and printable."""
    tables = _no_tables()
    for kind, rows in recent.items():
        for key, counts in rows.items():
            is_name = kind == "site" and key != OTHER and not as_address(key)
            name = (registrable(key) if is_name else None) or key
            add_row(tables[kind], printable(name)[:MAX_KEY_LENGTH], counts)
    return tables
