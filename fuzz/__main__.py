"""Fuzzes each target for so many minutes of CPU, going on from earlier runs, and reports."""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz import building, campaign
from fuzz.targets import NAMES

ROOT = Path(__file__).parent.parent


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--minutes", type=float, default=10, help="in all, for each (default: 10)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="targets at a time")
    parser.add_argument("--work", type=Path, default=ROOT / "build/fuzz", help="for the results")
    parser.add_argument("--seeds", type=Path, action="append", default=[], help="more inputs")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(NAMES):
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    return arguments


def _leave_the_network() -> None:
    """Starts again in an empty network namespace."""
    if any(Path("/proc/net", table).read_text() for table in ("fib_trie", "if_inet6")):
        rights = [] if os.geteuid() == 0 else ["--map-current-user"]
        os.execvp("unshare", ["unshare", "--net", *rights, *sys.orig_argv])


def main() -> int:
    arguments = _arguments()
    _leave_the_network()
    os.nice(19)
    names, work = arguments.targets or NAMES, arguments.work.resolve()
    goal, seeds = 60 * arguments.minutes, [path.resolve() for path in arguments.seeds]
    work.mkdir(parents=True, exist_ok=True)
    stuck = []
    wanting = [
        name
        for name in names
        if campaign.settle(work / name).seconds < goal or campaign.findings(work / name)
    ]
    if wanting:
        with tempfile.TemporaryDirectory(prefix="tree-", dir=work) as tree:
            building.snapshot(ROOT, Path(tree), work / "built", arguments.jobs)
            with ThreadPoolExecutor(arguments.jobs) as pool:
                runs = [
                    pool.submit(campaign.fuzz, name, Path(tree), work / name, goal, seeds)
                    for name in wanting
                ]
            stuck = [error for run in runs if (error := run.exception())]
    print("| target | CPU minutes | executions | edges | findings |\n|---|--:|--:|--:|--:|")
    found = []
    for name in names:
        totals, own = campaign.Totals.read(work / name), campaign.findings(work / name)
        figures = f"{totals.seconds / 60:.1f} | {totals.executions:,} | {totals.edges:,}"
        print(f"| {name} | {figures} | {len(own)} |")
        found += own
    for problem in (*stuck, *found):
        print(problem, file=sys.stderr)
    return 1 if stuck or found else 0


if __name__ == "__main__":
    sys.exit(main())
