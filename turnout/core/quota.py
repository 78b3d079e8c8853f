"""Divides a number of places among the hosts that ask."""

import asyncio
from typing import Any, Final

HELD_FOR_EACH_FREE: Final = 2  # so a lone host gets two thirds, and the next two thirds of the rest


class Quota:
    __slots__ = ("_free", "_held")

    def __init__(self, places: int) -> None:
        self._free = places
        self._held: dict[str, int] = {}

    def has_room(self, host: str) -> bool:
        return self._held.get(host, 0) < HELD_FOR_EACH_FREE * self._free

    def hold(self, host: str, work: asyncio.Future[Any]) -> None:
        """Takes a place until `work` is done."""
        self._free -= 1
        self._held[host] = self._held.get(host, 0) + 1
        work.add_done_callback(lambda _: self._release(host))

    def _release(self, host: str) -> None:
        self._free += 1
        if left := self._held.pop(host) - 1:
            self._held[host] = left
