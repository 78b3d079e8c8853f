"""Waiting for a descriptor, which the event loop watches only meanwhile."""

import asyncio
from collections.abc import Sequence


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
