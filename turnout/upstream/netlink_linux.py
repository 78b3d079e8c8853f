"""Retries netlink listings that a change interrupts, and chooses our policy rules' priorities.

A rule that is added with no priority, as wg-quick's are, is put ahead of all others. So no fixed
priority keeps ours ahead of other programs' rules.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from turnout.core import marks

ATTEMPTS = 10

Takes = ParamSpec("Takes")
Gives = TypeVar("Gives")

FIRST_PRIORITY = 2  # 0 is the local table's, and each of our rules has a second one before it

_LOCAL_TABLE = 255
_INVERTED = 2


def was_interrupted(error: BaseException | None) -> bool:
    from pyroute2.netlink.exceptions import NetlinkDumpInterrupted

    while error is not None and not isinstance(error, NetlinkDumpInterrupted):
        error = error.__context__
    return error is not None


def rereading(work: Callable[Takes, Gives]) -> Callable[Takes, Gives]:
    """For a function that is safe to repeat: it begins again when a listing was interrupted."""

    @functools.wraps(work)
    def repeat(*arguments: Takes.args, **options: Takes.kwargs) -> Gives:
        for _ in range(ATTEMPTS - 1):
            try:
                return work(*arguments, **options)
            except Exception as error:
                if not was_interrupted(error):
                    raise
        return work(*arguments, **options)

    return repeat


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
