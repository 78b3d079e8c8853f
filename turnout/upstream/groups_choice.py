"""Which member a group should use, going by each one's recent checks. No I/O and no clock."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Final

from turnout.config.model import Pick

FAILURES_TO_FALL: Final = 2  # one lost packet moves nothing
PASSES_TO_RISE: Final = 3  # before a member takes traffic from one that works
MARGIN: Final = 1.2  # how much slower the member in use must be before it is left
MARGIN_SECONDS: Final = 0.010


@dataclass(slots=True)
class Record:
    """One member's checks."""

    latencies: deque[float] = field(default_factory=lambda: deque(maxlen=PASSES_TO_RISE))
    failures: int = 0  # in a row
    has_fallen: bool = False
    problem: str | None = None  # why it counts as down
    unreachable: bool = False  # not even its server answers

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


def choose(pick: Pick, members: Mapping[str, Record], current: str | None) -> str | None:
    """`members` come in order of preference. None when none can be reached."""
    up = {name: record for name, record in members.items() if record.problem is None}
    if not up:
        # All failing alike may be the fault of what the checks ask, so a member is still tried.
        reachable = [name for name, record in members.items() if not record.unreachable]
        return (
            current if pick == "fastest" and current in reachable else next(iter(reachable), None)
        )
    return _failover(up, current) if pick == "failover" else _fastest(up, current)


def _failover(up: Mapping[str, Record], current: str | None) -> str:
    for name, record in up.items():
        proven = record.is_stable or (record.latencies and not record.has_fallen)
        if name == current or proven or not (current in up or record.has_fallen):
            return name
    return next(iter(up))


def _fastest(up: Mapping[str, Record], current: str | None) -> str:
    measured = sorted((n for n in up if up[n].latencies), key=lambda n: up[n].latency or 0)
    if current is None or current not in measured:
        return measured[0] if measured else min(up, key=lambda name: name != current)
    best_of_current = min(up[current].latencies)
    for name in measured:
        worst = max(up[name].latencies)
        if up[name].is_stable and worst * MARGIN + MARGIN_SECONDS < best_of_current:
            return name
    return current
