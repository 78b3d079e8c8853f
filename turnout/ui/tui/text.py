"""Styled text and shared phrases, in the terminal's own 16 colours.

A shape or a word repeats whatever a colour says.
"""

import time
from collections.abc import Iterable, Mapping

from rich.text import Text

from turnout.control.messages import NodeStatus, Outcome
from turnout.core.text import printable
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, Reason
from turnout.ui.cli.output import latency

GOOD, WARNING, ERROR, FAINT = "green", "yellow", "red", "dim"
LEVELS = {"ok": GOOD, "info": "", "warning": WARNING, "error": ERROR}
STATES = {
    "vpn": ("●", "VPN", GOOD),
    "direct": ("◆", "direct", "bright_blue"),
    "mixed": ("◐", "mixed", WARNING),
    "blocked": ("✕", "blocked", ERROR),
    "waiting": ("◌", "waiting", WARNING),
    "inactive": ("○", "inactive", FAINT),
}

_NO_RULE: dict[Reason, str] = {
    "rule": "a rule that has since changed",
    "default": "no rule matched, so the default applies",
    "private": "no rule matched, and private destinations go direct",
    "exec": "chosen by `turnout exec`",
    "portal": "let out by `turnout portal`",
}


def plain(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style))


def lines(parts: Iterable[Text]) -> Text:
    return Text("\n").join(parts)


def paragraphs(text: str, style: str = "") -> Text:
    """For our own messages, in which a line break is meant."""
    return lines(plain(line, style) for line in text.split("\n"))


def warning(text: str) -> Text:
    return plain(f"! {text}", WARNING)


def state(name: str, label: str | None = None) -> Text:
    shape, word, style = STATES[name]
    return plain(f"{shape} {label or word}", style)


def route(action: str, node: str | None = None) -> Text:
    """`action` may also be a node's name."""
    if action == DIRECT:
        return state("direct")
    if action == BLOCK:
        return state("blocked", "block")
    name = node if action == TUNNEL else action
    return state("vpn", f"VPN {name}" if name else "VPN")


def outcome(action: str, outcomes: Mapping[str, Outcome]) -> Text:
    """What the daemon says that an action comes to."""
    found = outcomes.get(action)
    return state(found.state, found.label) if found else route(action)


def fitted(text: Text, width: int, right: bool = False) -> Text:
    cell = text.copy()
    cell.truncate(width, overflow="ellipsis")
    cell.align("right" if right else "left", width)
    return cell


def decider(number: int | None, rule: str | None, reason: Reason) -> str:
    return _NO_RULE[reason] if number is None else f"rule {number}: {rule or ''}"


def node_health(node: NodeStatus) -> Text:
    if node.health in (DIRECT, BLOCK):
        return route(node.health)
    if node.health == "down":
        return plain("✕ down", ERROR)
    if node.health == "untried":
        return plain("○ not tried", FAINT)
    return plain(
        "● up" + ("" if node.latency_ms is None else f", {latency(node.latency_ms)}"), GOOD
    )


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))
