"""Rules that name an application which is no longer there."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from turnout.ui.cli.app_catalog import cached_catalog

if TYPE_CHECKING:
    from turnout.control.messages import Outline
    from turnout.core.rules import Rule


def rules_of(outline: "Outline") -> "list[Rule]":
    from turnout.core.grammar import parse_rule

    return [parse_rule(rule.condition) for rule in outline.rules]


def missing(rules: "Iterable[Rule]") -> list[str]:
    keys = [key for rule in rules for key in rule.owners]
    return cached_catalog().missing(keys) if keys else []


def warnings(outline: "Outline") -> list[str]:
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
    from turnout.core.grammar import parse_rule

    if "app:" not in rule.lower() and "process:" not in rule.lower():
        return []
    return [f"{describe(key)}; see `turnout apps`" for key in missing([parse_rule(rule)])]


def required(rule: "Rule") -> set[str]:
    """The owners without which the rule never matches. One under `not` is no such owner."""
    from turnout.core.rules import OwnerIs, parts_of

    return {part.key for part in parts_of(rule.condition) if isinstance(part, OwnerIs)}


def describe(key: str) -> str:
    return f"{key} is not installed or running"
