"""Runs one target until its CPU time, over all runs so far, reaches a goal."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from dataclasses import asdict, dataclass
from pathlib import Path

MAX_FALSE_STARTS = 3
MAX_CRASHES = 10  # one shallow fault would end every process before any time had counted

_HANG = "-timeout=300"  # by the clock, for native code, which the worker's timer cannot interrupt
_FATAL = ("crash-", "timeout-", "oom-")  # libFuzzer's names for inputs that ended the process
_RUNTIME = f"{sysconfig.get_path('platlib')}/asan_with_fuzzer.so"  # from atheris
_ASAN = "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0:quarantine_size_mb=16"


class Stuck(Exception):
    """The target cannot go on until something is mended."""


@dataclass
class Totals:
    seconds: float = 0
    executions: int = 0
    edges: int = 0

    @classmethod
    def read(cls, folder: Path) -> "Totals":
        path = folder / "totals.json"
        return cls(**json.loads(path.read_text())) if path.exists() else cls()


def findings(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("findings/*") if path.suffix != ".txt")


def fuzz(name: str, tree: Path, folder: Path, goal: float, seeds: list[Path]) -> None:
    for part in ("corpus", "findings", "tmp"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    _retry(name, tree, folder)
    false_starts = crashes = 0
    while (totals := settle(folder)).seconds < goal:
        arguments = [f"-artifact_prefix={folder}/findings/", _HANG]
        arguments += ["-report_slow_units=3600", str(folder / "corpus"), *map(str, seeds)]
        _work(tree, folder, [name, str(folder), str(goal - totals.seconds), *arguments])
        log = (folder / "log").read_text(errors="replace")
        if crashed := re.search(r"Test unit written to (\S+)", log):
            Path(crashed[1] + ".txt").write_text(log[-50_000:])
            if (crashes := crashes + 1) == MAX_CRASHES:
                raise Stuck(f"{name} was stopped after {MAX_CRASHES} crashes")
        false_starts = 0 if "INITED" in log else false_starts + 1
        if false_starts == MAX_FALSE_STARTS:
            raise Stuck(f"{name} does not start; see {folder}/log")


def _retry(name: str, tree: Path, folder: Path) -> None:
    """A finding that has been mended joins the corpus. The others stay, or are saved again."""
    raised = []
    for path in findings(folder):
        if path.name.startswith(_FATAL):
            if _work(tree, folder, [name, str(folder), "inf", _HANG, str(path)]):
                continue
        else:
            raised.append(path.name)
        path.with_suffix(".txt").unlink(missing_ok=True)
        path.replace(folder / "corpus" / path.name)
    if raised:
        _work(tree, folder, [name, str(folder), "inf", *(f"{folder}/corpus/{n}" for n in raised)])
    (folder / "progress.json").unlink(missing_ok=True)


def _work(tree: Path, folder: Path, arguments: list[str]) -> int:
    environment = os.environ | {
        "LD_PRELOAD": _RUNTIME,
        "ASAN_OPTIONS": _ASAN,
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "PYTHONMALLOC": "malloc",  # Python's own pools would hide an object's bounds
        "PYTHONPATH": str(tree),
        "HOME": str(folder / "tmp"),
        "TMPDIR": str(folder / "tmp"),
    }
    command = [sys.executable, "-m", "fuzz.worker", *arguments]
    with open(folder / "log", "wb") as log:
        return subprocess.call(command, cwd=tree, env=environment, stdout=log, stderr=log)


def settle(folder: Path) -> Totals:
    """Adds the last process's work to the totals, even if that run was interrupted."""
    totals, progress = Totals.read(folder), folder / "progress.json"
    if progress.exists():
        seconds, executions = json.loads(progress.read_text() or "[0, 0]")
        totals.seconds += seconds
        totals.executions += executions
        if edges := re.findall(rb" cov: (\d+)", (folder / "log").read_bytes()):
            totals.edges = int(edges[-1])
        progress.unlink()
        (folder / "totals.json").write_text(json.dumps(asdict(totals)))
    return totals
