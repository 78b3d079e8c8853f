"""`python -m soak`, as root on Linux. Exits with 1 if anything that must hold did not."""

import argparse
import asyncio
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
from pathlib import Path

import pytest

from soak.faults import KINDS
from soak.findings import Findings, say
from soak.flood import Flood
from soak.leg import Leg, schedule
from soak.stage import Stage, keep_mounts_private
from tests.lab.network import open_lab

LEGS = {
    f"{switch}-{'offload' if offload else 'portable'}": (switch, offload)
    for switch, offload in itertools.product(("on", "lockdown"), (True, False))
}


def read_options():
    parser = argparse.ArgumentParser(prog="python -m soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the faults and their order")
    parser.add_argument("--faults", type=int, default=512, help="shared among the legs")
    parser.add_argument("--flows", type=int, default=1_000_000)
    parser.add_argument("--legs", nargs="+", choices=LEGS, default=list(LEGS), metavar="LEG")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, metavar="KIND")
    parser.add_argument("--brief", action="store_true", help="no long faults and no long waits")
    parser.add_argument("--recovery", type=float, default=5, help="the seconds that it may take")
    parser.add_argument("--minutes", type=float, default=60, help="give up after this long")
    parser.add_argument("--logs", type=Path, help="the folder for the daemon's output")
    return parser.parse_args()


def run_legs(options, findings):
    recoveries = []
    for name in options.legs:
        say(f"leg {name}")
        findings.begin("setting up")
        dice = random.Random(f"{options.seed} {name}")
        rounds = schedule(dice, -(-options.faults // len(options.legs)), options.kinds)
        with open_lab() as lab:
            stage = Stage(lab, *LEGS[name], options.logs / f"{name}.log", findings, with_apps=True)
            leg = Leg(stage, dice, options.brief, options.recovery)
            asyncio.run(leg.run(rounds))
        recoveries += leg.recoveries
    print(f"\n{'fault':<18}{'count':>6}{'median s':>10}{'worst s':>9}")
    for kind in (*options.kinds, "overlapping", "all"):
        times = [
            seconds
            for kinds, seconds in recoveries
            if kind in (*kinds, "all", "overlapping" if len(kinds) > 1 else None)
        ]
        if times:
            print(f"{kind:<18}{len(times):>6}{statistics.median(times):>10.2f}{max(times):>9.2f}")


def main():
    options = read_options()
    if sys.platform != "linux" or os.geteuid() != 0:
        sys.exit("soak: it needs root on Linux, for network namespaces")
    keep_mounts_private()
    options.logs = options.logs or Path(tempfile.mkdtemp(prefix="turnout-soak-"))
    options.logs.mkdir(parents=True, exist_ok=True)
    for number, why in ((signal.SIGALRM, "its time is up"), (signal.SIGTERM, "stopped")):
        signal.signal(number, lambda *_, why=why: sys.exit(f"soak: {why}"))
    signal.alarm(round(options.minutes * 60))
    say(f"seed {options.seed}; the daemon's output is in {options.logs}")
    findings = Findings()
    try:
        if options.faults:
            run_legs(options, findings)
        if options.flows:
            with open_lab() as lab:
                stage = Stage(lab, "on", True, options.logs / "flood.log", findings)
                asyncio.run(Flood(stage, options.brief).run(options.flows))
    except (pytest.skip.Exception, pytest.fail.Exception) as error:  # how the lab complains
        sys.exit(f"soak: {error}")
    print()
    for what, count in sorted(findings.counts.items()):
        print(f"{what:<28}{count:>14,}")
    sys.exit(f"FAILED: {dict(findings.failures)}" if findings.failures else print("passed"))


if __name__ == "__main__":
    main()
