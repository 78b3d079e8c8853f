"""`split-tunnel` and its alias `st`: the active profile's rules and mode."""

import os
import shlex
import stat
import sys
import time
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Annotated, Any

import typer
from msgspec.structs import asdict, replace

from turnout.control.messages import IN_FORCE_WORDS, RuleInfo
from turnout.control.rule_rows import label_of, with_off
from turnout.core.durations import parse_duration, show_duration
from turnout.core.errors import BadInput, Failure
from turnout.core.terms import Mode
from turnout.ui.cli import completion, editing, installed_apps, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.installed_apps import parse_categories, route_categories
from turnout.ui.cli.invocation import Invocation, at_terminal

_KEYWORDS = frozenset({"not", "tcp", "udp", "private", "no-resolve"})
_GLOB_ADVICE = "quote a rule that holds a `*`, as in '*.example.com'"

_MODES: dict[str, Mode] = {"exclusive": "exclusive", "inclusive": "inclusive"}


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


@group.command(
    cls=RuleCommand,
    epilog=examples(
        "turnout st add bank.example",
        "turnout st add example.com udp --via block --before 1",
        "turnout st add '10.8.0.0/16 -> office'",
        "turnout st add '*.example.org'",
        "turnout st add video.example --via direct --for 1h",
        "turnout st add --category game --via direct",
    ),
)
def add(
    ctx: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="RULE", help="Conditions that must all hold; quote -> and *."),
    ] = None,
    via: Annotated[
        str | None,
        typer.Option(
            metavar="ACTION",
            help="direct, block, tunnel or a node's name. Without it, the mode decides.",
            autocompletion=completion.actions,
        ),
    ] = None,
    before: Annotated[int | None, typer.Option(metavar="N", help="Put it before rule N.")] = None,
    lasts: Annotated[
        str | None,
        typer.Option("--for", metavar="DURATION", help="Put it first, and end it after 90s or 1h."),
    ] = None,
    categories: Annotated[
        list[str] | None,
        typer.Option(
            "--category", metavar="NAME", help="In place of RULE: each installed app of this kind."
        ),
    ] = None,
) -> None:
    """Add a rule.

    It goes last, or above the rules for whole apps and devices that would hide it.
    """
    from turnout.config.edits import AddRule
    from turnout.core.rules import listed_action
    from turnout.core.slips import hints_for

    invocation, seconds = Invocation(ctx), None if lasts is None else _seconds(lasts)
    if words and not categories:
        rules = [AddRule(join_rule(words), via, typed=True, lift=True)]
        check_expansion(words)
    elif categories and not words:
        if via is None:
            via = listed_action(invocation.outline().mode)
        rules = route_categories(parse_categories(categories), via)
        if before is not None or seconds is not None:
            rules.reverse()  # each goes above the one before it
    else:
        raise BadInput("give either a RULE or --category, as in `turnout st add example.com`")
    editing.apply(invocation, *(replace(rule, before=before, seconds=seconds) for rule in rules))
    if words:
        output.warn(*installed_apps.warnings_for_new(rules[0].rule), *hints_for(rules[0].rule))


def _seconds(text: str) -> float:
    from turnout.config.edits import MAX_RULE_SECONDS

    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise BadInput(f"--for: {error}") from None
    if seconds > MAX_RULE_SECONDS:
        raise BadInput(f"--for takes at most {show_duration(MAX_RULE_SECONDS)}")
    return seconds


def _standing(rule: RuleInfo) -> str:
    left = None if rule.until is None else f"{show_duration(rule.until - time.time())} left"
    return ", ".join(filter(None, [rule.in_force and IN_FORCE_WORDS[rule.in_force], left]))


@group.command(
    cls=RuleCommand, epilog=examples("turnout st remove bank.example", "turnout st remove 2")
)
def remove(ctx: typer.Context, words: ExistingRule) -> None:
    """Remove a rule."""
    from turnout.config.edits import RemoveRule

    editing.apply(Invocation(ctx), RemoveRule(join_rule(words)))


@group.command(
    cls=RuleCommand,
    epilog=examples("turnout st edit 2 bank.example port:443", "turnout st edit 2 --via block"),
)
def edit(
    ctx: typer.Context,
    rule: Annotated[
        str,
        typer.Argument(
            metavar="RULE",
            help="The rule, quoted if it has several words, or its number.",
            autocompletion=completion.rules,
        ),
    ],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="NEW", help="Its new conditions.")
    ] = None,
    via: Annotated[
        str | None,
        typer.Option(metavar="ACTION", help="Its new action.", autocompletion=completion.actions),
    ] = None,
) -> None:
    """Change a rule where it stands."""
    from turnout.config.edits import EditRule

    change = EditRule(rule, join_rule(words) if words else None, via)
    check_expansion(words or [])
    editing.apply(Invocation(ctx), change)


@group.command(cls=RuleCommand, epilog=examples("turnout st off bank.example", "turnout st off 2"))
def off(ctx: typer.Context, words: ExistingRule) -> None:
    """Switch one rule off, and keep it in its place."""
    from turnout.config.edits import SwitchRule

    editing.apply(Invocation(ctx), SwitchRule(join_rule(words), False))


@group.command(cls=RuleCommand, epilog=examples("turnout st on bank.example", "turnout st on off1"))
def on(ctx: typer.Context, words: ExistingRule) -> None:
    """Switch a rule on again."""
    from turnout.config.edits import SwitchRule

    editing.apply(Invocation(ctx), SwitchRule(join_rule(words), True))


@group.command("list", cls=Command, epilog=examples("turnout st list", "turnout st list --json"))
def list_rules(ctx: typer.Context) -> None:
    """List the rules in the order in which they are tried."""
    invocation = Invocation(ctx)
    outline = invocation.outline_to_show()
    is_unsure = any(rule.in_force == "unknown" for rule in outline.rules)
    if is_unsure and invocation.own_daemon_if_reachable():
        outline = invocation.client.outline()  # it knows the network
    output.warn(*installed_apps.warnings(outline))
    if invocation.json:
        output.say_json({key: each for key, each in asdict(outline).items() if key != "profiles"})
        return
    output.say(
        f"Profile {outline.profile} in {outline.config}" if outline.profile else outline.config
    )
    output.say(f"Split tunnelling is {output.policy(outline.enabled, outline.mode)}.")
    if listed := with_off(outline.rules, outline.off):
        rows = ([label_of(rule), rule.action, rule.rule, _standing(rule)] for rule in listed)
        output.table([["#", "ACTION", "RULE", ""], *rows])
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
    name: Annotated[str, typer.Argument(metavar="MODE", autocompletion=lambda: list(_MODES))],
) -> None:
    """Set the mode: exclusive or inclusive.

    \b
    exclusive  everything takes the tunnel, except what is listed
    inclusive  only what is listed takes the tunnel
    """
    from turnout.config.edits import SetMode

    if name.lower() not in _MODES:
        raise BadInput(f"'{name}' is not a mode: pick exclusive or inclusive")
    editing.apply(Invocation(ctx), SetMode(_MODES[name.lower()]))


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
def clear(
    ctx: typer.Context,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Remove every rule of the active profile.

    At a terminal it asks first. `turnout undo` brings the rules back.
    """
    from turnout.config.edits import ClearRules

    invocation = Invocation(ctx)
    if not yes and at_terminal() and not typer.confirm(_clear_question(invocation), err=True):
        raise Failure("nothing was changed")
    editing.apply(invocation, ClearRules())


def _clear_question(invocation: Invocation) -> str:
    try:
        outline = invocation.outline()
    except BadInput:  # clearing can repair a file
        return "Remove every rule?"
    rules = output.count(len(outline.rules) + len(outline.off), "rule")
    rest = "go direct" if outline.enabled and outline.mode == "inclusive" else "take the tunnel"
    return f"All traffic will {rest}. Remove {rules} from profile {outline.profile or 'default'}?"
