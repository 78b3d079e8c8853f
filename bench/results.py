"""Samples, their medians, and targets."""

from dataclasses import dataclass, field
from statistics import median

Sample = dict[str, float]  # by metric. The first one is the headline.

RATE, PACKETS, ANSWERS, GBIT = "connections/s", "packets/s", "answers/s", "Gbit/s"
P50, P99, MEMORY = "p50 µs", "p99 µs", "MB"
CPU_EACH, CPU_PER_GB, CPU_SHARE = "CPU µs each", "CPU s/GB", "CPU %"
MAX_FAILED_SHARE = 0.001  # with more, a contender's figures count for no target


@dataclass
class Series:
    """One contender under one load."""

    samples: list[Sample] = field(default_factory=list)
    ok: int = 0
    failed: int = 0
    misrouted: int = 0
    note: str = ""  # why it has no samples, or its last failure

    @property
    def sound(self) -> bool:
        return (
            bool(self.samples) and not self.misrouted and self.failed <= self.ok * MAX_FAILED_SHARE
        )

    def values(self, metric: str) -> list[float]:
        return [sample[metric] for sample in self.samples if metric in sample]

    def median(self, metric: str) -> float | None:
        return median(values) if (values := self.values(metric)) else None

    def count(self, report: dict) -> None:
        """Adds the totals of one report from the load generator."""
        self.ok += report["ok"]
        self.failed += report["failed"]
        self.misrouted += report["misrouted"]
        if report["misrouted"]:
            self.note = f"wrong route: seen from {report['seen']}"
        elif report["failed"] and not self.misrouted:
            self.note = report["error"]


@dataclass
class Target:
    what: str
    value: float | None  # None when a figure is missing or unsound
    relation: str  # ≥ or ≤
    bound: float | None  # None for a figure that is given for information
    unit: str = "\N{MULTIPLICATION SIGN}"

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        if self.bound is None:
            return ""
        met = self.value >= self.bound if self.relation == "≥" else self.value <= self.bound
        return "met" if met else "MISSED"


@dataclass
class Result:
    name: str
    title: str
    loads: dict[str, dict[str, Series]] = field(default_factory=dict)  # by load, then contender
    targets: list[Target] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # what makes the run as a whole fail

    def series(self, load: str, contender: object) -> Series:
        return self.loads.setdefault(load, {}).setdefault(str(contender), Series())

    def figure(self, load: str, metric: str, contender: str = "turnout") -> float | None:
        series = self.loads.get(load, {}).get(contender)
        return series.median(metric) if series and series.sound else None

    def ratio(self, load: str, metric: str, *peers: str) -> float | None:
        """Turnout's median over the best peer's. One that ran only in variants counts them all."""
        ran = self.loads.get(load, {})
        varied = tuple(f"{peer} (" for peer in peers if peer not in ran)
        names = [name for name in ran if name in peers or name.startswith(varied)]
        figures = [figure for name in names if (figure := self.figure(load, metric, name))]
        ours = self.figure(load, metric)
        if ours is None or not figures:
            return None
        return ours / (max if metric in (RATE, PACKETS, ANSWERS, GBIT) else min)(figures)
