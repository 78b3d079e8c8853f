"""Proposes rules from usage, categories and the user's profiles. It changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from turnout.apps.choices import route_app, rule_text
from turnout.apps.model import App
from turnout.config.edits import AddRule, ProfileContents
from turnout.core.grammar import RuleError, parse_rule
from turnout.core.names import registrable
from turnout.core.rules import NameIs, Not, OwnerIs, Private, default_action, leaves_of, parts_of
from turnout.core.usage import Tally, Usage
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL

MAX_SUGGESTIONS = 10  # for apps, and as many for names
BUSY_FLOWS = 10  # with fewer, use alone is no reason for a rule

_USUAL_ROUTES = {
    "browser": (TUNNEL, "a browser shows the network every site that you visit"),
    "messaging": (TUNNEL, "a messenger shows the network which service you talk on, and when"),
    "email": (TUNNEL, "a mail program shows the network where your mail is kept"),
    "file-sharing": (TUNNEL, "file sharing shows your address to every peer"),
    "game": (DIRECT, "games suffer from a tunnel's delay"),
    "media": (DIRECT, "streaming uses much of a tunnel's bandwidth"),
}
# From the strongest reason to the weakest.
_CHOSEN_BEFORE, _LIKE_OTHERS, _USUAL = range(3)


@dataclass(frozen=True, slots=True)
class Suggestion:
    edit: AddRule
    why: str
    rank: tuple[int, int]  # the lowest is shown first
    app_id: str | None = None

    @property
    def rule(self) -> str:
        return rule_text(self.edit)


@dataclass(frozen=True, slots=True)
class _Choice:
    action: str
    profile: str


class _Choices:
    """What the user's rules say of whole apps and names."""

    def __init__(self, profiles: Mapping[str, ProfileContents], active: str) -> None:
        self.unlisted = default_action(profiles[active].mode)
        self.settled: set[str] = set()  # what any rule of the active profile mentions
        self.apps: dict[str, _Choice] = {}
        self.names: dict[str, _Choice] = {}
        for name in sorted(profiles, key=lambda name: name != active):
            for rule in map(parse_rule, profiles[name].rules):
                choice = _Choice(rule.action_in(profiles[name].mode), name)
                match [part for part in parts_of(rule.condition) if part != Not(Private())]:
                    case [OwnerIs(key)] if not key.startswith("user:"):
                        self.apps.setdefault(_program(key), choice)
                    case [NameIs("suffix", value)]:
                        self.names.setdefault(value, choice)
                if name == active:
                    self.settled.update(map(_program, rule.owners))
                    tests = leaves_of(rule.condition)
                    self.settled.update(t.value for t in tests if isinstance(t, NameIs))


def suggest(
    apps: Iterable[App], usage: Usage, profiles: Mapping[str, ProfileContents], active: str
) -> list[Suggestion]:
    """Leaves out what the active profile has a rule for, and rules that would change no route."""
    choices = _Choices(profiles, active)
    chosen: list[Suggestion] = []
    for found in (_for_apps(list(apps), usage, choices), _for_names(usage, choices)):
        useful = {each.edit.rule: each for each in found if each.edit.via != choices.unlisted}
        chosen += sorted(useful.values(), key=lambda s: (s.rank, s.edit.rule))[:MAX_SUGGESTIONS]
    return chosen


def _program(key: str) -> str:
    return "app:" + key.partition(":")[2].lower()


def _keys_of(app: App) -> list[str]:
    """The ways in which a rule may name it."""
    signs = app.signs
    own = parse_rule(app.rule).owners if app.rule else ()
    names = [app.id, *signs.paths, *(PurePath(path).name for path in signs.paths), *signs.names]
    return [*map(_program, own), *(_program(f"app:{name}") for name in names)]


def _for_apps(apps: list[App], usage: Usage, choices: _Choices) -> Iterator[Suggestion]:
    used = {_program(f"app:{name}"): tally for name, tally in usage.apps.items()}
    keyed = [(app, _keys_of(app)) for app in apps]
    peers: dict[str, list[tuple[App, _Choice]]] = defaultdict(list)
    for app, keys in keyed:
        choice = next(filter(None, map(choices.apps.get, keys)), None)
        if choice and choice.action != BLOCK and app.category not in ("other", "system"):
            peers[app.category].append((app, choice))
    habits = {category: _habit(routed) for category, routed in peers.items()}
    for app, keys in keyed:
        if app.rule is None or not choices.settled.isdisjoint(keys):
            continue
        if choice := next(filter(None, map(choices.apps.get, keys)), None):
            strength, action = _CHOSEN_BEFORE, choice.action
            why = f"you chose {action} for {app.name} in profile {choice.profile}"
        elif app.category in habits:
            strength, (action, peer) = _LIKE_OTHERS, habits[app.category]
            why = f"you chose {action} for {peer}, and {app.name} is also in {app.category}"
        elif app.category in _USUAL_ROUTES:
            strength, (action, reason) = _USUAL, _USUAL_ROUTES[app.category]
            why = f"{app.name} is in {app.category}, and {reason}"
        else:
            continue
        flows = next(filter(None, map(used.get, keys)), Tally()).flows
        if flows:
            why += f"; {_connections(flows)} from it so far"
        elif app.running:
            why += "; it is running now"
        rank = strength, -flows - app.running
        yield Suggestion(route_app(app.rule, action), why, rank, app.id)


def _habit(routed: list[tuple[App, _Choice]]) -> tuple[str, str]:
    """The commonest action among a category's apps, and one that has it."""
    [(action, _)] = Counter(choice.action for _, choice in routed).most_common(1)
    return action, next(app.name for app, choice in routed if choice.action == action)


def _for_names(usage: Usage, choices: _Choices) -> Iterator[Suggestion]:
    chosen_below = {registrable(name): name for name in reversed(choices.names)}
    brands = {site.partition(".")[0]: name for site, name in chosen_below.items() if site}
    for site, tally in usage.names.items():
        if site in choices.settled or registrable(site) is None:  # it may be a suffix by now
            continue
        name, seen = site, f"{_connections(tally.unmatched)} that no rule matched"
        earlier = site if site in choices.names else chosen_below.get(site)
        if earlier is not None and earlier not in choices.settled:
            name, choice = earlier, choices.names[earlier]
            strength, action = _CHOSEN_BEFORE, choice.action
            why = f"you chose {action} for it in profile {choice.profile}"
            why += f"; {_connections(tally.flows)} to {site} so far"
        elif tally.unmatched and earlier is None and (like := brands.get(site.partition(".")[0])):
            strength, action = _LIKE_OTHERS, choices.names[like].action
            why = f"you chose {action} for {like}, a similar name; {seen}"
        elif tally.unmatched >= BUSY_FLOWS and choices.unlisted == DIRECT:
            strength, action, why = _USUAL, TUNNEL, f"{seen} went direct, in the network's view"
        elif tally.unmatched >= BUSY_FLOWS:
            strength, action = _USUAL, DIRECT
            why = f"{seen} took the tunnel; direct is quicker, but the site sees your address"
        else:
            continue
        try:
            condition = parse_rule(f"domain:{name}").condition
        except RuleError:
            continue  # a client may ask for a name that no rule can hold
        if isinstance(condition, NameIs):
            yield Suggestion(AddRule(str(condition), action), why, (strength, -tally.flows))


def _connections(count: int) -> str:
    return f"{count} connection{'s' * (count != 1)}"
