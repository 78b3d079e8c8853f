"""The MAC address behind a source address, for `from:` rules."""

import asyncio
import logging
import sys
import time

from turnout.core.facts import UNKNOWN, Unknown
from turnout.router.local import is_ours_if_known

_log = logging.getLogger(__name__)

MEMORY = 2.0
MISS_MEMORY = 0.25  # a search that fails takes half as long, and holds a thread
MAX_REMEMBERED = 4096
MAX_SOUGHT = 256
MAX_THREADS = 2


class Neighbours:
    def __init__(self) -> None:
        self._known: dict[str, tuple[float, str | Unknown]] = {}
        self._sought: dict[str, asyncio.Task[str | Unknown]] = {}
        self._threads = asyncio.Semaphore(MAX_THREADS)

    async def mac_of(self, address: str) -> str | Unknown | None:
        """None for this machine's own traffic, and unknown when a host cannot be found."""
        if (is_ours := is_ours_if_known(address)) is not False:
            return None if is_ours else UNKNOWN
        expires, mac = self._known.get(address, (0.0, ""))
        if expires > time.monotonic():
            return mac
        if sys.platform != "linux":
            return UNKNOWN
        if address not in self._sought:
            if len(self._sought) >= MAX_SOUGHT:
                _log.warning("too many MAC addresses are sought at once; some count as unknown")
                return UNKNOWN
            self._sought[address] = asyncio.create_task(self._seek(address))
        return await asyncio.shield(self._sought[address])

    async def _seek(self, address: str) -> str | Unknown:
        try:
            from turnout.router.neighbours_linux import look_up

            async with self._threads:
                found = await asyncio.to_thread(look_up, address)
        except OSError:  # no descriptor for the import
            found = None
        finally:
            del self._sought[address]
        if len(self._known) >= MAX_REMEMBERED:
            self._known.clear()
        mac = found or UNKNOWN
        self._known[address] = time.monotonic() + (MEMORY if found else MISS_MEMORY), mac
        return mac
