"""The MAC address behind a source address, for `from:` rules."""

import asyncio
import enum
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


class Remote(enum.Enum):
    """How the routing table reaches an address that is on no link with MACs."""

    ROUTED = enum.auto()  # by a route to its network
    BY_DEFAULT = enum.auto()  # as it would a neighbour that still uses another network's address


class Neighbours:
    def __init__(self) -> None:
        self._known: dict[str, tuple[float, str | Remote | Unknown]] = {}
        self._sought: dict[str, asyncio.Task[str | Remote | Unknown]] = {}
        self._threads = asyncio.Semaphore(MAX_THREADS)

    async def mac_of(self, address: str, has_answered: bool = False) -> str | Unknown | None:
        """None for this machine and for a host behind a router; unknown if it cannot be found.

        A host that `has_answered` a handshake has shown that the route to it is right.
        """
        found = await self._find(address)
        if isinstance(found, Remote):
            return None if found is Remote.ROUTED or has_answered else UNKNOWN
        return found

    async def _find(self, address: str) -> str | Remote | Unknown | None:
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

    async def _seek(self, address: str) -> str | Remote | Unknown:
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
