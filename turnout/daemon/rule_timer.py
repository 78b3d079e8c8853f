"""Ends temporary rules: first in the running rules, which needs no file, and then in the file."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from typing import Protocol

from turnout.config.compiled import classifier_of
from turnout.config.edits import DropExpired, EditRequest
from turnout.config.errors import StaleRevision
from turnout.config.model import Config
from turnout.config.profiles import lists_expired, next_end, without_expired
from turnout.config.store import ConfigStore
from turnout.core.errors import BadInput, Failure
from turnout.core.tasks import supervise
from turnout.router.snapshot import Snapshot

log = logging.getLogger(__name__)

# The event loop's clock stops while the machine sleeps, so the wall clock is read this often.
LOOK_SECONDS = 1.0


class Timed(Protocol):
    @property
    def config(self) -> Config: ...

    async def end_expired_rules(self) -> None: ...

    async def edit(self, request: EditRequest) -> object: ...


def unexpired(snapshot: Snapshot) -> Snapshot:
    """Reuses the loaded lists, whose files may be gone by now."""
    config = without_expired(snapshot.config, time.time())
    before, after = snapshot.config.active, config.active
    if not after.enabled or len(after.rules) == len(before.rules):
        return replace(snapshot.without_overrides(), config=config)
    old = snapshot.classifier
    classifier = classifier_of(after.rules, after.mode, old.sets, old.aliases, old.circumstances)
    return Snapshot(config, classifier, dns_sets=snapshot.dns_sets)


class RuleTimer:
    def __init__(self, daemon: Timed, store: ConfigStore) -> None:
        self._daemon = daemon
        self._store = store
        self._watching: asyncio.Task[None] | None = None
        self._tidying: asyncio.Task[None] | None = None
        self._untidy = False

    def start(self) -> None:
        if lists_expired(self._daemon.config):
            self._tidy_soon()
        self.watch()

    def watch(self) -> None:
        """Call it after each change of the configuration."""
        if self._watching is None or self._watching.done():
            self._watching = supervise("end a temporary rule", self._watch)

    def stop(self) -> None:
        for task in filter(None, (self._watching, self._tidying)):
            task.cancel()

    async def _watch(self) -> None:
        while (end := next_end(self._daemon.config)) is not None:
            if (left := end - time.time()) > 0:
                await asyncio.sleep(min(left + 0.01, LOOK_SECONDS))
            else:
                await self._daemon.end_expired_rules()
                self._tidy_soon()

    def _tidy_soon(self) -> None:
        self._untidy = True
        if self._tidying is None or self._tidying.done():
            self._tidying = asyncio.create_task(self._tidy())

    async def _tidy(self) -> None:
        while self._untidy:
            self._untidy = False
            try:
                await asyncio.to_thread(self._wait_for_file)
                try:
                    revision = self._daemon.config.revision
                    await self._daemon.edit(EditRequest([DropExpired()], revision))
                except StaleRevision:
                    # Changes made by hand take effect at a reload, not when a timer goes off.
                    await asyncio.to_thread(self._edit_file, EditRequest([DropExpired()]))
            except (BadInput, Failure, OSError) as error:
                log.warning("an ended rule stays in the file, where it is ignored: %s", error)

    def _wait_for_file(self) -> None:
        """Waits for its lock outside the daemon's turn, where that delays no other rule's end."""
        with contextlib.suppress(StaleRevision):
            self._edit_file(EditRequest([], revision=""))  # stale, so nothing is written

    def _edit_file(self, request: EditRequest) -> None:
        if not self._store.path.exists():  # an edit would write the starter
            raise Failure(f"{self._store.path} is gone")
        with self._store.edit(request):
            pass
