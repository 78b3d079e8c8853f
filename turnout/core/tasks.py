"""Helpers for asyncio: supervising background work, pacing long loops, waiting on descriptors.

A descriptor is watched by the event loop only while something waits for it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from turnout.core.errors import BadInput, Failure

RETRY_SECONDS = 1.0

log = logging.getLogger(__name__)

_BETWEEN_YIELDS = 200


def supervise(doing: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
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


Item = TypeVar("Item")


async def paced(items: Iterable[Item]) -> AsyncIterator[Item]:
    for count, item in enumerate(items, 1):
        if count % _BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)
        yield item


class NextChange:
    """Tells each listener, once, of the next change."""

    def __init__(self) -> None:
        self.listeners: set[Callable[[], None]] = set()

    def announce(self) -> None:
        while self.listeners:
            self.listeners.pop()()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    loop.add_reader(descriptor, _wake, waiter)
    try:
        await waiter
    finally:
        loop.remove_reader(descriptor)


async def writable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    loop.add_writer(descriptor, _wake, waiter)
    try:
        await waiter
    finally:
        loop.remove_writer(descriptor)


async def any_writable(descriptors: Sequence[int], timeout: float) -> None:
    """Returns when one of them can be written to, or after `timeout`."""
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    timer = loop.call_later(timeout, _wake, waiter)
    try:
        for descriptor in descriptors:
            loop.add_writer(descriptor, _wake, waiter)
        await waiter
    finally:
        timer.cancel()
        for descriptor in descriptors:
            loop.remove_writer(descriptor)
