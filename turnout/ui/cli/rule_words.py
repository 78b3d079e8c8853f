"""Turns the words of a command line into a rule, noticing what the shell did to them."""

import os
import shlex
import stat
import sys
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Any

from turnout.core.errors import BadInput
from turnout.ui.cli import output
from turnout.ui.cli.framework import Command

_KEYWORDS = frozenset({"not", "tcp", "udp", "private", "no-resolve"})
_GLOB_ADVICE = "quote a rule that holds a `*`, as in '*.example.com'"


class RuleCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A quoted arrow belongs to the rule; the space keeps it from being read as an option.
        return super().parse_args(ctx, [f" {a}" if a.startswith("->") else a for a in args])


def join_rule(words: Sequence[str]) -> str:
    words = [word.strip() for word in words]
    _refuse_redirection(words)
    return " ".join(words)


def check_expansion(words: Sequence[str]) -> None:
    """Tells of a `*` that became file names. One name may well be meant; a run of them is not."""
    conditions = list(takewhile(lambda word: not word.strip().startswith("->"), words))
    is_file = [word not in _KEYWORDS and os.path.lexists(word) for word in conditions]
    if not any(is_file):
        return
    first = conditions[is_file.index(True)]
    if any(this and following for this, following in pairwise(is_file)):
        raise BadInput(
            f"the shell seems to have expanded a `*` into file names ({first}, ...); "
            f"nothing was changed: {_GLOB_ADVICE}"
        )
    output.warn(f"{first} is also a file here; if the shell made it from a `*`, {_GLOB_ADVICE}")


def _refuse_redirection(words: Sequence[str]) -> None:
    """`RULE -> ACTION` unquoted arrives as `RULE -`, with stdout sent to a file named ACTION."""
    stray = _file_behind_stdout()
    cut = next(
        (i for i, word in enumerate(words) if word == "-" or (stray and word.endswith("-"))), None
    )
    if cut is None:
        return
    rule = " ".join([*words[:cut], words[cut][:-1]]).strip() or "RULE"
    action = stray or "ACTION"
    file = f"the file `{stray}` here" if stray else "a file named after the action"
    raise BadInput(
        "the shell took the unquoted `->` for a redirection, and nothing was changed. "
        f"Quote the rule, as in {shlex.quote(f'{rule} -> {action}')}, or add it with "
        f"`--via {action}`. The shell also created or emptied {file}; remove it if it is a stray."
    )


def _file_behind_stdout() -> str | None:
    try:
        target = os.fstat(sys.stdout.fileno())
        if stat.S_ISREG(target.st_mode):
            with os.scandir() as entries:
                for entry in entries:
                    if os.path.samestat(entry.stat(follow_symlinks=False), target):
                        return entry.name
    except OSError:
        pass  # the advice then goes without the file's name
    return None
