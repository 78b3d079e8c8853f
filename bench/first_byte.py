"""The wait for a site whose name is new, through a node that is far away."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from bench.arena import Arena
from bench.configs import Setup
from bench.contenders import Contender, Running
from bench.network import SITE_NAME, TLS_PORT, VLESS_NODE, BenchError
from bench.results import Result, Sample, Series, Target
from bench.rules import Rule

ROUND_TRIP = 0.08
LOAD, FIRST_BYTE, LOOK_UP = "a new name", "first byte ms", "look-up ms"
_HOSTS = "198.18.0.0/16"
_numbers = count()


def first_byte(arena: Arena, result: Result) -> list[Target]:
    """Gateway, first byte from a new name, through a node 80 ms away"""
    rules = [Rule("direct", names=[("suffix", "direct.example")])]
    real = Setup(rules, "tunnel", gateway=True, vless=True)
    lent = replace(real, stand_ins=True)
    default, ours = Contender("turnout"), Contender("turnout", "stand-ins", lent)
    peer = Contender("sing-box", "tun", lent)
    with _distant_node(arena), arena.lineup(result, real, (default, ours, peer), [LOAD]) as lineup:
        for running in lineup:
            _visit(running, result.series(LOAD, running.contender))
        for running in arena.rounds(LOAD, lineup):
            series = result.series(LOAD, running.contender)
            if sample := _visit(running, series):
                series.samples.append(sample)

    def ratio(contender: Contender) -> float | None:
        own, other = (result.figure(LOAD, FIRST_BYTE, str(each)) for each in (contender, peer))
        return own / other if own and other else None

    return [
        Target("with stand-ins, to sing-box's with fake addresses", ratio(ours), "≤", 1.1),
        Target("with real addresses, to the same", ratio(default), "≤", None),
    ]


@contextmanager
def _distant_node(arena: Arena) -> Iterator[None]:
    """The whole round trip is spent on the way back. The sites are next to the node."""
    script = Path(__file__).with_name("delay.py")
    delay = arena.internet.start(sys.executable, script, VLESS_NODE, _HOSTS, ROUND_TRIP)
    delay.wait_until(lambda: "ready" in delay.output, "cannot delay the node")
    try:
        yield
    finally:
        delay.finish()


def _visit(running: Running, series: Series) -> Sample | None:
    script, name = Path(__file__).with_name("visit.py"), f"new{next(_numbers)}.{SITE_NAME}"
    report = json.loads(running.host.run(sys.executable, script, name, TLS_PORT))
    failed, ok = "error" in report, report.get("seen") == VLESS_NODE
    series.count(report | {"ok": ok, "failed": failed, "misrouted": not (ok or failed)})
    if not ok:
        return None
    if report["first_byte"] < ROUND_TRIP:
        raise BenchError("the node's packets were not delayed")
    return {FIRST_BYTE: report["first_byte"] * 1e3, LOOK_UP: report["look_up"] * 1e3}
