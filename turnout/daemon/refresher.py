"""Keeps every feed fresh while the daemon runs, and has each new copy put to use."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from turnout.config.feeds import PREFIX, feeds_named, feeds_of
from turnout.config.model import Config
from turnout.control.messages import Transfer
from turnout.core.errors import BadInput, Failure
from turnout.core.tasks import supervise
from turnout.router.download_dialer import DownloadDialer
from turnout.storage.downloads import Feed, Record, prune

log = logging.getLogger(__name__)

MAX_AT_ONCE = 4
TIMEOUT = 1.0  # how long a start or an edit waits for a first download
LOOK_SECONDS = 30.0  # the event loop's clock stops while the machine sleeps


class Refreshed(Protocol):
    @property
    def config(self) -> Config: ...

    async def use_downloads(self) -> None: ...


@dataclass(slots=True)
class _Job:
    transfer: Transfer
    task: asyncio.Task[None]


class Refresher:
    def __init__(self, daemon: Refreshed, download_dialer: DownloadDialer) -> None:
        self._daemon, self._download_dialer = daemon, download_dialer
        self._jobs: dict[tuple[str, str], _Job] = {}  # the latest, by name and cache
        self._failed: dict[str, Record] = {}  # by cache, since the disk may not take a record
        self._in_use: dict[str, tuple[str, str | None]] = {}  # each cache's digest and error
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)
        self._wake = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None

    async def follow(self) -> None:
        """Call it at the start and after a change of the configuration, outside any turn."""
        feeds = feeds_of(self._daemon.config)
        if self._watching is None:
            prune(feeds)
            self._watching = supervise("keep the downloads fresh", self._watch)
        for key, job in list(self._jobs.items()):
            if job.task.done() and key not in map(_key, feeds):
                del self._jobs[key]
                self._failed.pop(key[1], None)
                self._in_use.pop(key[1], None)
        missing = [feed for feed in feeds if feed.cache.copy() is None]
        idle = [feed for feed in missing if not self._is_busy(feed)]
        self._wake.set()
        if idle:  # even before their retry is due: the change may have mended their route
            await asyncio.wait([self._begin(feed).task for feed in idle], timeout=TIMEOUT)

    def update(self, names: Collection[str], only_missing: bool) -> list[Transfer]:
        feeds = feeds_named(self._daemon.config, names)
        wanted = (f for f in feeds if not only_missing or self._is_busy(f) or not f.cache.copy())
        return [self._begin(feed).transfer for feed in wanted]

    async def try_out(self, feed: Feed) -> str | None:
        """Downloads a feed that is not configured yet, and returns what is wrong with it."""
        from turnout.upstream.updating import update

        connect = partial(self._download_dialer.connect, feed.cache.remote.via)
        async with self._slots:
            return (await update(feed, connect)).error

    def transfers(self) -> list[Transfer]:
        return [job.transfer for job in self._jobs.values()]

    def stop(self) -> None:
        for task in filter(None, (self._watching, *(job.task for job in self._jobs.values()))):
            task.cancel()

    async def _watch(self) -> None:
        while True:
            self._wake.clear()
            waits = []
            for feed in feeds_of(self._daemon.config):
                if not self._is_busy(feed):
                    record = self._failed.get(feed.cache.key) or feed.cache.record()
                    waits.append(min(LOOK_SECONDS, feed.cache.wait(record, time.time())))
                    if not waits[-1]:
                        self._begin(feed)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), min(waits, default=None))

    def _is_busy(self, feed: Feed) -> bool:
        return _key(feed) in self._jobs and not self._jobs[_key(feed)].task.done()

    def _begin(self, feed: Feed) -> _Job:
        if not self._is_busy(feed):
            transfer = Transfer(name=feed.name)
            self._jobs.pop(_key(feed), None)  # so that the newest of a name comes last
            self._jobs[_key(feed)] = _Job(transfer, asyncio.create_task(self._run(feed, transfer)))
        return self._jobs[_key(feed)]

    async def _run(self, feed: Feed, transfer: Transfer) -> None:
        from turnout.upstream.updating import update

        key, connect = feed.cache.key, partial(self._download_dialer.connect, feed.cache.remote.via)
        try:
            if not feed.provider and not self._daemon.config.nodes:
                await self._wait_for_subscriptions()
            async with self._slots:
                before = self._failed.get(key) or feed.cache.record()
                record = await update(feed, connect, transfer.advance)
            transfer.changed, transfer.error = record.digest != before.digest, record.error
            # An account's figures change even when its nodes do not.
            if feed.provider or self._in_use.get(key) != (record.digest, record.error):
                await self._daemon.use_downloads()
                self._in_use[key] = record.digest, record.error
        except (BadInput, Failure, OSError) as error:
            transfer.error = f"it cannot be put to use: {error}"
        except Exception as error:
            log.exception("updating %s failed", feed.name)
            transfer.error = f"internal error ({type(error).__name__})"
        self._note(feed, transfer)
        transfer.done = True
        if feed.provider and transfer.changed:  # its nodes may be the way to what is missing
            for other in feeds_of(self._daemon.config):
                if other.name != feed.name and other.cache.copy() is None:
                    self._begin(other)
        self._wake.set()

    async def _wait_for_subscriptions(self) -> None:
        """Until there is a node, a download that takes the tunnel can only fail."""
        if tasks := [job.task for key, job in self._jobs.items() if key[0].startswith(PREFIX)]:
            await asyncio.wait(tasks)

    def _note(self, feed: Feed, transfer: Transfer) -> None:
        last = self._failed.pop(feed.cache.key, Record())
        if transfer.error is not None:
            self._failed[feed.cache.key] = Record(
                digest=feed.cache.record().digest,
                tried=time.time(),
                failures=last.failures + 1,
                error=transfer.error,
            )
            if transfer.error != last.error:
                log.warning("cannot update %s, and will try again: %s", feed.name, transfer.error)
        elif transfer.changed:
            log.info("updated %s", feed.name)


def _key(feed: Feed) -> tuple[str, str]:
    return feed.name, feed.cache.key
