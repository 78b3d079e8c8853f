"""Turnout, a split-tunnelling router."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnout.control.client import ControlClient
    from turnout.core.circumstances import Circumstances
    from turnout.core.classifier import Classifier
    from turnout.core.facts import UNKNOWN, Fact, Facts
    from turnout.core.grammar import RuleError, parse_rule
    from turnout.core.rules import Rule
    from turnout.core.sets import RuleSet
    from turnout.core.verdict import Decision, Verdict
    from turnout.lists.geodata import load_geoip, load_geosite

__version__ = "0.2.0"
__all__ = [
    "UNKNOWN",
    "Circumstances",
    "Classifier",
    "ControlClient",
    "Decision",
    "Fact",
    "Facts",
    "Rule",
    "RuleError",
    "RuleSet",
    "Verdict",
    "load_geoip",
    "load_geosite",
    "parse_rule",
]

# Imported on first use, so that commands which need none of it start fast.
_HOMES = {
    "control.client": ("ControlClient",),
    "core.circumstances": ("Circumstances",),
    "core.classifier": ("Classifier",),
    "core.facts": ("UNKNOWN", "Fact", "Facts"),
    "core.grammar": ("RuleError", "parse_rule"),
    "core.rules": ("Rule",),
    "core.sets": ("RuleSet",),
    "core.verdict": ("Decision", "Verdict"),
    "lists.geodata": ("load_geoip", "load_geosite"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
