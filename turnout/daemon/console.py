"""What the daemon prints, and where its events go."""

import atexit
import contextlib
import logging
import sys
from collections.abc import Callable
from typing import Any

from turnout.control.messages import Status
from turnout.core.addresses import show_endpoint
from turnout.core.text import printable
from turnout.daemon.log_limit import Repeats
from turnout.daemon.log_writer import LogWriter

_ROOT = logging.getLogger("turnout")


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


_terminal: "logging.StreamHandler[Any]" = logging.StreamHandler()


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
            if each.kind == "socks"
        ]
    with contextlib.suppress(OSError):
        print("\n".join(map(printable, lines)), flush=True)
