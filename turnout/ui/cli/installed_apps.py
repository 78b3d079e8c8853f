"""The installed applications as commands see them: by category, and which ruled ones are gone."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from turnout.core.errors import BadInput, Failure
from turnout.storage.paths import state_dir
from turnout.ui.cli import output

if TYPE_CHECKING:
    from turnout.apps.catalog import Catalog
    from turnout.config.edits import AddRule
    from turnout.control.messages import Outline
    from turnout.core.rules import Rule


def cached_catalog() -> "Catalog":
    """Keeps its cache in the state folder, but leaves creating that to the daemon."""
    from turnout.apps.catalog import Catalog

    state = state_dir()
    return Catalog(state / "apps.cache" if os.path.isdir(state) else None)


def parse_categories(words: Iterable[str]) -> list[str]:
    from turnout.config.profiles import parse_category

    try:
        return [parse_category(part) for word in words for part in word.strip(", ").split(",")]
    except ValueError as error:
        raise BadInput(f"a category {error}") from None


def route_categories(categories: Sequence[str], action: str) -> "list[AddRule]":
    from turnout.apps.catalog import Catalog
    from turnout.apps.choices import in_categories, route_apps

    apps = in_categories(Catalog().apps(), categories)
    if unknown := [app.name for app in apps if app.rule is None]:
        output.warn(f"no rule for {', '.join(unknown)}: only the launcher is known")
    if not (routes := route_apps(apps, action)):
        raise Failure(
            f"no installed app to route in {', '.join(categories)}, so nothing was changed; "
            "`turnout apps` shows each one's category"
        )
    return routes


def rules_of(outline: "Outline") -> "list[Rule]":
    from turnout.core.grammar import parse_rule

    return [parse_rule(rule.condition) for rule in outline.rules]


def missing(rules: "Iterable[Rule]") -> list[str]:
    keys = [key for rule in rules for key in rule.owners]
    return cached_catalog().missing(keys) if keys else []


def warnings(outline: "Outline") -> list[str]:
    if not any(_names_program(rule.condition) for rule in outline.rules):
        return []
    rules = rules_of(outline)
    gone = set(missing(rules))
    return [
        f"{outline.config}:{listed.line}: rule {listed.number}: {describe(key)}"
        + ("; `turnout apps prune` removes the rule" if key in required(rule) else "")
        for listed, rule in zip(outline.rules, rules, strict=True)
        for key in rule.owners
        if key in gone
    ]


def warnings_for_new(rule: str) -> list[str]:
    if not _names_program(rule):
        return []
    from turnout.core.grammar import parse_rule

    return [f"{describe(key)}; see `turnout apps`" for key in missing([parse_rule(rule)])]


def _names_program(rule: str) -> bool:
    """Whether it may, which can be told without loading the grammar."""
    return "app:" in rule.lower() or "process:" in rule.lower()


def required(rule: "Rule") -> set[str]:
    """The owners without which the rule never matches. One under `not` is no such owner."""
    from turnout.core.rules import OwnerIs, parts_of

    return {part.key for part in parts_of(rule.condition) if isinstance(part, OwnerIs)}


def describe(key: str) -> str:
    return f"{key} is not installed or running"
