"""Stops an input that takes too long, and tells where an exception came from."""

import re
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Slow(BaseException):
    """No handler in the product can swallow it."""


def _interrupt(*_: object) -> None:
    raise Slow


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    if signal.getsignal(signal.SIGPROF) is not _interrupt:
        signal.signal(signal.SIGPROF, _interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def place_of(error: BaseException) -> str:
    """The innermost line of the product or a target, as `file-line`."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [f for f in frames if re.search(r"(^|/)(turnout|fuzz/targets)/", f.filename)]
    last = (ours or frames)[-1]
    return f"{Path(last.filename).stem}-{last.lineno}"
