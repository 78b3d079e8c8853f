"""Picks a group's member from the members' recent checks."""

import hashlib
import math
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Final

from turnout.config.model import Pick

FAILURES_TO_FALL: Final = 2  # one lost packet moves nothing
PASSES_TO_RISE: Final = 3  # before a member takes traffic from one that works
MARGIN: Final = 1.2  # how much slower the member in use must be before it is left
MARGIN_SECONDS: Final = 0.010
MAX_SITES: Final = 4096


@dataclass(slots=True)
class Record:
    """One member's checks."""

    latencies: deque[float] = field(default_factory=lambda: deque(maxlen=PASSES_TO_RISE))
    failures: int = 0  # in a row
    has_fallen: bool = False
    problem: str | None = None  # why it counts as down
    unreachable: bool = False  # not even its server answers
    checked_at: float = -math.inf  # by the monotonic clock
    server_was_down: bool = False  # as the node's own health had it then

    @property
    def latency(self) -> float | None:
        return median(self.latencies) if self.latencies else None

    @property
    def is_stable(self) -> bool:
        return len(self.latencies) == PASSES_TO_RISE and not self.failures

    def passed(self, seconds: float) -> None:
        self.latencies.append(seconds)
        self.failures, self.problem, self.unreachable = 0, None, False

    def failed(self, problem: str, unreachable: bool) -> None:
        self.failures += 1
        self.unreachable = unreachable
        if unreachable or not self.latencies or self.failures >= FAILURES_TO_FALL:
            self.latencies.clear()
            self.problem, self.has_fallen = problem, True


def choose(
    pick: Pick, members: Mapping[str, Record], current: str | None, tolerance: float | None = None
) -> str | None:
    """`members` come in order of preference. None when none can be reached."""
    up = {name: record for name, record in members.items() if record.problem is None}
    if not up:
        # All failing alike may be the fault of what the checks ask, so a member is still tried.
        reachable = [name for name, record in members.items() if not record.unreachable]
        return (
            current if pick == "fastest" and current in reachable else next(iter(reachable), None)
        )
    return _failover(up, current) if pick == "failover" else _fastest(up, current, tolerance)


def _failover(up: Mapping[str, Record], current: str | None) -> str:
    for name, record in up.items():
        proven = record.is_stable or (record.latencies and not record.has_fallen)
        if name == current or proven or not (current in up or record.has_fallen):
            return name
    return next(iter(up))


def _fastest(up: Mapping[str, Record], current: str | None, tolerance: float | None) -> str:
    measured = sorted((n for n in up if up[n].latencies), key=lambda n: up[n].latency or 0)
    if current is None or current not in measured:
        return measured[0] if measured else min(up, key=lambda name: name != current)
    for name in measured:
        if up[name].is_stable and beats(max(up[name].latencies), up[current], tolerance):
            return name
    return current


def beats(seconds: float, current: Record, tolerance: float | None) -> bool:
    """Whether a latency is low enough to leave the member in use for."""
    needed = seconds * MARGIN + MARGIN_SECONDS if tolerance is None else seconds + tolerance
    return needed < min(current.latencies, default=math.inf)


class Balancer:
    """Spreads sites over members. A site moves only when its own member goes."""

    def __init__(self) -> None:
        self._members: Collection[str] = ()
        self._sites: dict[str, str] = {}  # the least recently used first

    def use(self, members: Collection[str]) -> bool:
        """Returns whether they are other members than before."""
        before, self._members = self._members, frozenset(members)
        return before != self._members

    def member_for(self, site: str) -> str | None:
        member = self._sites.pop(site, None)
        if member not in self._members:
            # Rendezvous hashing, so that a site gets the same member after a restart too.
            member = max(self._members, key=lambda name: _weight(name, site), default=None)
        if member is not None:
            self._sites[site] = member
            if len(self._sites) > MAX_SITES:
                del self._sites[next(iter(self._sites))]
        return member


def _weight(member: str, site: str) -> bytes:
    return hashlib.blake2s(f"{member} {site}".encode(errors="replace"), digest_size=8).digest()
