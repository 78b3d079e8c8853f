"""Caches one route's answers, ready to serve."""

import sys
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Final

from turnout.core.protocols import Answer

MAX_ENTRIES: Final = 4096
MAX_BYTES: Final = 4 << 20
_OBJECT_BYTES = 64  # about what Python adds to each small string or number

# Linux's monotonic clock stops during suspend, which would keep answers past their TTL.
_BOOT_CLOCK: Final[int | None] = getattr(time, "CLOCK_BOOTTIME", None)


def now() -> float:
    if sys.platform != "win32" and _BOOT_CLOCK is not None:
        return time.clock_gettime(_BOOT_CLOCK)
    return time.monotonic()


@dataclass(frozen=True, slots=True)
class Entry:
    type: int  # that was asked for
    wire: bytes  # a whole reply, with no OPT record
    ttl_offsets: tuple[int, ...]
    answer: Answer  # its `ttl` is the lifetime of every record in `wire`
    stored_at: float
    unfinished: bool  # the server stopped at a CNAME

    def ttl_left(self) -> int:
        return max(0, self.answer.ttl - int(now() - self.stored_at))

    @property
    def due_at(self) -> float:
        """From then on, a use renews it: in the last tenth of its life, in whole seconds."""
        return self.stored_at + self.answer.ttl - self.answer.ttl // 10

    def is_due(self) -> bool:
        return now() >= self.due_at

    def answer_now(self, asker: str = "") -> Answer:
        old = self.answer
        return Answer(old.name, old.aliases, old.addresses, self.ttl_left(), old.cover_names, asker)

    @property
    def size(self) -> int:
        """The bytes that depend on what the server sent."""
        answer = self.answer
        texts = (answer.name, *answer.aliases, *answer.addresses, *answer.cover_names)
        objects = len(texts) + len(self.ttl_offsets)
        return len(self.wire) + sum(map(len, texts)) + objects * _OBJECT_BYTES


class Cache:
    """Drops the least recently used entries when it is full."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self._bytes = 0
        self._refreshed: set[Hashable] = set()

    def get(self, key: Hashable) -> Entry | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        if not entry.ttl_left():
            self._remove(key)
            return None
        self._entries.move_to_end(key)
        return entry

    def put(self, key: Hashable, entry: Entry) -> None:
        if key in self._entries:
            self._remove(key)
        if not entry.answer.ttl:
            return
        self._entries[key] = entry
        self._bytes += entry.size
        while len(self._entries) > MAX_ENTRIES or self._bytes > MAX_BYTES:
            self._remove(next(iter(self._entries)))

    def begin_refresh(self, key: Hashable) -> bool:
        """True only once for each entry."""
        if key in self._refreshed or key not in self._entries:
            return False
        self._refreshed.add(key)
        return True

    def _remove(self, key: Hashable) -> None:
        self._refreshed.discard(key)
        self._bytes -= self._entries.pop(key).size
