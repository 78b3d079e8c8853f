"""What each unit of work costs the daemon at an ordinary size, and at ten times that size."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bench import contenders, crowd, usage
from bench.arena import APP, WARM_UP_SECONDS, Arena, Load, Options, progress
from bench.configs import Setup
from bench.contenders import Running
from bench.network import SITE, BenchError, Process
from bench.results import P99, Result, Series
from bench.rules import some_rules
from bench.traffic import BARE, CONNECTIONS, PLAIN, STREAM, TURNOUT
from turnout.config.edits import AddRule, ReplaceRules
from turnout.core.errors import Failure

GROWTH = 10
FLOWS_FOR_EACH_APP_RULE = 2.5
SETTLE_SECONDS = 0.2  # flows are entered in the table and the totals after they open
GATEWAY = replace(PLAIN, gateway=True)


class Cost(NamedTuple):
    units: int
    microseconds: float  # of CPU time, for each unit
    kilobytes: float  # of resident memory added, for each unit


class Meter:
    """Measures one fresh daemon at one size."""

    def __init__(self, running: Running, costs: dict[str, list[Cost]]) -> None:
        self.running, self.control, self._costs = running, running.control, costs

    @contextmanager
    def measuring(self, work: str, units: int) -> Iterator[None]:
        pid = self.running.process.pid
        size, cpu = usage.megabytes(pid), usage.cpu_seconds(pid)
        yield
        time.sleep(SETTLE_SECONDS)
        cpu, size = usage.cpu_seconds(pid) - cpu, usage.megabytes(pid) - size
        self._costs.setdefault(work, []).append(Cost(units, 1e6 * cpu / units, 1e3 * size / units))

    def start_crowd(self, job: str, count: int) -> Process:
        root = f"PYTHONPATH={Path(__file__).parents[1]}"
        load = self.running.host.start("env", root, sys.executable, "-m", "bench.crowd", job, count)
        load.wait_until(lambda: "done" in load.output, f"the {job} load failed")
        return load


def _require(found: int, wanted: int, what: str) -> None:
    if found != wanted:
        raise BenchError(f"{found} {what}, where there should be {wanted}")


def _flows(arena: Arena, meter: Meter, setup: Setup, count: int) -> None:
    kind, route = ("handed-off", "kernel") if setup.gateway else ("relayed", "relayed")
    load = Load("held", "hold", ("--count", count, "--seconds", 30), route=route)
    with meter.measuring(f"opening {kind} TCP flows", count):
        holder = meter.running.host.start(*arena.command(meter.running, setup, load))
        holder.wait_until(lambda: "}" in holder.output, "held nothing")
    _require(json.loads(holder.output)["ok"], count, "flows opened")
    with meter.measuring(f"listing {kind} flows", count):
        listed = meter.control.flows()
    _require(sum(flow.address == SITE for flow in listed), count, "flows were listed")
    apps = [f"app:tool{n} -> block" for n in range(int(count / FLOWS_FOR_EACH_APP_RULE))]
    with meter.control.events() as events:
        next(events)
        with meter.measuring(f"new app rules, two for each five open {kind} flows", count):
            applied = meter.control.apply(ReplaceRules([*apps, f"app:{APP} -> direct"]))
            meter.control.flows()
    with meter.measuring(f"then one more rule, for each open {kind} flow", count):
        added = meter.control.apply(AddRule("added.example", "direct"))
    _require(applied.ended_flows + added.ended_flows, 0, "flows were ended")


def _mappings(arena: Arena, meter: Meter, setup: Setup, count: int) -> None:
    with meter.measuring("opening UDP mappings", count):
        meter.start_crowd("udp", count)
    _require(sum(flow.transport == "udp" for flow in meter.control.flows()), count, "mappings")


def _addresses(arena: Arena, meter: Meter, setup: Setup, count: int) -> None:
    with meter.measuring("learning addresses", count):
        meter.start_crowd("learn", count)
    _require(meter.control.status().kernel.bypass_addresses, count, "addresses were learned")


def _rules(arena: Arena, meter: Meter, setup: Setup, count: int) -> None:
    rules = [
        f"{rule.names[0][1] if rule.names else rule.networks[0]} -> {rule.action}"
        for rule in some_rules(count)
    ]
    with meter.measuring("saving and applying rules", count):
        meter.control.apply(ReplaceRules(rules))
    _require(meter.control.status().rules, count, "rules are in use")


_ZONE_SERVER = [f"127.0.0.1:{crowd.ZONE_PORT}"]
_LEARNING = replace(
    GATEWAY,
    default="tunnel",
    first_rules=[f"{crowd.ZONE} -> direct"],
    files={"dns": {"direct": _ZONE_SERVER, "tunnel": [SITE]}},
)
# The rule makes each flow's first packet come to the daemon.
_BY_APP = replace(GATEWAY, first_rules=["app:absent -> block"])
CASES: dict[str, tuple[Callable[[Arena, Meter, Setup, int], None], Setup, int]] = {
    "relayed": (_flows, PLAIN, 500),
    "handed-off": (_flows, _BY_APP, 500),
    "udp": (_mappings, replace(GATEWAY, offload=False), 500),
    "addresses": (_addresses, _LEARNING, 500),
    "rules": (_rules, GATEWAY, 1000),
}


@contextmanager
def _lineup(arena: Arena, setup: Setup, *entrants: contenders.Contender) -> Iterator[list[Running]]:
    result = Result("", "")
    with arena.lineup(result, setup, entrants, []) as lineup:
        if result.problems:
            raise BenchError(result.problems[0])
        yield lineup


def growth(arena: Arena, cases: list[str], scale: float) -> list[str]:
    costs: dict[str, list[Cost]] = {}
    for name in cases:
        measure, setup, ordinary = CASES[name]
        for count in (max(1, round(ordinary * scale)) * times for times in (1, GROWTH)):
            progress(f"{name}: {count:,}")
            with _lineup(arena, setup, TURNOUT) as [running]:
                measure(arena, Meter(running, costs), setup, count)
    return [
        "| work | units | CPU for each, µs | growth | memory for each, kB |",
        "|---|---:|---:|---:|---:|",
        *(
            f"| {work} | {small.units:,} → {large.units:,} "
            f"| {small.microseconds:,.0f} → {large.microseconds:,.0f} "
            f"| {large.microseconds / small.microseconds:.2f}x "
            f"| {small.kilobytes:.1f} → {large.kilobytes:.1f} |"
            for work, (small, large) in costs.items()
        ),
    ]


def stalls(arena: Arena) -> list[str]:
    probe = replace(CONNECTIONS, options=("--parallel", 1, "--pause", 500))
    hung = Load("hung", "rate", ("--name", "hang.example", "--parallel", 1))
    besides = {"nothing": [], "a hung look-up": [hung], "that and a bulk transfer": [hung, STREAM]}
    seconds = arena.options.seconds
    p99: dict[tuple[str, str], list[float]] = {}
    with _lineup(arena, PLAIN, TURNOUT, BARE) as lineup:
        for running in arena.rounds("connect time", lineup):
            for title, loads in besides.items():
                with ExitStack() as exits:
                    for load in loads:
                        if running.process or load is not hung:
                            command = arena.command(running, PLAIN, load, "--seconds", 10)
                            exits.callback(running.host.start(*command).kill)
                    time.sleep(WARM_UP_SECONDS)
                    sample = arena.sample(running, PLAIN, probe, series := Series(), seconds)
                _require(series.failed + series.misrouted, 0, "connections went wrong")
                p99.setdefault((title, str(running.contender)), []).append(sample[P99])

    def cell(title: str, contender: str) -> str:
        busy, idle = (statistics.median(p99[each, contender]) for each in (title, "nothing"))
        return f"{busy:,.0f} ({busy / idle:.1f}x)"

    return [
        "| p99 connect time beside | Turnout, µs | the bare link, µs |",
        "|---|---:|---:|",
        *(f"| {title} | {cell(title, 'turnout')} | {cell(title, 'bare')} |" for title in besides),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "stalls"], default=[*CASES, "stalls"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    arguments = parser.parse_args()
    if sys.platform != "linux" or os.geteuid() != 0:
        parser.error("network namespaces need root on Linux")
    versions = {name: contenders.version_of(name) for name in ("turnout", "bare")}
    try:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder, ExitStack() as exits:
            arena = Arena(Path(folder), Options(3, 1.0, list(versions), versions), exits)
            if cases := [name for name in arguments.only if name in CASES]:
                print(*growth(arena, cases, arguments.scale), "", sep="\n", flush=True)
            if "stalls" in arguments.only:
                print(*stalls(arena), sep="\n")
    except (BenchError, Failure) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
