"""`split-tunnel` and its alias `st`: the active profile's rules and mode."""

from enum import StrEnum
from typing import Annotated

import typer

from turnout.ui.cli import completion, editing, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation
from turnout.ui.cli.rule_words import RuleCommand, check_expansion, join_rule

group = new_app(
    epilog=examples(
        "turnout st add bank.example --via direct",
        "turnout st list",
        "turnout st move 3 1",
        "turnout st mode inclusive",
    )
)
app = new_app()
app.add_typer(
    group,
    name="split-tunnel",
    help="Edit the rules and the mode.\n\nRules are tried top to bottom; the first match wins.",
)
app.add_typer(group, name="st", help="Short for split-tunnel.")

ExistingRule = Annotated[
    list[str],
    typer.Argument(
        metavar="RULE",
        help="The rule, or its number in `turnout st list`.",
        autocompletion=completion.rules,
    ),
]


class ModeName(StrEnum):
    EXCLUSIVE = "exclusive"
    INCLUSIVE = "inclusive"


@group.command(
    cls=RuleCommand,
    epilog=examples(
        "turnout st add bank.example",
        "turnout st add example.com udp --via block --before 1",
        "turnout st add '10.8.0.0/16 -> office'",
        "turnout st add '*.example.org'",
    ),
)
def add(
    ctx: typer.Context,
    words: Annotated[
        list[str],
        typer.Argument(metavar="RULE", help="Conditions that must all hold; quote -> and *."),
    ],
    via: Annotated[
        str | None,
        typer.Option(
            metavar="ACTION",
            help="direct, block, tunnel or a node's name. Without it, the mode decides.",
            autocompletion=completion.actions,
        ),
    ] = None,
    before: Annotated[
        int | None, typer.Option(metavar="N", help="Put it before rule N, not last.")
    ] = None,
) -> None:
    """Add a rule."""
    from turnout.config.edits import AddRule

    rule = join_rule(words)
    check_expansion(words)
    editing.apply(Invocation(ctx), AddRule(rule, via, before))


@group.command(
    cls=RuleCommand, epilog=examples("turnout st remove bank.example", "turnout st remove 2")
)
def remove(ctx: typer.Context, words: ExistingRule) -> None:
    """Remove a rule."""
    from turnout.config.edits import RemoveRule

    editing.apply(Invocation(ctx), RemoveRule(join_rule(words)))


@group.command("list", cls=Command, epilog=examples("turnout st list", "turnout st list --json"))
def list_rules(ctx: typer.Context) -> None:
    """List the rules in the order in which they are tried."""
    invocation = Invocation(ctx)
    outline = invocation.outline()
    if invocation.json:
        output.say_json(outline)
        return
    output.say(
        f"Profile {outline.profile} in {outline.config}" if outline.profile else outline.config
    )
    output.say(f"Split tunnelling is {output.policy(outline.enabled, outline.mode)}.")
    if outline.rules:
        rows = ([str(rule.number), rule.action, rule.rule] for rule in outline.rules)
        output.table([["#", "ACTION", "RULE"], *rows])
    else:
        output.say("No rules yet; add one with `turnout st add example.com`.")


@group.command(
    cls=RuleCommand, epilog=examples("turnout st move bank.example 1", "turnout st move 4 2")
)
def move(
    ctx: typer.Context,
    rule: Annotated[
        str,
        typer.Argument(
            metavar="RULE",
            help="The rule, quoted if it has several words, or its number.",
            autocompletion=completion.rules,
        ),
    ],
    to: Annotated[int, typer.Argument(metavar="N", help="Its new number, from 1.")],
) -> None:
    """Move a rule to another position."""
    from turnout.config.edits import MoveRule

    editing.apply(Invocation(ctx), MoveRule(rule, to))


@group.command(cls=Command, epilog=examples("turnout st mode inclusive"))
def mode(
    ctx: typer.Context,
    name: Annotated[ModeName, typer.Argument(metavar="MODE", case_sensitive=False)],
) -> None:
    """Set the mode: exclusive or inclusive.

    \b
    exclusive  everything takes the tunnel, except what is listed
    inclusive  only what is listed takes the tunnel
    """
    from turnout.config.edits import SetMode

    chosen = SetMode("exclusive" if name is ModeName.EXCLUSIVE else "inclusive")
    editing.apply(Invocation(ctx), chosen)


@group.command(cls=Command)
def enable(ctx: typer.Context) -> None:
    """Follow the rules again."""
    from turnout.config.edits import SetEnabled

    editing.apply(Invocation(ctx), SetEnabled(True))


@group.command(cls=Command)
def disable(ctx: typer.Context) -> None:
    """Ignore the rules: all but private destinations take the tunnel."""
    from turnout.config.edits import SetEnabled

    editing.apply(Invocation(ctx), SetEnabled(False))


@group.command(cls=Command)
def clear(ctx: typer.Context) -> None:
    """Remove every rule of the active profile."""
    from turnout.config.edits import ClearRules

    editing.apply(Invocation(ctx), ClearRules())
