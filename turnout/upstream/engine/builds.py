"""Asks an installed engine for its version, on a thread, and remembers the answer.

An answer belongs to one edition of the engine's file, so a replaced program is asked again.
"""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final, NamedTuple

from turnout.core.errors import Failure
from turnout.engines.common import Version
from turnout.upstream.programs import START_TIMEOUT, environment_for, kill

MAX_OUTPUT_BYTES: Final = 65536


class Build(NamedTuple):
    version: Version | None  # None if it was built without one
    tags: frozenset[str] = frozenset()


class _Question:
    def __init__(self, edition: tuple[int, ...]) -> None:
        self.edition, self.asked_at = edition, time.monotonic()
        self.answered = threading.Event()
        self.build: Build | None = None


class NoAnswerYet(Failure):
    def __init__(self, title: str, question: _Question) -> None:
        super().__init__(f"{title} has not told its version yet")
        self._question = question

    def wait(self, seconds: float) -> bool:
        """Whether the answer comes within `seconds` of the question."""
        left = self._question.asked_at + seconds - time.monotonic()
        return self._question.answered.wait(max(left, 0))


listeners: set[Callable[[], None]] = set()  # called after each answer, on the asking thread
_questions: dict[str, _Question] = {}  # by path
_lock = threading.Lock()


def build_of(title: str, path: str, ask: Callable[[], Build | None]) -> Build | None:
    """What `ask` gave for the file, or None if it failed. Never blocks: raises `NoAnswerYet`."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    edition = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    with _lock:
        question = _questions.get(path)
        if question is None or question.edition != edition:
            question = _Question(edition)
            threading.Thread(target=_answer, args=(question, ask), daemon=True).start()
            _questions[path] = question
    if not question.answered.is_set():
        raise NoAnswerYet(title, question)
    return question.build


def has_failures() -> bool:
    with _lock:
        return any(map(_has_failed, _questions.values()))


def forget_failures() -> None:
    """The cause may have passed: a busy machine, or no descriptors left."""
    with _lock:
        for path in [path for path, question in _questions.items() if _has_failed(question)]:
            del _questions[path]


def output_of(command: list[str], given: bytes = b"", until: re.Pattern[str] | None = None) -> str:
    """Runs a launcher's command to its end, or until it has printed a line that matches."""
    output = ""
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        cwd=os.sep,
        env=environment_for("plain"),
        start_new_session=True,
    ) as process:
        assert process.stdin is not None and process.stdout is not None
        timer = threading.Timer(START_TIMEOUT, kill, [process])
        timer.daemon = True
        try:
            timer.start()
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(given)
            while len(output) < MAX_OUTPUT_BYTES and not (until and until.search(output)):
                if not (data := process.stdout.read(MAX_OUTPUT_BYTES)):
                    break
                output += data.decode(errors="replace")
        finally:
            timer.cancel()
            kill(process)
    return output


def _has_failed(question: _Question) -> bool:
    return question.answered.is_set() and question.build is None


def _answer(question: _Question, ask: Callable[[], Build | None]) -> None:
    try:
        with suppress(OSError):
            question.build = ask()
    finally:
        question.answered.set()
        for listener in list(listeners):
            listener()
