"""Keeps a warning that traffic can repeat from filling the log."""

import logging
import time
from dataclasses import dataclass

MAX_REPEATS = 40  # from one place in the code
WINDOW_SECONDS = 60.0
_LAST = " (more like this are left out for up to a minute)"


@dataclass(slots=True)
class _Window:
    ends: float
    count: int = 0


class Repeats(logging.Filter):
    """One for each handler."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], _Window] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        place, now = (record.pathname, record.lineno), time.monotonic()
        window = self._windows.get(place)
        if window is None or window.ends < now:
            window = self._windows[place] = _Window(now + WINDOW_SECONDS)
        window.count += 1
        if window.count == MAX_REPEATS and not (text := record.getMessage()).endswith(_LAST):
            record.msg, record.args = text + _LAST, ()
        return window.count <= MAX_REPEATS
