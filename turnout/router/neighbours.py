"""The MAC address behind a source address, for `from:` rules."""

import asyncio
import sys
import time

from turnout.core.facts import UNKNOWN, Unknown
from turnout.router.local import is_ours

MEMORY = 2.0
MAX_REMEMBERED = 4096


class Neighbours:
    def __init__(self) -> None:
        self._known: dict[str, tuple[float, str]] = {}

    async def mac_of(self, address: str) -> str | Unknown | None:
        """None for this machine's own traffic, and unknown when a host cannot be found."""
        if is_ours(address):
            return None
        expires, mac = self._known.get(address, (0.0, ""))
        if expires > time.monotonic():
            return mac
        if sys.platform != "linux":
            return UNKNOWN
        from turnout.router.neighbours_linux import look_up

        found = await asyncio.to_thread(look_up, address)
        if found is None:
            return UNKNOWN
        if len(self._known) >= MAX_REMEMBERED:
            self._known.clear()
        self._known[address] = time.monotonic() + MEMORY, found
        return found
