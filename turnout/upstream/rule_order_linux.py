"""Chooses priorities that keep our policy rules ahead of other programs' rules.

A rule that is added with no priority, as wg-quick's are, is put ahead of all others. So no fixed
priority will do.
"""

from collections.abc import Iterable
from typing import Any

from turnout.core import marks

FIRST_PRIORITY = 2  # 0 is the local table's, and each of our rules has a second one before it

_LOCAL_TABLE = 255
_INVERTED = 2


def priority_for(mark: int, usual: int, rules: Iterable[Any]) -> int:
    ahead = ((rule.get("priority") or 0) - 1 for rule in rules if is_rival(rule, mark))
    return min([usual, *(each for each in ahead if each >= FIRST_PRIORITY)])


def is_rival(rule: Any, mark: int) -> bool:
    """Whether it is another program's rule, and can match a packet with that mark."""
    if rule.get("table") == _LOCAL_TABLE or is_for(rule, mark):
        return False
    differences = (mark ^ (rule.get("fwmark") or 0)) & (rule.get("fwmask") or 0)
    return (differences == 0) != bool(rule["flags"] & _INVERTED)


def is_for(rule: Any, mark: int) -> bool:
    return bool(rule.get("fwmark") == mark and rule.get("fwmask") == marks.MASK)
