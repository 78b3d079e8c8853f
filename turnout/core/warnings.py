"""Finds rules that are valid but probably do not do what their author meant."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from ipaddress import ip_network
from typing import Literal, NamedTuple

from turnout.core.circumstances import is_schedule, minutes_of_week
from turnout.core.private import PRIVATE_NETWORKS
from turnout.core.relations import ANCHORED_KINDS, implies, overlap, wider_owners, within
from turnout.core.rules import (
    AddressIn,
    DayIn,
    InSet,
    NameIs,
    Network,
    Not,
    OnNetwork,
    OwnerIs,
    PortIn,
    Private,
    ProtocolIn,
    Rule,
    SourceIn,
    SourcePortIn,
    Test,
    TimeIn,
    leaves_of,
    parts_of,
)
from turnout.core.verdict import DIRECT, TUNNEL, Mode, kind_of

MAX_COMPARISONS = 64  # for one rule and one key, so that the search stays near-linear
_PORT_BLOCK = 16
_PRIVATE = [ip_network(network) for network in PRIVATE_NETWORKS]
_LAN = [
    network
    for network in _PRIVATE
    if not (network.is_loopback or network.is_multicast or network.is_reserved)
]


class RuleWarning(NamedTuple):
    number: int  # of the rule, from 1
    kind: Literal["tunnels_lan", "shadowed"]
    text: str  # only to be shown
    shadowed_by: int | None = None  # the earlier rule's number


def rule_warnings(rules: Sequence[Rule], mode: Mode) -> list[RuleWarning]:
    """What is wrong with the rules, in their order."""
    found = [*_tunnelling_lan(rules, mode), *_shadowed(rules, mode)]
    return sorted(found, key=lambda warning: warning.number)


def warnings_around(rules: Sequence[Rule], number: int, mode: Mode) -> Iterator[RuleWarning]:
    """What is wrong with one rule, and the later ones that it shadows. One pass over the rest."""
    rule, earlier = rules[number - 1], rules[: number - 1]
    for by, cover in enumerate(earlier, 1):
        if covers(cover, rule):
            yield _shadow(number, rule, by, cover, mode)
            return
    if any(_tunnelling_lan([rule], mode)):
        shields = [r for r in earlier if isinstance(r.condition, Private | InSet | AddressIn)]
        harmless = [Rule(shield.condition, DIRECT) for shield in shields]
        yield from (
            found._replace(number=number) for found in _tunnelling_lan([*harmless, rule], mode)
        )
    for later_number, later in enumerate(rules[number:], number + 1):
        if covers(rule, later):
            yield _shadow(later_number, later, number, rule, mode)


def _shadowed(rules: Sequence[Rule], mode: Mode) -> Iterator[RuleWarning]:
    earlier = _EarlierRules()
    for number, rule in enumerate(rules, 1):
        found = earlier.covering(rule)
        if found is None:
            earlier.add(number, rule)
            continue
        yield _shadow(number, rule, *found, mode)


def _shadow(number: int, rule: Rule, by: int, cover: Rule, mode: Mode) -> RuleWarning:
    same = cover.action_in(mode) == rule.action_in(mode)
    advice = "it can be removed" if same else "move it above that rule"
    text = f"'{rule}' is shadowed by rule {by} ('{cover}') and never matches: {advice}"
    return RuleWarning(number, "shadowed", text, by)


class _EarlierRules:
    """Files each rule under one of its conditions, where any narrower condition will look."""

    def __init__(self) -> None:
        self._filed: dict[Hashable, list[tuple[int, Rule]]] = {}
        self._load: Counter[Hashable] = Counter()
        self._prefix_lengths: set[int] = set()
        self._keyword_lengths: set[int] = set()

    def add(self, number: int, rule: Rule) -> None:
        choices = [self._own_keys(part) for part in parts_of(rule.condition)]
        for key in min(choices, key=lambda keys: max(self._load[key] for key in keys)):
            self._filed.setdefault(key, []).append((number, rule))
            self._load[key] += 1

    def covering(self, rule: Rule) -> tuple[int, Rule] | None:
        wider = (
            (number, other)
            for part in parts_of(rule.condition)
            for key in self._wider_keys(part)
            for number, other in self._filed.get(key, [])[:MAX_COMPARISONS]
            if covers(other, rule)
        )
        return min(wider, key=lambda pair: pair[0], default=None)

    def _own_keys(self, part: Test | Not) -> list[Hashable]:
        match part:
            case NameIs(kind, value) if kind != "regexp":
                if kind == "keyword":
                    self._keyword_lengths.add(len(value))
                return [value]
            case AddressIn(network) | SourceIn(network):
                self._prefix_lengths.add(network.prefixlen)
                return [_network_key(network, network.prefixlen)]
            case ProtocolIn(protocols):
                return [ProtocolIn((each,)) for each in protocols]
            case PortIn(ranges) | SourcePortIn(ranges):
                return [
                    block
                    for first, last in ranges
                    for block in range(first // _PORT_BLOCK, last // _PORT_BLOCK + 1)
                ]
            case Not() | TimeIn() | DayIn() | OnNetwork():
                return [Not]
        return [part]

    def _wider_keys(self, part: Test | Not) -> Iterator[Hashable]:
        yield Not
        match part:
            case NameIs(kind, value) if kind != "regexp":
                for length in self._keyword_lengths:
                    yield from (value[at : at + length] for at in range(len(value) - length + 1))
                while value and kind in ANCHORED_KINDS:
                    yield value
                    value = value.partition(".")[2]
            case AddressIn(network) | SourceIn(network):
                lengths = (n for n in self._prefix_lengths if n <= network.prefixlen)
                yield from (_network_key(network, length) for length in lengths)
            case ProtocolIn(protocols):
                yield ProtocolIn(protocols[:1])
            case PortIn(ranges) | SourcePortIn(ranges):
                yield ranges[0][0] // _PORT_BLOCK
            case InSet(reference):
                yield from (part, InSet(reference.partition("@")[0]))
            case OwnerIs(key):
                yield from map(OwnerIs, wider_owners(key))
            case _:
                yield part


def _network_key(network: Network, length: int) -> Hashable:
    return network.version, length, int(network.network_address) >> network.max_prefixlen - length


def covers(wide: Rule, narrow: Rule) -> bool:
    """Whether `wide` matches every flow that `narrow` does."""
    if (
        wide.no_resolve
        and not narrow.no_resolve
        and any(map(_may_resolve, leaves_of(wide.condition)))
    ):
        return False
    if narrow.no_resolve and not wide.no_resolve:
        # Without its networks, or those of its exceptions, a list can give the other answer.
        lists = (test for test in leaves_of(wide.condition) if isinstance(test, InSet))
        if any(test.reference.startswith("list:") for test in lists):
            return False
    parts = parts_of(narrow.condition)
    needs = parts_of(wide.condition)
    return all(
        is_schedule(need) or any(implies(part, need) for part in parts) for need in needs
    ) and not minutes_of_week(parts) & ~minutes_of_week(needs)


def _may_resolve(test: Test) -> bool:
    if isinstance(test, InSet):
        return not test.reference.startswith("geosite:")
    return isinstance(test, AddressIn)


def _tunnelling_lan(rules: Sequence[Rule], mode: Mode) -> Iterator[RuleWarning]:
    exposed = _LAN
    for number, rule in enumerate(rules, 1):
        parts = parts_of(rule.condition)
        if kind_of(rule.action_in(mode)) == TUNNEL and any(
            all(_lets_in(part, network) for part in parts) for network in exposed
        ):
            advice = "add `not private` to it, or put `private -> direct` above it"
            text = f"'{rule}' also takes private (LAN) destinations into a tunnel: {advice}"
            yield RuleWarning(number, "tunnels_lan", text)
        elif rule.condition in (Private(), InSet("geoip:private")):
            return
        elif isinstance(rule.condition, AddressIn):
            exposed = [lan for lan in exposed if not within(lan, rule.condition.network)]


def _lets_in(part: Test | Not, lan: Network) -> bool:
    """Whether flows to `lan` can meet the condition without its naming them."""
    match part:
        case AddressIn(network):
            return overlap(network, lan) and not any(within(network, own) for own in _PRIVATE)
        case Not(AddressIn(network)):
            return not within(lan, network)
        case Not(Private() | InSet("geoip:private")) | NameIs() | InSet() | Private():
            return False
    return True
