"""Everything that commands print. Text passes through `printable`, and JSON is ASCII."""

import io
import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from turnout.control.messages import NodeStatus
from turnout.core.text import printable
from turnout.ui.cli.node_rows import NO_VPN, label

MAX_COLUMN_WIDTH = 60  # a longer cell pushes only its own row out of line

_FLAGS = {"or replace it": "--force", "Give an address.": "--ip", "Name an app.": "--app"}
_SUDO_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def prepare_streams() -> None:
    """Copes with streams that were closed at the start, and with a locale that is not UTF-8."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(line: str = "") -> None:
    sys.stdout.write(printable(line) + "\n")


def say_json(message: object) -> None:
    sys.stdout.write(json.dumps(msgspec.to_builtins(message)) + "\n")


def hint(line: str) -> None:
    sys.stderr.write(printable(line) + "\n")


def warn(*warnings: str) -> None:
    for warning in warnings:
        hint(f"warning: {warning}")


def error(message: str) -> None:
    """A configuration's error has a line for each problem."""
    for line in message.split("\n"):
        hint(f"error: {line}")


def table(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), MAX_COLUMN_WIDTH) for column in zip(*cells, strict=True)]
    for row in cells:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        say(indent + line.rstrip())


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def route(action: str, node: str | None) -> str:
    return f"{action} ({node or 'no node'})" if action == "tunnel" else action


def policy(enabled: bool, mode: str) -> str:
    if not enabled:
        return "disabled: rules are ignored, and all but private destinations take the tunnel"
    unmatched = "takes the tunnel" if mode == "exclusive" else "goes direct"
    return f"{mode}: what no rule matches {unmatched}"


def node_state(node: NodeStatus, nodes: Mapping[str, NodeStatus]) -> str:
    if (end := node.health) in NO_VPN:
        return NO_VPN[end] + ("" if end == node.member else f", by way of {node.member}")
    state: str = "not tried yet" if node.health == "untried" else node.health
    state += f", using {label(node.member, nodes)}" if node.member else ""
    state += "" if node.latency_ms is None else f", {latency(node.latency_ms)}"
    return f"{state} ({node.problem})" if node.problem else state


def latency(milliseconds: float) -> str:
    return f"{max(1, round(milliseconds))} ms"


def span(duration: float) -> str:
    minutes, seconds = divmod(max(0, int(duration)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def size(octets: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if octets >= scale:
            return f"{octets / scale:.1f} {unit}"
    return f"{octets} B"


def with_flag(message: str) -> str:
    for ending, flag in _FLAGS.items():
        if message.endswith(ending):
            stop = "." if ending.endswith(".") else ""
            return f"{message.removesuffix(stop)} with {flag}{stop}"
    return message


def hint_at_sudo(*messages: str) -> None:
    """sudo has a PATH of its own, which holds no virtualenv."""
    asks = any(words in text for text in messages for words in ("sudo turnout", "with sudo"))
    program = os.path.abspath(sys.argv[0])
    if asks and os.access(program, os.X_OK) and not shutil.which("turnout", path=_SUDO_PATH):
        sys.stdout.flush()
        hint(f"sudo needs the full path here: sudo {shlex.quote(program)} ...")
