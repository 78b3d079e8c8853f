"""Orders and labels the rules of an outline, for the commands and the terminal interface."""

from collections.abc import Sequence
from typing import TypeVar

from turnout.control.messages import OffRuleInfo, RuleInfo

Row = TypeVar("Row", bound=RuleInfo)


def with_off(rules: Sequence[Row], off: Sequence[OffRuleInfo]) -> list[Row | OffRuleInfo]:
    """Both kinds, in the order of the file."""
    listed: list[Row | OffRuleInfo] = [*rules]
    for each in reversed(off):
        listed.insert(each.after, each)
    return listed


def label_of(rule: RuleInfo) -> str:
    """What an edit calls it."""
    return f"off{rule.number}" if isinstance(rule, OffRuleInfo) else str(rule.number)
