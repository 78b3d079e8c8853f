"""Keeps messages that traffic can repeat from flooding the log."""

import logging
import time
from collections.abc import Hashable
from typing import Final

from turnout.core.text import printable

QUIET_SECONDS: Final = 30.0
MAX_SUBJECTS: Final = 32
MAX_REPEATS: Final = 40  # from one place in the code
WINDOW_SECONDS: Final = 60.0
_LAST: Final = " (more like this are left out for up to a minute)"


class LogThrottle:
    """Logs each subject once in `seconds`, and at most `limit` subjects in that time.

    With `renews`, each repeat starts the subject's time again, so it is logged once while it lasts.
    """

    def __init__(
        self,
        log: logging.Logger,
        seconds: float = QUIET_SECONDS,
        limit: int = MAX_SUBJECTS,
        *,
        renews: bool = False,
    ) -> None:
        self._log, self._seconds, self._limit, self._renews = log, seconds, limit, renews
        self._until: dict[Hashable, float] = {}
        self._next_expiry = 0.0  # no subject expires before this

    def report(self, subject: Hashable, message: str, level: int = logging.WARNING) -> None:
        if self._admit(subject):
            self._log.log(level, "%s", printable(message), stacklevel=2)

    def warn(self, message: str) -> None:
        """Reports a message that is its own subject."""
        if self._admit(message):
            self._log.warning("%s", printable(message), stacklevel=2)

    def subjects(self) -> list[Hashable]:
        """Those whose time is not over, oldest first."""
        self._expire(time.monotonic())
        return list(self._until)

    def _admit(self, subject: Hashable) -> bool:
        self._expire(now := time.monotonic())
        is_known = subject in self._until
        is_admitted = not is_known and len(self._until) < self._limit
        if is_admitted or (is_known and self._renews):
            self._until[subject] = now + self._seconds
        return is_admitted

    def _expire(self, now: float) -> None:
        if now >= self._next_expiry:
            self._until = {each: end for each, end in self._until.items() if end > now}
            self._next_expiry = min(self._until.values(), default=now + self._seconds)


class Repeats(logging.Filter):
    """Limits the warnings from each place in the code. Each handler needs its own."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], tuple[float, int]] = {}  # its end, and the count

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        place, now = (record.pathname, record.lineno), time.monotonic()
        end, count = self._windows.get(place, (now, 0))
        end, count = (end, count + 1) if now < end else (now + WINDOW_SECONDS, 1)
        self._windows[place] = end, count
        if count == MAX_REPEATS and not (text := record.getMessage()).endswith(_LAST):
            record.msg, record.args = text + _LAST, ()
        return count <= MAX_REPEATS
