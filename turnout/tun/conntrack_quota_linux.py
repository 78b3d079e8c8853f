"""Keeps one host's handed-off flows from filling the kernel's connection table."""

import asyncio
import contextlib
from collections import Counter

from turnout.core.protocols import Refusal, Refused
from turnout.firewall import sysctl_linux
from turnout.router.local import is_ours
from turnout.router.shares import Shortages, fits, shortage
from turnout.tun.connections_linux import digest_carried

GLANCE_SECONDS = 1.0
COUNT_SECONDS = 10.0  # counting by host reads the whole table


class Crowding:
    def __init__(self, shortages: Shortages) -> None:
        self._shortages = shortages
        self._barred: dict[str, str] = {}  # with the reason

    def check(self, source: str) -> None:
        if source in self._barred:
            raise Refused(Refusal.OVERLOADED, self._barred[source])

    async def watch(self) -> None:
        while True:
            has_counted = False
            with contextlib.suppress(OSError):  # the next round is still in time
                has_counted = await self.look()
            await asyncio.sleep(COUNT_SECONDS if has_counted else GLANCE_SECONDS)

    async def look(self) -> bool:
        """Whether the table is over half full, which is when hosts are counted."""
        total = int(sysctl_linux.read("netfilter/nf_conntrack_count") or 0)
        limit = int(sysctl_linux.read("netfilter/nf_conntrack_max") or 0)
        if not limit or total * 2 <= limit:
            self._barred = {}
            return False
        held = await digest_carried(lambda flows: Counter(each.ends.source for each in flows))
        self._barred = {
            source: shortage(source, "conntrack entries", total, limit)
            for source, count in held.items()
            if not fits(source, count, total, limit) and not is_ours(source)
        }
        for why in self._barred.values():
            self._shortages.report(why)
        return True
