"""Compares Turnout with sing-box, Xray, dnsmasq and the bare link, on a private network."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench import chart, commands, first_byte, footprint, report, traffic
from bench.arena import Arena, Options, progress
from bench.contenders import PROGRAMS, version_of
from bench.network import BenchError, find
from bench.own_rules import own_rules
from bench.results import Result
from turnout.core.errors import BadInput, Failure
from turnout.core.text import printable
from turnout.lists.geodata import load_geoip, load_geosite
from turnout.lists.model import ListError

SCENARIOS = {
    scenario.__name__.replace("_", "-"): scenario
    for scenario in (
        *(traffic.socks_names, traffic.connect_names, traffic.vless, traffic.gateway_vless),
        *(traffic.socks_rate, traffic.socks_rules, traffic.socks_bulk),
        *(traffic.gateway_bypass, traffic.gateway_hello, traffic.gateway_app),
        *(traffic.gateway_sniff, traffic.portable, traffic.dns),
        *(footprint.decision, footprint.start, footprint.memory, footprint.latency),
        footprint.torrent,
        commands.commands,
        first_byte.first_byte,
    )
}
TOOLS = ("cc", "ip", "nft", "mount", "nsenter", "setpriv", "unshare")
FULL, QUICK = (5, 0.4), (3, 0.15)  # rounds, and the seconds of each
MAX_ROUNDS, MAX_SECONDS = 100, 30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="scenarios:\n" + "\n".join(f"  {n:<16}{s.__doc__}" for n, s in SCENARIOS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def add_file(option: str, purpose: str, **more: object) -> None:
        add(option, type=lambda text: Path(text).absolute(), metavar="FILE", help=purpose, **more)

    add = parser.add_argument
    add("--quick", action="store_true", help="fewer and shorter rounds")
    add("--only", nargs="+", choices=SCENARIOS, metavar="SCENARIO", help="see below")
    add("--contenders", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    add("--rounds", type=int, metavar="N", help="how often each contender is measured")
    add("--seconds", type=float, metavar="S", help="how long each time")
    add_file("--config", "socks-rules takes its rules from this configuration")
    add_file("--list", "and from this list; may be repeated", action="append", default=[])
    add_file("--geosite", "a real file for the start scenario")
    add_file("--geoip", "likewise")
    add_file("--json", "write every sample here")
    add_file("--chart", "write an SVG chart here")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add_file("--profile", "record Turnout with py-spy: .svg, .json (speedscope) or folded stacks")
    arguments = parser.parse_args()

    rounds, seconds = QUICK if arguments.quick else FULL
    arguments.rounds = rounds if arguments.rounds is None else arguments.rounds
    arguments.seconds = seconds if arguments.seconds is None else arguments.seconds
    if not (1 <= arguments.rounds <= MAX_ROUNDS and 0.01 <= arguments.seconds <= MAX_SECONDS):
        parser.error(f"--rounds goes from 1 to {MAX_ROUNDS}, --seconds from 0.01 to {MAX_SECONDS}")
    if arguments.profile and len(arguments.only or ()) != 1:
        parser.error("--profile records one scenario: name it with --only")
    for path in filter(None, (arguments.json, arguments.chart, arguments.profile)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"{printable(str(path))}: cannot be written")
    return arguments


def prepare(arguments: argparse.Namespace) -> Options:
    has_rules = arguments.config or arguments.list
    rules = own_rules(arguments.config, arguments.list) if has_rules else None
    for path, load in ((arguments.geosite, load_geosite), (arguments.geoip, load_geoip)):
        if path:
            load(path, "cn")
    if sys.platform != "linux" or os.geteuid() != 0:
        raise BenchError("network namespaces need root on Linux: sudo make bench")
    tools = [*TOOLS, "py-spy"] if arguments.profile else TOOLS
    if missing := [tool for tool in tools if not find(tool)]:
        raise BenchError(f"not installed: {', '.join(missing)}")
    versions = {program: version_of(program) for program in PROGRAMS}
    files = arguments.geosite, arguments.geoip, arguments.profile
    return Options(
        arguments.rounds, arguments.seconds, arguments.contenders, versions, rules, *files
    )


def run_scenario(arena: Arena, name: str) -> Result:
    result = Result(name, SCENARIOS[name].__doc__)
    try:
        result.targets = SCENARIOS[name](arena, result)
    except (BenchError, Failure, BadInput, OSError, subprocess.TimeoutExpired) as error:
        result.problems.append(str(error))
    for load, contenders in result.loads.items():
        for contender, series in contenders.items():
            if series.misrouted or (contender == "turnout" and series.samples and not series.sound):
                result.problems.append(f"{contender}, {load}: {series.note}")
    result.problems = [printable(problem) for problem in result.problems]
    return result


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names, results = list(dict.fromkeys(arguments.only or SCENARIOS)), []
    try:
        options = prepare(arguments)
        with tempfile.TemporaryDirectory(prefix="bench-") as folder, ExitStack() as exits:
            arena = Arena(Path(folder), options, exits)
            for name in names:
                progress(f"[{len(results) + 1}/{len(names)}] {name}")
                results.append(run_scenario(arena, name))
    except (BenchError, BadInput, Failure, ListError, OSError) as error:
        progress(f"bench: {printable(str(error))}")
        return 2
    except KeyboardInterrupt:
        progress("bench: interrupted")
        if not results:
            return 130
    print(report.as_text(results, options, arguments.markdown))
    if arguments.json:
        arguments.json.write_text(json.dumps(report.as_json(results, options), indent=1) + "\n")
    if arguments.chart:
        arguments.chart.write_text(chart.as_svg(results, report.conditions(options)), "utf-8")
    return 130 if len(results) < len(names) else int(any(result.problems for result in results))


if __name__ == "__main__":
    sys.exit(main())
