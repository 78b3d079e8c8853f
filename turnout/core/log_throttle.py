"""Keeps a failure that every query meets from flooding the log."""

import logging
import time
from collections.abc import Hashable
from typing import Final

from turnout.core.text import printable

QUIET_SECONDS: Final = 30.0
MAX_SUBJECTS: Final = 32


class LogThrottle:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._subjects: set[Hashable] = set()
        self._until = 0.0

    def report(self, subject: Hashable, message: str, level: int = logging.WARNING) -> None:
        if time.monotonic() >= self._until:
            self._subjects.clear()
            self._until = time.monotonic() + QUIET_SECONDS
        if subject not in self._subjects and len(self._subjects) < MAX_SUBJECTS:
            self._subjects.add(subject)
            self._log.log(level, "%s", printable(message))
