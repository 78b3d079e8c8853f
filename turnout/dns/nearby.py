"""Waits for the direct resolver's second opinion on a name, which is never worth a long delay."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Final

from turnout.core.log_throttle import LogThrottle
from turnout.core.protocols import Refused
from turnout.dns.cache import Entry

WAIT_SECONDS: Final = 1.0
WAIT_IF_SILENT_SECONDS: Final = 0.05

_log = logging.getLogger(__name__)


class SecondOpinion:
    def __init__(self) -> None:
        self._is_silent = False  # nothing has come since a wait ran out
        self._log_throttle = LogThrottle(_log)

    async def wait(self, lookups: Sequence[Entry | asyncio.Task[Entry]]) -> list[Entry]:
        """The entries that come in time. A late one still reaches the cache."""
        entries = [found for found in lookups if isinstance(found, Entry)]
        if tasks := [found for found in lookups if not isinstance(found, Entry)]:
            for task in tasks:
                task.add_done_callback(self._landed)
            time_limit = WAIT_IF_SILENT_SECONDS if self._is_silent else WAIT_SECONDS
            done, _ = await asyncio.wait(tasks, timeout=time_limit)
            entries += (task.result() for task in done if not task.exception())
            self._is_silent |= not done
        return entries

    def report(self, failure: BaseException) -> None:
        message = f"cannot ask again directly, so the tunnel's answers are served: {failure}"
        self._log_throttle.report(failure.refusal if isinstance(failure, Refused) else "", message)

    def _landed(self, lookup: asyncio.Task[Entry]) -> None:
        if lookup.cancelled():
            return
        if failure := lookup.exception():
            self.report(failure)
        else:
            self._is_silent = False
