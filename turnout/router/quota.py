"""Shares of a table whose entries cannot be dropped early, with the end of each share paced.

A host that could take its whole share at once would be refused until its entries expire. So it
gets three quarters at once, and the rest at a rate that lasts for an entry's lifetime: seconds
after a flood ends, the host is served again.
"""

from turnout.core.protocols import Refusal, Refused
from turnout.router.fair_cache import FairCache
from turnout.router.shares import FREE_FOR_EACH_HELD, KEPT_FOR_MACHINE, Shares, Shortages

PACED_PART = 0.25
SAVED_SECONDS = 120  # a paced host may save up this much of its rate
MAX_PACED_HOSTS = 1024


class Quota(Shares):
    __slots__ = ("_paid_until", "_seconds_each")

    def __init__(self, what: str, limit: int, shortages: Shortages, lifetime: float) -> None:
        super().__init__(what, limit, shortages)
        lone_share = (limit - limit // KEPT_FOR_MACHINE) / (FREE_FOR_EACH_HELD + 1)
        self._seconds_each = lifetime / (lone_share * PACED_PART)
        self._paid_until: FairCache[str, float] = FairCache(MAX_PACED_HOSTS)

    def is_ample(self, source: str) -> bool:
        """Whether the source is not paced yet. This machine is paced too, for the LAN's sake."""
        held = self._held.get(source, 0)
        share = self.limit - self.limit // KEPT_FOR_MACHINE - (self.total - held)
        return held * (FREE_FOR_EACH_HELD + 1) < share * (1 - PACED_PART)

    def admit(self, source: str, amount: int, now: float) -> None:
        """Raises `Refused` unless the source may take that many now."""
        if self.is_ample(source):
            return
        self.check(source)
        paid_until = max(self._paid_until.get("", source) or 0.0, now - SAVED_SECONDS)
        # No answer is charged for longer than that, so a later time means the clock was set back.
        if now < paid_until <= now + SAVED_SECONDS:
            message = f"{source} adds {self._what} too quickly, and is refused some"
            self._shortages.report(message)
            raise Refused(Refusal.OVERLOADED, message)
        cost = min(amount * self._seconds_each, SAVED_SECONDS)
        self._paid_until.put("", source, min(paid_until, now) + cost)
