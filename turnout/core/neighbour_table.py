"""Which addresses belong to which MAC, as the kernel last knew it. No call waits."""

import sys
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

FRESH_SECONDS = 0.25
REST_FOR_EACH_READ = 20  # so that a flood of strange addresses takes a twentieth of the time
MAX_REST_SECONDS = 1.0
MAX_REMEMBERED = 4096


class Neighbour(NamedTuple):
    address: str
    mac: str
    link: int  # its index
    idle: float  # seconds since the host last proved to be there


def read_neighbours() -> list[Neighbour]:
    if sys.platform != "linux":
        return []
    from turnout.core.neighbour_dump_linux import dump

    return [Neighbour(*each) for each in dump()]


class NeighbourTable:
    """Remembers an entry that the kernel drops, since the host's flows may outlive it."""

    def __init__(self, read: Callable[[], Iterable[Neighbour]] = read_neighbours) -> None:
        self._read = read
        self._entries: dict[str, tuple[Neighbour, float]] = {}  # with when each was read
        self._addresses: dict[str, set[str]] = {}
        self._missed: set[str] = set()  # such as hosts behind another router
        self._fresh_until = self._rests_until = 0.0

    def mac_of(self, address: str) -> str | None:
        address = address.partition("%")[0]
        is_new = address not in self._entries and address not in self._missed
        if time.monotonic() >= (self._rests_until if is_new else self._fresh_until):
            self._refresh()
            if address not in self._entries:
                if len(self._missed) >= MAX_REMEMBERED:
                    self._missed.clear()
                self._missed.add(address)
        found = self._entries.get(address)
        return found[0].mac if found else None

    def addresses_of(self, mac: str) -> Collection[str]:
        return self._addresses.get(mac, ())

    def siblings(self, address: str) -> Collection[str]:
        """Every address of the host that has this one."""
        found = self.addresses_of(self.mac_of(address) or "")
        return found if address in found else (address, *found)

    def current(self) -> list[Neighbour]:
        self._refresh()
        now = time.monotonic()
        return [each._replace(idle=each.idle + now - at) for each, at in self._entries.values()]

    def _refresh(self) -> None:
        began = time.monotonic()
        try:
            found = list(self._read())
        except OSError:  # no descriptor to spare, so what is remembered must do
            found = []
        for each in found:
            self._forget(each.address)
            self._entries[each.address] = each, began
            self._addresses.setdefault(each.mac, set()).add(each.address)
        while len(self._entries) > MAX_REMEMBERED:
            self._forget(next(iter(self._entries)))
        now = time.monotonic()
        self._rests_until = now + min(REST_FOR_EACH_READ * (now - began), MAX_REST_SECONDS)
        self._fresh_until = max(now + FRESH_SECONDS, self._rests_until)

    def _forget(self, address: str) -> None:
        if old := self._entries.pop(address, None):
            mac = old[0].mac
            self._addresses[mac].discard(address)
            if not self._addresses[mac]:
                del self._addresses[mac]


neighbour_table = NeighbourTable()
