"""`suggest`, and `history`: the local counts that it draws on."""

import contextlib
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from turnout.control.client import NotRunning
from turnout.core.errors import BadInput, Failure
from turnout.core.usage import Usage
from turnout.storage.paths import state_dir
from turnout.ui.cli import editing, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.apps.suggestions import Suggestion

app = new_app()
history = new_app(epilog=examples("turnout history off", "turnout history wipe"))
app.add_typer(history, name="history", help="Turn the usage counts off or on, or wipe them.")


@app.command(cls=Command, epilog=examples("turnout suggest", "turnout suggest --apply 1 3"))
def suggest(
    ctx: typer.Context,
    numbers: Annotated[
        list[str] | None, typer.Argument(metavar="[N]...", help="Numbers from the last listing.")
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Add the rules numbered N.")] = False,
) -> None:
    """Propose rules from usage, app categories and your earlier choices."""
    from turnout.apps import suggestions
    from turnout.apps.catalog import Catalog
    from turnout.apps.usage import UsageStore

    if apply != bool(numbers):
        raise BadInput("to add suggested rules, give their numbers: turnout suggest --apply 1 3")
    invocation, store = Invocation(ctx), UsageStore(state_dir())
    outline = invocation.outline()
    usage = _usage(invocation) if outline.history else Usage()
    found = suggestions.suggest(Catalog().listing(), usage, outline.profiles, outline.active)
    if numbers:
        chosen = _chosen(numbers, found, store.last_shown())
        editing.apply(invocation, *(each.edit for each in chosen))
        return
    with contextlib.suppress(OSError):  # a service's state is closed to those who only steer it
        store.remember_shown([each.rule for each in found])
    _show(found, invocation.json)
    if not outline.history:
        output.hint("The usage history is off, so only categories and your rules were used.")


@history.command(cls=Command)
def on(ctx: typer.Context) -> None:
    """Count connections and traffic, on this machine only."""
    from turnout.config.edits import SetHistory

    editing.apply(Invocation(ctx), SetHistory(True))


@history.command(cls=Command)
def off(ctx: typer.Context) -> None:
    """Stop counting."""
    from turnout.config.edits import SetHistory

    editing.apply(Invocation(ctx), SetHistory(False))


@history.command(cls=Command)
def wipe(ctx: typer.Context) -> None:
    """Delete everything that was counted."""
    from turnout.apps.usage import UsageStore
    from turnout.monitoring.usage_store import TotalsStore

    invocation = Invocation(ctx)
    try:
        invocation.client.wipe_usage()
    except NotRunning:
        UsageStore(state_dir()).wipe()
        TotalsStore(state_dir()).wipe()
    if invocation.json:
        output.say_json({"wiped": True})
    else:
        output.say("Wiped the usage history.")


def _usage(invocation: Invocation) -> Usage:
    from turnout.apps.usage import UsageStore

    try:
        try:
            return invocation.client.usage()
        except NotRunning:
            return UsageStore(state_dir()).read()
    except Failure as error:
        output.warn(f"{error}; going without the usage history")
        return Usage()


def _chosen(
    words: list[str], found: "list[Suggestion]", shown: list[str] | None
) -> "list[Suggestion]":
    """A number means the rule that was listed under it, whatever would be listed now."""
    from turnout.config.reader import whole_number

    current = {each.rule: each for each in found}
    listed = list(current) if shown is None else shown
    chosen = {}
    for word in " ".join(words).replace(",", " ").split():
        number = whole_number(word)
        if number is None or not 1 <= number <= len(listed):
            raise BadInput(f"there is no suggestion {word}; `turnout suggest` lists them")
        if (rule := listed[number - 1]) not in current:
            raise BadInput(f"'{rule}' is no longer suggested; run `turnout suggest` again")
        chosen[rule] = current[rule]
    return list(chosen.values())


def _show(found: "list[Suggestion]", as_json: bool) -> None:
    reports = [
        {
            "number": number,
            "rule": each.rule,
            "why": each.why,
            "command": shlex.join(
                ["turnout", "st", "add", each.edit.rule, "--via", str(each.edit.via)]
            ),
        }
        for number, each in enumerate(found, 1)
    ]
    if as_json:
        output.say_json(reports)
        return
    for report in reports:
        output.say(f"{report['number']:>2}. {report['rule']}")
        output.say(f"    Why: {report['why']}.")
        output.say(f"    {report['command']}")
    if reports:
        output.say("Nothing was changed. Run a command above, or `turnout suggest --apply N`.")
    else:
        output.say("Nothing to suggest yet.")
