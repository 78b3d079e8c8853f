"""Follows the clock and the network, for the rules with `time:`, `day:` and `network:`."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from turnout.config.model import Config
from turnout.config.networks import local_time, networks_used
from turnout.core.circumstances import is_schedule
from turnout.core.networks import UNIDENTIFIED, Attachment
from turnout.core.rules import parts_of
from turnout.core.tasks import supervise
from turnout.router.attachment import identify

if TYPE_CHECKING:
    from turnout.router.attachment_linux import AttachmentWatcher

SETTLE_SECONDS = 0.02  # changes come in bursts
RETRY_SECONDS = 2.0


class Follower(Protocol):
    @property
    def config(self) -> Config: ...

    async def follow_circumstances(self, attachment: Attachment | None = None) -> None: ...


class Surroundings:
    """Runs nothing for a configuration that has no schedule and names no network."""

    def __init__(self, daemon: Follower) -> None:
        self._daemon = daemon
        self._clock: asyncio.Task[None] | None = None
        self._network: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._has_schedules = False
        self._minute: object = None

    def watch(self) -> None:
        """Call it after each change of the configuration."""
        config = self._daemon.config
        parts = (part for rule in config.active.rules for part in parts_of(rule.condition))
        self._has_schedules, self._minute = any(map(is_schedule, parts)), None
        if self._has_schedules and (self._clock is None or self._clock.done()):
            self._clock = supervise("follow the clock", self._follow_clock)
        self._changed.set()
        if config.networks and (self._network is None or self._network.done()):
            self._network = supervise("follow the network", self._follow_network)

    def stop(self) -> None:
        for task in filter(None, (self._clock, self._network)):
            task.cancel()

    async def _follow_clock(self) -> None:
        """Reads the wall clock each second, since a timer would miss a jump or a suspend."""
        self._minute = None
        while self._has_schedules:
            minute = local_time().replace(second=0, microsecond=0)
            if minute != self._minute:
                self._minute = minute
                await self._daemon.follow_circumstances()
            await asyncio.sleep(1.005 - time.time() % 1)

    async def _follow_network(self) -> None:
        with self._watching() as watcher:
            while True:
                self._changed.clear()
                is_wanted = bool(self._daemon.config.networks)
                attachment = await asyncio.to_thread(identify) if is_wanted else UNIDENTIFIED
                if watcher:
                    watcher.attachment = attachment
                await self._daemon.follow_circumstances(attachment)
                if not is_wanted and not self._daemon.config.networks:
                    return
                patience = RETRY_SECONDS if attachment.problem and watcher else None
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), patience)
                await asyncio.sleep(SETTLE_SECONDS)

    @contextlib.contextmanager
    def _watching(self) -> "Iterator[AttachmentWatcher | None]":
        if sys.platform == "linux":
            from turnout.router.attachment_linux import AttachmentWatcher

            with contextlib.closing(AttachmentWatcher(self._changed.set)) as watcher:
                yield watcher
        else:
            yield None


def network_warnings(config: Config, attachment: Attachment) -> list[str]:
    names = networks_used(config) if config.networks else []
    unknown = [name for name in names if config.networks[name].holds(attachment) is None]
    if not unknown:
        return []
    cause = attachment.problem or f"only some of this machine's uplinks are on {unknown[0]}"
    return [
        f"the network is not identified, since {cause}: "
        "what `network:` rules might match takes the most protective route"
    ]
