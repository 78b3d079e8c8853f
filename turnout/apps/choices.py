"""Turns applications into rules, and rules back into what an application picker shows.

Applications are routed one at a time, by category, or by a preset. `RuleIndex` tells which rule is
an application's own and which others take its traffic. None of it needs the daemon.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from turnout.apps.model import App, marks_of
from turnout.apps.owners.matching import Naming
from turnout.config.edits import (
    AddRule,
    Edit,
    EditRequest,
    EditRule,
    ProfileContents,
    ReplaceRules,
    SetMode,
)
from turnout.config.errors import StaleRevision
from turnout.config.model import Config, Profile
from turnout.core.app_choices import AppEntry, AppRoutes, Apps
from turnout.core.errors import BadInput
from turnout.core.grammar import RuleError, parse_rule
from turnout.core.rules import (
    AddressIn,
    Not,
    OwnerIs,
    Private,
    Rule,
    Test,
    TransportIs,
    parts_of,
)
from turnout.core.verdict import BLOCK, TUNNEL, Mode, kind_of

# The categories that take the tunnel; everything else goes direct.
BUILT_IN_PRESETS: Mapping[str, Sequence[str]] = {
    "work": ("office", "email", "messaging", "development"),
    "privacy": ("browser", "messaging"),
    "performance": ("browser",),
}

_BEYOND_LAN = Not(Private())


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


class RuleIndex:
    """Rules are known by their index, from 0."""

    def __init__(self, profile: Profile, apps: Sequence[App]) -> None:
        self._profile = profile
        self._actions = [rule.action_in(profile.mode) for rule in profile.rules]
        self._naming: dict[str, list[int]] = defaultdict(list)  # whole programs, by the value
        self._catch_alls: list[int] = []
        self._broad: list[int] = []  # these take much of any program's traffic
        self._last_narrow = -1  # of the rules that block, or that name a destination
        for at, rule in enumerate(profile.rules):
            self._file(at, rule)
        self._values_naming = Naming(self._naming).of
        self._values = {app.id: _own_values(app) for app in apps}
        self._claimed = {value for values in self._values.values() for value in values}
        self.apps = {app.id: app for app in apps}
        self._add_unlisted()
        self._by_mark: dict[str, set[int]] = defaultdict(set)
        for app in apps:
            if ruled := [at for v in self._values[app.id] for at in self._naming.get(v, ())]:
                for mark in marks_of(app.signs):
                    self._by_mark[mark].update(ruled)

    def own(self, app: App) -> list[int]:
        """The permanent rules for all of it, under any name that is not another application's."""
        values = self._values[app.id] | (self._spellings(app) - self._claimed)
        found = (at for value in values for at in self._naming.get(value, ()))
        return sorted(at for at in found if at not in self._profile.ends)

    def action(self, app: App) -> str | None:
        own = self.own(app)
        return self._actions[own[0]] if own else None

    def route(self, app: App) -> str | None:
        """The action that its traffic meets, as when another launcher's rule names its program."""
        first = min([*self.own(app), *self._covering(app)], default=None)
        return None if first is None else self._actions[first]

    def note(self, app: App) -> str | None:
        if app.rule is None:
            return "Only its launcher is known, so no rule can single it out."
        own = self.own(app)
        first, action = (own[0], self._actions[own[0]]) if own else (len(self._actions), None)
        covering = min(self._covering(app), default=first)
        if covering < first and self._actions[covering] != action:
            return f"{self._describe(covering)} decides where it goes."
        for at in self._broad if own else ():
            if at < first and self._actions[at] != action:
                return f"{self._describe(at)} comes first, and takes some of its traffic."
        return None

    def place_for(self, app: App, action: str) -> int:
        """The index of the rule that its own must precede.

        It passes a rule that takes all its traffic elsewhere. It passes a broad one too, unless
        that would also pass a rule for a site. It never passes one that blocks it or is temporary.
        """
        passed = [*self._covering(app), *(at for at in self._broad if at > self._last_narrow)]
        firm = [at for at in passed if self._actions[at] == BLOCK or at in self._profile.ends]
        floor = max(firm, default=-1)
        rivals = (at for at in passed if at > floor and self._actions[at] != action)
        return min(rivals, default=len(self._actions))

    def _spellings(self, app: App) -> set[str]:
        """The rules' values that name its program, and not a folder around it."""
        return {each for each in self._values_naming(app.signs) if not each.endswith(("/", "\\"))}

    def _covering(self, app: App) -> set[int]:
        """Others' rules that take all of it: for its folder, its program or everything."""
        values = (*self._values[app.id], *self._values_naming(app.signs))
        found = {at for value in values for at in self._naming.get(value, ())}
        found.update(self._catch_alls, *(self._by_mark.get(m, ()) for m in marks_of(app.signs)))
        return found.difference(self.own(app))

    def _file(self, at: int, rule: Rule) -> None:
        parts = [part for part in parts_of(rule.condition) if part != _BEYOND_LAN]
        match parts:
            case []:
                self._catch_alls.append(at)
            case [OwnerIs(key)] if not key.startswith("user:"):
                self._naming[key.partition(":")[2]].append(at)
            case _ if all(map(_is_broad, parts)) and self._actions[at] != BLOCK:
                self._broad.append(at)
            case _:
                self._last_narrow = at

    def _add_unlisted(self) -> None:
        """A command, or an application that is gone, would otherwise have no box to clear."""
        named = (app for app in self.apps.values() if app.rule)
        known = self._claimed.union(*map(self._spellings, named))
        for value, ruled in self._naming.items():
            is_permanent = any(at not in self._profile.ends for at in ruled)
            if is_permanent and value not in known and not value.endswith(("/", "\\")):
                rule = str(OwnerIs(f"app:{value}"))
                app = App(id=value, name=value, category="other", source="rule", rule=rule)
                self.apps[value], self._values[value] = app, {value}

    def _describe(self, at: int) -> str:
        kind = "Temporary rule" if at in self._profile.ends else "Rule"
        return f"{kind} {at + 1} ({self._profile.rules[at].condition_text} -> {self._actions[at]})"


def _own_values(app: App) -> set[str]:
    if app.rule is None or app.rule == f"app:{app.id}":
        return {app.id}
    try:
        return {key.partition(":")[2] for key in parse_rule(app.rule).owners}
    except RuleError:  # a program may give itself a name that no rule can hold
        return {app.id}


def _is_broad(part: Test | Not) -> bool:
    match part:
        case OwnerIs(key):
            return key.startswith("user:")
        case AddressIn(network):
            return network.prefixlen <= 1
    return isinstance(part, Not | TransportIs)


def apps_of(
    config: Config,
    apps: Sequence[App],
    favourites: Collection[str] = (),
    warnings: Iterable[str] = (),
) -> Apps:
    """`apps` is a `Catalog.listing`. A program that only a rule names is listed too."""
    profile, starred = config.active, set(favourites)
    index = RuleIndex(profile, apps)
    entries = [
        AppEntry(
            id=app.id,
            name=app.name,
            category=app.category,
            has_icon=app.icon is not None,
            last_used=app.last_used,
            running=app.running,
            favourite=app.id in starred,
            routable=app.rule is not None,
            action=index.action(app),
            route=index.route(app),
            note=index.note(app),
        )
        for app in index.apps.values()
        if not app.hidden or app.running or app.id in starred or index.own(app)
    ]
    return Apps(
        revision=config.revision,
        mode=profile.mode,
        enabled=profile.enabled,
        apps=entries,
        presets={name: list(listed) for name, listed in all_presets(config.presets).items()},
        warnings=list(warnings),
    )


def edits_for(config: Config, apps: Sequence[App], wanted: AppRoutes) -> EditRequest:
    """The edits restate the rules of `config`, so they are tied to its revision."""
    if wanted.revision not in (None, config.revision):
        raise StaleRevision(f"{config.path} has changed since it was read; nothing was edited")
    profile = config.active
    index = RuleIndex(profile, apps)
    edits: list[Edit] = []
    dropped: set[str] = set()
    placed: dict[str, tuple[int, str]] = {}  # by condition: the index to go before, and the rule
    for identity, action in wanted.routes.items():
        if (app := index.apps.get(identity)) is None:
            raise BadInput(f"there is no application {identity!r}; refresh the list")
        own = index.own(app)
        dropped.update(profile.rules[at].text for at in own)
        if action is None:
            continue
        if app.rule is None:
            raise BadInput(f"{app.name} cannot have a rule: only its launcher is known")
        edit = route_app(app.rule, action := _checked(action))
        placed[app.rule] = min([index.place_for(app, action), *own]), _text_of(edit, app)
        if own and profile.rules[own[0]].condition_text == edit.replaces:
            edits.append(edit)  # so that a comment beside it stays
    edits += _restated(profile, dropped, placed.values(), wanted.mode or profile.mode)
    return EditRequest(edits, config.revision)


def _checked(action: str) -> str:
    with contextlib.suppress(RuleError):
        if parsed := parse_rule(f"tcp -> {action}").action:
            return parsed
    raise BadInput(f"{action!r} is not direct, block, tunnel or a node's name")


def _text_of(edit: AddRule, app: App) -> str:
    try:
        return rule_text(edit)
    except RuleError as error:
        raise BadInput(f"{app.name} cannot have a rule: {error}") from None


def _restated(
    profile: Profile, dropped: Collection[str], placed: Iterable[tuple[int, str]], mode: Mode
) -> list[Edit]:
    ahead_of: dict[int, list[str]] = defaultdict(list)
    for at, text in placed:
        ahead_of[at].append(text)
    texts: list[str] = []
    renewals: list[Edit] = []
    now = time.time()
    for at, rule in enumerate(profile.rules):
        texts += ahead_of[at]
        end, action = profile.ends.get(at), rule.action_in(profile.mode)
        if rule.text in dropped or (end is not None and end <= now):
            continue
        if rule.action_in(mode) == action:
            texts.append(rule.text)
        elif end is None:  # it names no action, and would turn around with the mode
            texts.append(replace(rule, action=action).text)
        else:  # respelled in the list, it would become permanent if it ended meanwhile
            texts.append(rule.text)
            renewals.append(AddRule(rule.condition_text, action, len(texts), end - now))
    texts += ahead_of[len(profile.rules)]
    off = (each.rule for each in profile.off if each.end is None or each.end > now)
    for number, rule in enumerate(off, 1):
        if rule.action_in(mode) != (action := rule.action_in(profile.mode)):
            renewals.append(EditRule(f"off{number}", via=action))
    return [ReplaceRules(texts), *renewals, *([SetMode(mode)] if mode != profile.mode else [])]
