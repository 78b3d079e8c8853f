"""`apps`: the installed applications, and the rules for those that are gone."""

import time
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer
from msgspec.structs import asdict

from turnout.apps.model import App, Category
from turnout.config.errors import ConfigError
from turnout.core.errors import BadInput, Failure
from turnout.core.text import folded
from turnout.ui.cli import editing, installed_apps, output
from turnout.ui.cli.framework import Command, examples, new_app
from turnout.ui.cli.installed_apps import cached_catalog
from turnout.ui.cli.invocation import Invocation

if TYPE_CHECKING:
    from turnout.apps.owners.matching import Naming
    from turnout.control.messages import RuleInfo

app = new_app()

CATEGORIES: tuple[str, ...] = get_args(Category)


@app.command(
    cls=Command,
    epilog=examples(
        "turnout apps",
        "turnout apps fire",
        "turnout apps --category browser --json",
        "turnout apps prune --dry-run",
    ),
)
def apps(
    ctx: typer.Context,
    query: Annotated[
        str | None,
        typer.Argument(metavar="[QUERY|prune]", help="Part of an application's name or id."),
    ] = None,
    category: Annotated[
        str | None, typer.Option(metavar="C", help=f"One of {', '.join(CATEGORIES)}.")
    ] = None,
    running: Annotated[bool, typer.Option("--running", help="Only what runs now.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also the entries that menus leave out.")
    ] = False,
    refresh: Annotated[bool, typer.Option("--refresh", help="Ignore the cache.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="With prune: only say what would go.")
    ] = False,
) -> None:
    """List the installed and the running applications.

    `turnout apps prune` removes the active profile's rules for applications that are gone.
    """
    invocation = Invocation(ctx)
    if query == "prune":
        if category or running or everything or refresh:
            raise BadInput("`turnout apps prune` takes only --dry-run")
        _prune(invocation, dry_run)
        return
    if dry_run:
        raise BadInput("--dry-run belongs to `turnout apps prune`")
    if category is not None and category.lower() not in CATEGORIES:
        raise BadInput(f"unknown category {category!r}; choose from {', '.join(CATEGORIES)}")
    catalog = cached_catalog()
    chosen = [
        each
        for each in catalog.listing(refresh=refresh)
        if (everything or each.running or not each.hidden)
        and (each.running or not running)
        and (category is None or each.category == category.lower())
        and (query is None or folded(query) in folded(f"{each.id}\n{each.name}"))
    ]
    _show(invocation, chosen)
    output.warn(*catalog.warnings)


def _show(invocation: Invocation, chosen: list[App]) -> None:
    from turnout.apps.owners.matching import Naming

    by_value = _rules_by_value(invocation)
    naming = Naming(by_value)
    rules = [_first_rule(each, by_value, naming) for each in chosen]
    if invocation.json:
        output.say_json([_as_json(*pair) for pair in zip(chosen, rules, strict=True)])
    elif chosen:
        rows = (
            [
                each.id,
                each.name,
                each.category,
                each.version or "-",
                _last_use(each),
                rule.rule if rule else "-" if each.rule else "(only its launcher is known)",
            ]
            for each, rule in zip(chosen, rules, strict=True)
        )
        output.table([["ID", "NAME", "CATEGORY", "VERSION", "LAST USED", "RULE"], *rows])
    else:
        output.say("No applications found.")


def _as_json(each: App, rule: "RuleInfo | None") -> dict[str, Any]:
    return asdict(each) | {"current_rule": rule}


def _last_use(each: App) -> str:
    if each.running:
        return "running"
    return time.strftime("%Y-%m-%d", time.localtime(each.last_used)) if each.last_used else "-"


def _rules_by_value(invocation: Invocation) -> "dict[str, RuleInfo]":
    try:
        outline = invocation.outline()
    except (ConfigError, Failure, OSError) as error:
        output.warn(f"rules are not shown: {str(error).splitlines()[0]}")
        return {}
    found: dict[str, RuleInfo] = {}
    for listed, rule in zip(outline.rules, installed_apps.rules_of(outline), strict=True):
        for kind, _, value in (key.partition(":") for key in installed_apps.required(rule)):
            if kind != "user":
                found.setdefault(value, listed)
    return found


def _first_rule(each: App, by_value: "dict[str, RuleInfo]", naming: "Naming") -> "RuleInfo | None":
    if not by_value or each.rule is None:
        return None
    values = naming.of(each.signs, each.id)
    rules = (by_value[value] for value in values)
    return min(rules, key=lambda rule: rule.number, default=None)


def _prune(invocation: Invocation, dry_run: bool) -> None:
    from turnout.config.edits import RemoveRule

    outline = invocation.outline()
    rules = installed_apps.rules_of(outline)
    gone = set(installed_apps.missing(rules))
    dead = [
        listed
        for listed, rule in zip(outline.rules, rules, strict=True)
        if gone & installed_apps.required(rule)
    ]
    if dead and not dry_run:
        # By condition, not by number: the file may have changed meanwhile.
        conditions = dict.fromkeys(listed.condition for listed in dead)
        editing.apply(invocation, *map(RemoveRule, conditions))
    elif invocation.json:
        output.say_json({"config": outline.config, "rules": dead})
    elif dead:
        for listed in dead:
            output.say(f"Would remove rule {listed.number} ({listed.rule})")
    else:
        output.say("No rule depends on an application that is gone.")
