"""A bounded memory in which a busy source pushes out its own entries, and not its neighbours'."""

from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class FairCache(Generic[Key, Value]):
    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._by_source: dict[str, OrderedDict[Key, Value]] = {}
        self._greediest = ""  # holds at least as much as the source that was served last

    def items(self) -> list[tuple[str, Key, Value]]:
        return [
            (source, *each) for source, held in self._by_source.items() for each in held.items()
        ]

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
        if len(entries) > len(self._by_source.get(self._greediest, ())):
            self._greediest = source
        if self._size <= self._limit:
            return None
        return self.pop(self._greediest, next(iter(self._by_source[self._greediest])))
