"""Background work that must outlive its own errors."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from turnout.core.errors import BadInput, Failure

RETRY_SECONDS = 1.0

log = logging.getLogger(__name__)


def persevere(doing: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    """Runs `work` until it returns or is cancelled. After any error it is reported and begun anew.

    A plain task that raises says nothing while it is referenced, and its job is never done again.
    """

    async def run() -> None:
        reported = None
        while True:
            try:
                return await work()
            except Exception as error:
                if repr(error) != reported:
                    is_bug = not isinstance(error, BadInput | Failure | OSError)
                    log.error("cannot %s, so trying again: %s", doing, error, exc_info=is_bug)
                reported = repr(error)
            await asyncio.sleep(RETRY_SECONDS)

    return asyncio.create_task(run())
