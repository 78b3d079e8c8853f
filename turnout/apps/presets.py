"""Rules for installed applications: one at a time, by category, or as a whole profile."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from turnout.apps.model import App
from turnout.config.edits import AddRule, ProfileContents
from turnout.core.grammar import parse_rule
from turnout.core.verdict import TUNNEL, kind_of

# The categories that take the tunnel; everything else goes direct.
BUILT_IN_PRESETS: Mapping[str, Sequence[str]] = {
    "work": ("office", "email", "messaging", "development"),
    "privacy": ("browser", "messaging"),
    "performance": ("browser",),
}


def route_app(condition: str, action: str) -> AddRule:
    """The edit that routes the app with this `App.rule`, in place of an earlier choice for it.

    On the way to a tunnel it leaves the app's LAN traffic direct.
    """
    whole, beyond_lan = condition, f"{condition} not private"
    if kind_of(action.lower()) == TUNNEL:
        return AddRule(beyond_lan, action, replaces=whole)
    return AddRule(whole, action, replaces=beyond_lan)


def rule_text(edit: AddRule) -> str:
    return parse_rule(f"{edit.rule} -> {edit.via}").text


def in_categories(apps: Iterable[App], categories: Collection[str]) -> list[App]:
    return sorted((app for app in apps if app.category in categories), key=lambda app: app.id)


def route_apps(apps: Iterable[App], action: str) -> list[AddRule]:
    conditions = dict.fromkeys(app.rule for app in apps if app.rule is not None)
    return [route_app(condition, action) for condition in conditions]


def all_presets(own: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    """By lower-case name. The user's own come in place of built-in ones of the same name."""
    return {**BUILT_IN_PRESETS, **{name.lower(): listed for name, listed in own.items()}}


def preset_profile(routes: Iterable[AddRule]) -> ProfileContents:
    return ProfileContents(mode="inclusive", rules=[rule_text(edit) for edit in routes])
