"""Shell completion of what the configuration file holds."""

import re

import typer

from turnout.control.messages import Outline
from turnout.core.errors import BadInput, Failure
from turnout.core.terms import BLOCK, DIRECT, TUNNEL
from turnout.ui.cli.invocation import Invocation

# Shells insert a candidate unquoted, and zsh evaluates it on the way.
_SHELL_SAFE = re.compile(r"[\w.,:/@-]+")


def node_names(ctx: typer.Context) -> list[str]:
    outline = _outline(ctx)
    return [name for name in outline.nodes if _SHELL_SAFE.fullmatch(name)] if outline else []


def profiles(ctx: typer.Context) -> list[str]:
    outline = _outline(ctx)
    return [name for name in outline.profiles if _SHELL_SAFE.fullmatch(name)] if outline else []


def actions(ctx: typer.Context) -> list[str]:
    return [DIRECT, BLOCK, TUNNEL, *node_names(ctx)]


def rules(ctx: typer.Context) -> list[str]:
    """Each rule's condition, or its number where that would need quotes or is not unique."""
    outline = _outline(ctx)
    conditions = [rule.condition for rule in outline.rules] if outline else []
    candidates: dict[str, None] = {}
    for number, condition in enumerate(conditions, 1):
        usable = _SHELL_SAFE.fullmatch(condition) and condition not in candidates
        candidates[condition if usable else str(number)] = None
    # Bash breaks `full:exa` into three words, and completes only the last.
    match ctx.params.get("words"):
        case [kind, ":"]:
            return [c.removeprefix(f"{kind}:") for c in candidates if c.startswith(f"{kind}:")]
    return list(candidates)


def _outline(ctx: typer.Context) -> Outline | None:
    try:
        return Invocation(ctx).outline_to_show()
    except (BadInput, Failure, OSError):
        return None  # an error message would garble the line being typed
