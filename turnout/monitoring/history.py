"""Counts judged flows for `turnout suggest`, and adds them to the stored history now and then."""

import asyncio
import logging
from pathlib import Path

from turnout.apps.usage import Counts, UsageStore, add_counts
from turnout.core.errors import Failure
from turnout.core.tasks import supervise
from turnout.core.usage import Usage
from turnout.router.flow import Flow
from turnout.router.table import FlowTable

log = logging.getLogger(__name__)

FLUSH_SECONDS = 600.0  # seldom, to spare an SD card
MAX_PENDING = 4096  # distinct apps, and distinct names, between two flushes


class _Tally:
    """The flows since the last flush."""

    def __init__(self) -> None:
        self.apps: Counts = {}
        self.names: Counts = {}

    def count(self, flow: Flow) -> None:
        unmatched = flow.verdict.rule is None
        if (name := flow.name) and len(names := self.names) < MAX_PENDING:
            names[name, unmatched] = names.get((name, unmatched), 0) + 1
        if (owner := flow.owner) and len(apps := self.apps) < MAX_PENDING:
            key = owner.app_id or owner.name or "", unmatched
            apps[key] = apps.get(key, 0) + 1

    def take(self) -> tuple[Counts, Counts]:
        apps, names, self.apps, self.names = self.apps, self.names, {}, {}
        return apps, names


class History:
    def __init__(self, state: Path, table: FlowTable) -> None:
        self._store = UsageStore(state)
        self._table = table
        self._tally = table.view(_Tally())
        self._file_turn = asyncio.Lock()
        self._flushing: asyncio.Task[None] | None = None
        self._failing = False

    def record(self, enabled: bool) -> None:
        self._table.watch_decisions(self._tally().count if enabled else None)
        if self._flushing is None:
            self._flushing = supervise("keep the usage history", self._flush_now_and_then)

    async def close(self) -> None:
        async with self._file_turn:  # never in the middle of a write
            if self._flushing is not None:
                self._flushing.cancel()
        await self._flush()

    async def read(self) -> Usage:
        async with self._file_turn:
            usage = await asyncio.to_thread(self._store.read)
            tally = self._tally()
            add_counts(usage, tally.apps, tally.names)
        return usage

    async def wipe(self) -> None:
        async with self._file_turn:
            self._tally().take()
            await asyncio.to_thread(self._store.wipe)

    async def _flush_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            await self._flush()

    async def _flush(self) -> None:
        async with self._file_turn:
            apps, names = self._tally().take()
            if not apps and not names:
                return
            try:
                await asyncio.to_thread(self._store.add, apps, names)
            except Failure as error:
                if not self._failing:
                    log.warning("the usage history is not being kept: %s", error)
                self._failing = True
            else:
                self._failing = False
