"""Writes the log from a thread, so that a paused terminal or a full pipe stops no traffic."""

import contextlib
import os
import queue
import threading
from typing import TextIO

MAX_WAITING_LINES = 1000
CLOSING_SECONDS = 2.0


class LogWriter:
    """Stands in for a stream. It uses the descriptor, since a stream's lock would hang the exit."""

    def __init__(self, stream: TextIO) -> None:
        self._descriptor, self._encoding = stream.fileno(), stream.encoding
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._drain, name="log", daemon=True)
        self._thread.start()

    def write(self, line: str) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        self._tell_dropped()
        self._lines.put(line)

    def close(self) -> None:
        self._tell_dropped()
        self._lines.put(None)
        self._thread.join(CLOSING_SECONDS)

    def _tell_dropped(self) -> None:
        if dropped := self._dropped:
            self._dropped = 0
            self._lines.put(f"warning: {dropped} lines are left out, since nothing read them\n")

    def _drain(self) -> None:
        for line in iter(self._lines.get, None):
            rest = line.encode(self._encoding, "backslashreplace")
            with contextlib.suppress(OSError):  # a closed terminal is no reason to stop
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
