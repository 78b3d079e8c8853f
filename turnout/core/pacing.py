"""Long walks that let the event loop go on."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

Item = TypeVar("Item")

_BETWEEN_YIELDS = 200


async def paced(items: Iterable[Item]) -> AsyncIterator[Item]:
    for count, item in enumerate(items, 1):
        if count % _BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)
        yield item
