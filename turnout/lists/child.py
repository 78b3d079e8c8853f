"""Compiles big sources in a process of low priority, which takes its garbage with it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from turnout.lists import cache
from turnout.lists.model import ListError, Loaded
from turnout.lists.source import Identity, Source, compile_source

MAX_SECONDS = 3000  # only against a hang: the biggest list needs minutes on a slow machine
NICENESS = 10

# The parent's module path, and never the current folder.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class _Answer(msgspec.Struct):
    entry: bytes = b""
    error: str = ""
    lacks_category: bool = False


def compile_apart(jobs: dict[Source, Identity], folder: Path) -> dict[Source, Loaded | ListError]:
    """Leaves out what no child could be started for."""
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-c", _PROGRAM, *map(os.path.abspath, sys.path)],
            input=json.dumps(list(jobs.items())).encode(),
            capture_output=True,
            timeout=MAX_SECONDS,
        )
    except OSError:
        return {}
    except subprocess.TimeoutExpired:
        return _all_failed(jobs, f"it took over {MAX_SECONDS} seconds")
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return _all_failed(jobs, last_words or f"the process ended with status {done.returncode}")
    results: dict[Source, Loaded | ListError] = {}
    answers = msgspec.msgpack.decode(done.stdout, type=list[_Answer])
    for (source, identity), answer in zip(jobs.items(), answers, strict=True):
        if answer.error:
            results[source] = ListError(answer.error, answer.lacks_category)
        else:
            is_stored = cache.store(folder, source, identity, answer.entry)
            mapped = cache.fetch(folder, source, identity) if is_stored else None
            results[source] = mapped or cache.decode(answer.entry, identity)
    return results


def _all_failed(jobs: dict[Source, Identity], cause: str) -> dict[Source, Loaded | ListError]:
    return {source: ListError(f"{source.path}: cannot be compiled: {cause}") for source in jobs}


def serve() -> None:
    if sys.platform != "win32":
        os.nice(NICENESS)
    if sys.platform == "linux":
        from turnout.privileges import capabilities_linux, child_linux

        child_linux.confine(capabilities_linux.reading())  # so the parent writes the cache
    jobs = json.load(sys.stdin.buffer)
    answers = [_answer(Source(*source), Identity(*known)) for source, known in jobs]
    sys.stdout.buffer.write(msgspec.msgpack.encode(answers))


def _answer(source: Source, identity: Identity) -> _Answer:
    try:
        return _Answer(cache.encode(compile_source(source), identity))
    except ListError as error:
        return _Answer(error=str(error), lacks_category=error.lacks_category)
