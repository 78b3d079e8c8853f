"""Phrases that more than one page uses."""

import time

from rich.text import Text

from turnout.control.messages import NodeStatus
from turnout.core.verdict import Reason
from turnout.ui.cli.output import latency
from turnout.ui.tui.text import ERROR, FAINT, GOOD, plain

_NO_RULE: dict[Reason, str] = {
    "rule": "a rule that has since changed",
    "default": "no rule matched, so the default applies",
    "private": "no rule matched, and private destinations go direct",
    "exec": "chosen by `turnout exec`",
    "portal": "let out by `turnout portal`",
}


def decider(number: int | None, rule: str | None, reason: Reason) -> str:
    return _NO_RULE[reason] if number is None else f"rule {number}: {rule or ''}"


def node_health(node: NodeStatus) -> Text:
    if not node.up:
        return plain("✕ down", ERROR)
    if not node.tried:
        return plain("○ not tried", FAINT)
    return plain(
        "● up" + ("" if node.latency_ms is None else f", {latency(node.latency_ms)}"), GOOD
    )


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))
