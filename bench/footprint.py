"""The scenarios that hold Turnout to a budget of time or memory. Each returns its targets."""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random
from subprocess import run
from threading import Event

from bench import contenders, usage
from bench.arena import WARM_UP_SECONDS, Arena, Load
from bench.configs import Setup
from bench.contenders import Contender, Running
from bench.network import SITE_NAME, BenchError
from bench.results import CPU_SHARE, MEMORY, P50, P99, Result, Target
from bench.rules import some_names, some_networks, some_rules, write_geoip, write_geosite
from bench.traffic import (
    CONTROL_RULE,
    NAMED,
    PEERS,
    PROXIES,
    SING_BOX,
    STREAM,
    TURNOUT,
    XRAY,
)
from turnout.config.edits import AddRule, EditRequest, RemoveRule

IDLE_CONNECTIONS = 5000
MILLISECONDS = "ms"
_DEAD_PEER, _NOBODY = "192.0.2.77", "198.18.255.254"


def decision(arena: Arena, result: Result) -> list[Target]:
    """One decision: 1,000,000 names, 200,000 prefixes, 10,000 rules"""
    command = [sys.executable, "-m", "bench.decisions", "--json", "--large"]
    done = run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if done.returncode:
        raise BenchError(done.stderr.strip())
    figures = json.loads(done.stdout)
    sample = {label: value for label, value in figures.items() if label.endswith(("ns", "MB"))}
    result.series("decisions", TURNOUT).samples.append(sample)
    slowest = max(
        sample[f"{case}, ns"] for case in ("name and address", "name only", "address only")
    )
    return [
        Target("mean, for the slowest kind of flow", slowest, "≤", 1000, " ns"),
        Target("the names' index", sample["the million names, MB"], "≤", 60, " MB"),
    ]


def _big_list(arena: Arena) -> Path:
    path = arena.folder / "big.txt"
    path.write_text("\n".join(some_names(Random(2), 100_000)) + "\n")
    return path


def _geodata(arena: Arena) -> dict[str, str]:
    """The user's files, or ones as large as v2fly's `dlc.dat` and its `geoip:cn`."""
    random = Random(3)
    sizes = {f"category{number}": 68 for number in range(1500)} | {"cn": 6500}
    sites = {
        code: [("suffix", name) for name in some_names(random, size)]
        for code, size in sizes.items()
    }
    geosite = arena.options.geosite or write_geosite(arena.folder / "geosite.dat", sites)
    networks = {"cn": some_networks(random, 15_000)}
    geoip = arena.options.geoip or write_geoip(arena.folder / "geoip.dat", networks)
    return {"geosite": str(geosite), "geoip": str(geoip)}


def start(arena: Arena, result: Result) -> list[Target]:
    """Start to ready, and one edit"""
    setup = Setup(
        [*some_rules(96), CONTROL_RULE],
        vless=bool(arena.options.versions["xray"]),
        first_rules=["list:big -> block", "geosite:cn -> direct", "geoip:cn -> direct"],
        files=_geodata(arena) | {"lists": {"big": str(_big_list(arena))}},
    )
    with arena.lineup(result, setup, [TURNOUT], ["start", "edit"]) as lineup:
        for running in arena.rounds("edit", lineup):
            for edit in (AddRule("added.example", "block"), RemoveRule("added.example")):
                began = time.perf_counter()
                running.control.edit(EditRequest([edit]))
                result.series("edit", TURNOUT).samples.append({MILLISECONDS: _since(began)})
        for running in arena.rounds("start", lineup):
            running.process.finish(interrupt=True)
            began = time.perf_counter()
            config = running.host.folder / "config.yaml"
            running.process = contenders.run_turnout(running.host, config)
            running.wait()
            sample = {MILLISECONDS: _since(began)}
            arena.check_control(running, setup)
            sample[MEMORY] = usage.megabytes(running.process.pid, children=False)
            result.series("start", TURNOUT).samples.append(sample)
    return [
        Target("start, lists cached", result.figure("start", MILLISECONDS), "≤", 1000, " ms"),
        Target("one edit among 100 rules", result.figure("edit", MILLISECONDS), "≤", 100, " ms"),
    ]


def _since(began: float) -> float:
    return (time.perf_counter() - began) * 1000


def memory(arena: Arena, result: Result) -> list[Target]:
    """Memory"""
    setup = Setup([*some_rules(99), CONTROL_RULE])
    held = Load(f"{IDLE_CONNECTIONS:,} idle connections", "hold", ("--count", IDLE_CONNECTIONS))
    added, each = "MB added", "descriptors each"
    with arena.lineup(result, setup, [TURNOUT, SING_BOX, XRAY], ["idle", held.title]) as lineup:
        # Once only: a second round would reuse the memory of the first.
        for running in lineup:
            pid = running.process.pid
            size, descriptors = usage.megabytes(pid), usage.descriptors(pid)
            result.series("idle", running.contender).samples.append({MEMORY: size})
            holder = running.host.start(*arena.command(running, setup, held, "--seconds", 5))
            holder.wait_until(lambda holder=holder: "}" in holder.output, "held nothing")
            time.sleep(0.2)
            sample = {added: usage.megabytes(pid) - size}
            descriptors = usage.descriptors(pid) - descriptors
            holder.finish()
            running.process.kill()
            series = result.series(held.title, running.contender)
            series.count(json.loads(holder.output.splitlines()[-1]))
            # Rounded, since a few descriptors come and go whatever the number of connections.
            series.samples.append(sample | {each: round(descriptors / max(series.ok, 1), 1)})
    gateway = "idle, with the gateway and the kill switch"
    with arena.lineup(result, replace(setup, gateway=True), [TURNOUT], [gateway]) as lineup:
        for running in lineup:
            size = usage.megabytes(running.process.pid)
            result.series(gateway, TURNOUT).samples.append({MEMORY: size})
    return [
        Target("idle", result.figure("idle", MEMORY), "≤", 60, " MB"),
        Target(gateway, result.figure(gateway, MEMORY), "≤", 60, " MB"),
        Target(f"{held.title} add", result.figure(held.title, added), "≤", 15, " MB"),
        Target("descriptors for each", result.figure(held.title, each), "≤", 2, ""),
    ]


def latency(arena: Arena, result: Result) -> list[Target]:
    """Connect time beside a bulk transfer, and beside a hung DNS query and a reload too"""
    big = _big_list(arena)
    files = {"lists": {"big": str(big)}}
    setup = Setup([CONTROL_RULE], first_rules=["list:big -> block"], files=files)
    probe = replace(NAMED, options=("--name", SITE_NAME, "--parallel", 1, "--pause", 500))
    seconds = 2 * arena.options.seconds  # a 99th percentile needs many samples

    def measure(running: Running, load: str) -> None:
        series = result.series(load, running.contender)
        sample = arena.sample(running, setup, probe, series, seconds)
        series.samples.append({metric: sample[metric] for metric in (P99, P50)})

    with arena.lineup(result, setup, PROXIES, ["idle", "bulk"]) as lineup:
        for running in arena.rounds("idle, then busy", lineup):
            measure(running, "idle")
            with _downloading(arena, running, setup, seconds, result):
                measure(running, "bulk")
            if running.contender == TURNOUT:
                with (
                    _downloading(arena, running, setup, seconds, result),
                    _reloading(arena, running, setup, big, seconds),
                ):
                    measure(running, "bulk and reloads")
    ratio = result.ratio("bulk", P99, *PEERS)
    return [
        Target("p99 beside a transfer, to the best peer's", ratio, "≤", 1),
        Target("p99 beside reloads too", result.figure("bulk and reloads", P99), "≤", None, " µs"),
    ]


@contextmanager
def _downloading(
    arena: Arena, running: Running, setup: Setup, seconds: float, result: Result
) -> Iterator[None]:
    lasting = ("--seconds", seconds + 2 * WARM_UP_SECONDS)
    bulk = running.host.start(*arena.command(running, setup, STREAM, *lasting))
    time.sleep(WARM_UP_SECONDS)
    yield
    bulk.finish()
    result.series("bulk", running.contender).count(json.loads(bulk.output))


@contextmanager
def _reloading(
    arena: Arena, running: Running, setup: Setup, big: Path, seconds: float
) -> Iterator[None]:
    done = Event()

    def reload_until_done() -> None:
        while not done.is_set():
            with big.open("a") as file:  # a changed list has to be compiled again
                file.write(f"n{time.monotonic_ns()}.example\n")
            running.control.reload()

    hung = Load("hung", "dns", ("--name", "hang.example", "--parallel", 1))
    command = arena.command(running, setup, hung, "--seconds", seconds + WARM_UP_SECONDS)
    with ThreadPoolExecutor(1) as threads, ExitStack() as exits:
        exits.callback(running.host.start(*command).kill)
        exits.callback(threads.submit(reload_until_done).result)
        exits.callback(done.set)
        yield


def torrent(arena: Arena, result: Result) -> list[Target]:
    """A client that dials 100 dead peers a second"""
    seconds = 50 * arena.options.seconds
    program = Path(sys.executable).resolve().name
    setups = {
        rule: Setup([], "tunnel", gateway=True, first_rules=[f"{app} port:10000-60000 -> direct"])
        for rule, app in (("port rule", ""), ("app rule", f"app:{program}"))
    }
    targets = []
    for title, spread in (("one time-out", 0), ("mixed time-outs", seconds / 4)):
        for rule, setup in setups.items():
            contender = Contender("turnout", rule)
            with arena.lineup(result, setup, [contender], [title]) as lineup:
                for running in lineup:
                    pid, script = running.process.pid, Path(__file__).with_name("torrent.py")
                    before = usage.cpu_seconds(pid)
                    # No host has this MAC, so the SYNs go unanswered.
                    running.host.ip(f"neighbour add {_NOBODY} lladdr 02:00:00:00:00:01 dev eth0")
                    running.host.ip(f"route add {_DEAD_PEER} via {_NOBODY} dev eth0 onlink")
                    running.host.run(
                        sys.executable, script, _DEAD_PEER, 100, seconds, seconds / 3, spread
                    )
                    share = 100 * (usage.cpu_seconds(pid) - before) / seconds
                    result.series(title, contender).samples.append({CPU_SHARE: share})
        costs = [result.series(title, Contender("turnout", rule)).samples for rule in setups]
        ratio = costs[1][0][CPU_SHARE] / costs[0][0][CPU_SHARE] if all(costs) else None
        targets.append(Target(f"{title}: CPU by an app rule, to a port rule's", ratio, "≤", 3))
    return targets
