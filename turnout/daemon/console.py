"""What the daemon prints, and where its events go."""

import atexit
import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from turnout.control.messages import Status
from turnout.core.addresses import show_endpoint
from turnout.core.log_throttle import Repeats
from turnout.core.text import printable

MAX_WAITING_LINES = 1000
CLOSING_SECONDS = 2.0

_ROOT = logging.getLogger("turnout")

_terminal: "logging.StreamHandler[Any]" = logging.StreamHandler()


class LogWriter:
    """Writes the log from a thread, so that a paused terminal or a full pipe stops no traffic.

    Stands in for a stream. It uses the descriptor, since a stream's lock would hang the exit.
    """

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


class _PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{printable(record.message)}"


class _RecordHandler(logging.Handler):
    def __init__(self, note: Callable[[logging.LogRecord], None]) -> None:
        super().__init__(logging.INFO)
        self._note = note
        self.addFilter(Repeats())

    def emit(self, record: logging.LogRecord) -> None:
        self._note(record)


def log_to_terminal(verbose: bool) -> None:
    _terminal.setFormatter(_PlainFormatter())
    _terminal.addFilter(Repeats())
    logging.getLogger().addHandler(_terminal)
    logging.raiseExceptions = False  # a closed terminal is no reason to stop
    _ROOT.setLevel(logging.DEBUG if verbose else logging.INFO)
    sys.unraisablehook = _report_unraisable


def stop_waiting_for_terminal() -> None:
    """Not before `announce`: no thread may precede confinement, and warnings precede `ready`."""
    if sys.stderr is not None:
        writer = LogWriter(sys.stderr)
        _terminal.setStream(writer)
        atexit.register(writer.close)


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """An asyncio loop that got no descriptors trips over itself when it is collected.

    pyroute2 makes such loops, and the shortage itself has been raised and reported.
    """
    if not (isinstance(event.exc_value, AttributeError) and event.exc_value.name == "_ssock"):
        sys.__unraisablehook__(event)


def log_to_record(note: Callable[[logging.LogRecord], None]) -> None:
    logging.getLogger().addHandler(_RecordHandler(note))


def announce(status: Status, is_new: bool) -> None:
    parts = [f"{each.kind} {show_endpoint(each.address, each.port)}" for each in status.listeners]
    parts += ["gateway on"] if status.gateway else []
    parts += [f"kill switch {status.kill_switch}"] if status.kill_switch != "off" else []
    lines = [f"Wrote a starter configuration to {status.config}"] if is_new else []
    lines.append(f"Turnout is ready: {', '.join(parts) or 'no listeners'}")
    if not status.nodes:
        lines += [
            "",
            "There is no node yet. In another terminal, try:",
            "  turnout node add home 'vless://...'   # a share link from your provider",
            "  turnout st add example.com            # add a rule",
            "  turnout explain example.com           # see where it goes, and why",
        ]
        lines += [
            f"  curl -x socks5h://{show_endpoint(each.address, each.port)} https://example.com"
            for each in status.listeners
            if each.kind in ("socks", "mixed")
        ]
    with contextlib.suppress(OSError):
        print("\n".join(map(printable, lines)), flush=True)
