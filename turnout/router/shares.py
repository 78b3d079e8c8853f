"""Divides something limited, so that no other host can starve its neighbours or this machine."""

import logging
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from turnout.core.log_throttle import LogThrottle
from turnout.core.neighbour_table import neighbour_table
from turnout.core.protocols import Refusal, Refused
from turnout.core.quota import Quota
from turnout.router.local import is_ours

log = logging.getLogger(__name__)

KEPT_FOR_MACHINE = 8  # one part in so many
FREE_FOR_EACH_HELD = 2  # so a lone host gets under a third, and each newcomer finds room
SHORTAGE_SECONDS = 60.0
MAX_SHORTAGES = 16
SPARE_DESCRIPTORS = 1024  # for DNS, the API, pipes and files; a quarter of the limit at most

Key = TypeVar("Key")
Value = TypeVar("Value")


def descriptors_for_flows() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if allowed == resource.RLIM_INFINITY:
        return sys.maxsize
    return allowed - min(SPARE_DESCRIPTORS, allowed // 4)


def fits(source: str, held: int, total: int, limit: int) -> bool:
    """Whether a source that holds `held` of the `total` in use may have more."""
    free = limit - total
    if free - limit // KEPT_FOR_MACHINE > FREE_FOR_EACH_HELD * held:
        return True
    return free > 0 and is_ours(source)


def shortage(source: str, what: str, total: int, limit: int) -> str:
    if total >= limit:
        return f"the limit of {limit} {what} is reached, so more are refused"
    return f"{source} has used its share of the {limit} {what}, and is refused more"


class Shortages:
    """The limits that were met lately, for the status. Each is logged once while it lasts."""

    def __init__(self) -> None:
        self._throttle = LogThrottle(log, SHORTAGE_SECONDS, MAX_SHORTAGES, renews=True)

    def report(self, message: str) -> None:
        self._throttle.warn(message)

    def current(self) -> list[str]:
        return [str(message) for message in self._throttle.subjects()]


class Shares(Quota):
    """A quota that keeps a part for this machine. `what` is a plural, such as "open flows"."""

    __slots__ = ("_shortages", "_what")

    def __init__(self, what: str, limit: int, shortages: Shortages) -> None:
        super().__init__(limit)
        self._what, self._shortages = what, shortages

    def has_room(self, source: str) -> bool:
        total, limit = self.total, self.limit
        return fits(source, total, total, limit) or fits(
            source, self.held_by_host(source), total, limit
        )

    def admits(self, source: str) -> bool:
        """`has_room`, with a lack of it reported."""
        if self.has_room(source):
            return True
        self._shortages.report(self._shortage(source))
        return False

    def check(self, source: str) -> None:
        if not self.admits(source):
            raise Refused(Refusal.OVERLOADED, self._shortage(source))

    def _shortage(self, source: str) -> str:
        return shortage(source, self._what, self.total, self.limit)


class FairCache(Generic[Key, Value]):
    """A bounded cache in which a busy source pushes out only its own entries."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._by_source: dict[str, OrderedDict[Key, Value]] = {}
        self._greediest = ""  # holds at least as much as the source that was served last

    def items(self) -> list[tuple[str, Key, Value]]:
        return [
            (source, *each) for source, held in self._by_source.items() for each in held.items()
        ]

    def filtered(self, keep: Callable[[Value], bool]) -> "FairCache[Key, Value]":
        """A new cache, since one that is only emptied keeps its memory."""
        kept = FairCache[Key, Value](self._limit)
        for source, held in self._by_source.items():
            for key, value in held.items():
                if keep(value):
                    kept.put(source, key, value)
        return kept

    def get(self, source: str, key: Key) -> Value | None:
        entries = self._by_source.get(source)
        return entries.get(key) if entries else None

    def pop(self, source: str, key: Key) -> Value | None:
        entries = self._by_source.get(source)
        if not entries or key not in entries:
            return None
        if len(entries) == 1:
            del self._by_source[source]
        self._size -= 1
        return entries.pop(key)

    def put(self, source: str, key: Key, value: Value) -> Value | None:
        """Returns the value that had to make room, if one did."""
        if (entries := self._by_source.get(source)) is None:
            entries = self._by_source[source] = OrderedDict()
        self._size += key not in entries
        entries[key] = value
        if source == self._greediest:  # the usual case, and so a short one
            if self._size > self._limit and len(entries) > 1:
                self._size -= 1
                return entries.popitem(last=False)[1]
        elif len(entries) > len(self._by_source.get(self._greediest, ())):
            self._greediest = source
        if self._size <= self._limit:
            return None
        loser = self._loser(source)
        return self.pop(loser, next(iter(self._by_source[loser])))

    def _loser(self, source: str) -> str:
        """The greediest address, unless the asking host holds more over all of its own."""
        if source != self._greediest:
            sizes = {a: len(self._by_source.get(a, ())) for a in neighbour_table.siblings(source)}
            if sum(sizes.values()) > len(self._by_source[self._greediest]):
                return max(sizes, key=lambda each: (sizes[each], each != source))
        return self._greediest
