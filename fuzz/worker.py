"""One libFuzzer process: `python -m fuzz.worker TARGET FOLDER SECONDS [libFuzzer's arguments]`.

An exception or a slow input is saved and the run goes on. A sanitizer's report ends the process.
"""

import importlib
import json
import logging
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import atheris

from fuzz.slowness import Slow, cpu_limit, place_of
from fuzz.targets import UNFOLLOWED

SLOW_SECONDS = 3  # of CPU for one input, which instrumentation makes some twenty times dearer


class Watch:
    def __init__(self, target: ModuleType, folder: Path, seconds: float) -> None:
        self._target, self._folder, self._seconds = target, folder, seconds
        self._started = time.process_time()  # importing and instrumenting do not count
        self._noted = 0.0
        self._executions = 0

    def run(self, data: bytes) -> None:
        try:
            with cpu_limit(SLOW_SECONDS):
                self._target.run(data)
        except (Exception, Slow) as error:
            self._keep(data, error)
        self._executions += 1
        spent = time.process_time() - self._started
        if spent - self._noted >= 1:
            self._noted = spent
            (self._folder / "progress.json").write_text(json.dumps([spent, self._executions]))
            if spent >= self._seconds:
                os.kill(os.getpid(), signal.SIGTERM)  # libFuzzer's way to end early

    def _keep(self, data: bytes, error: BaseException) -> None:
        """Keeps the shortest input for each kind of exception at each place."""
        path = self._folder / "findings" / f"{type(error).__name__}-{place_of(error)}"
        if not path.exists() or len(data) < path.stat().st_size:
            path.write_bytes(data)
            report = "".join(traceback.format_exception(error))
            path.with_suffix(".txt").write_text(report, errors="backslashreplace")


def _dictionary(words: list[bytes]) -> str:
    return "".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in words)


def _unfollowed(name: str) -> list[str]:
    files = (f for package in UNFOLLOWED.get(name, ()) for f in Path(package).rglob("*.py"))
    return [".".join(file.with_suffix("").parts) for file in files]


def main() -> None:
    name, folder, seconds, *arguments = sys.argv[1:]
    home = Path(folder)
    logging.disable()
    with atheris.instrument_imports(include=["turnout", "h11"], exclude=_unfollowed(name)):
        target = importlib.import_module(f"fuzz.targets.{name}")
        for seed in target.seeds():  # so that what the product imports on first use is followed too
            with suppress(Exception):  # the run itself reports it
                target.run(seed)
    for number, seed in enumerate(target.seeds()):
        (home / "corpus" / f"seed-{number}").write_bytes(seed)
    (home / "dictionary").write_text(_dictionary(target.WORDS))
    options = [f"-dict={home}/dictionary", f"-max_len={target.MAX_LENGTH}"]
    atheris.Setup([sys.argv[0], *options, *arguments], Watch(target, home, float(seconds)).run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
