"""Divides something limited among the hosts that ask, so that none can starve the others."""

import asyncio
from typing import Any, Final

from turnout.core.neighbour_table import neighbour_table

HELD_FOR_EACH_FREE: Final = 2  # so a lone host gets two thirds, and the next two thirds of the rest


class Quota:
    """Counts what each host holds, over all its addresses. A subclass may change `has_room`."""

    __slots__ = ("_held", "limit", "total")

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._held: dict[str, int] = {}

    def has_room(self, source: str) -> bool:
        allowed = HELD_FOR_EACH_FREE * (self.limit - self.total)
        return self.total < allowed or self.held_by_host(source) < allowed

    def held_by_host(self, source: str) -> int:
        """It costs a look-up, so ask only when the total leaves the answer open."""
        return sum(self._held.get(each, 0) for each in neighbour_table.siblings(source))

    def take(self, source: str, amount: int = 1) -> None:
        self.total += amount
        self._held[source] = self._held.get(source, 0) + amount

    def give_back(self, source: str, amount: int = 1) -> None:
        self.total -= amount
        if left := self._held.pop(source, 0) - amount:
            self._held[source] = left

    def hold(self, source: str, work: asyncio.Future[Any]) -> None:
        """Takes a place until `work` is done."""
        self.take(source)
        work.add_done_callback(lambda _: self.give_back(source))
