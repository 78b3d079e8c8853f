"""Everything that decides a route, as one value that a reload replaces whole.

A snapshot is complete once it is made, so make one for new rules off the event loop. Copying
one with `replace`, as a pause or a pin does, keeps what was derived from the rules.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from turnout.config.compiled import classifier_for, load_sets
from turnout.config.model import Config
from turnout.core.circumstances import Circumstances
from turnout.core.classifier import Classifier
from turnout.core.facts import UNKNOWN, Fact, Facts, Unknown
from turnout.core.networks import UNIDENTIFIED, Attachment
from turnout.core.private import is_private_address, is_private_name
from turnout.core.rules import NETWORK_SETS, MacIs, Rule, leaves_of
from turnout.core.sets import RuleSet
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, Decision, Verdict, kind_of
from turnout.router.flow import NO_FACTS
from turnout.router.local import is_ours

# Every other field of a snapshot overrides them.
_RULE_FIELDS = ("config", "classifier", "derived", "dns_sets")


class PossibleTunnels:
    """Rules that a DNS query cannot test, and that may send the name's traffic into a tunnel.

    They are compiled alone, since an earlier rule with the same action would hide them.
    """

    def __init__(self, classifier: Classifier, is_wanted: Callable[[Rule], object]) -> None:
        chosen = [
            (number, replace(rule, action=classifier.action_of(rule)))
            for number, rule in enumerate(classifier.rules, 1)
            if is_wanted(rule) and kind_of(classifier.action_of(rule)) == TUNNEL
        ]
        self._numbers = [number for number, _ in chosen]
        rules = [rule for _, rule in chosen]
        self._classifier = (
            Classifier(rules, "inclusive", classifier.sets, circumstances=classifier.circumstances)
            if rules
            else None
        )

    def before(self, verdict: Verdict, facts: Facts) -> Iterable[Verdict]:
        """Those ahead of `verdict` that could take a name, at an address that no rule lists."""
        if self._classifier is None:
            return
        for candidate in self._classifier.decide(replace(facts, address=None)).candidates:
            if candidate.rule is not None:
                number = self._numbers[candidate.rule - 1]
                if verdict.rule is None or number < verdict.rule:
                    yield Verdict(candidate.action, number)


@dataclass(frozen=True, slots=True)
class Pin:
    """A verdict that outranks the rules, for flows whose owner holds the key."""

    key: str
    verdict: Verdict


class Derived:
    """What follows from a classifier alone, and is too slow to work out on the event loop."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        self.rule_keys = frozenset[str]().union(*map(classifier.owner_keys, classifier.rules))
        self.app_tunnels = PossibleTunnels(classifier, classifier.owner_keys)
        self.mac_tunnels = (
            PossibleTunnels(classifier, _tests_mac) if Fact.MAC in classifier.uses else None
        )
        # A country's networks are left out, since they never choose a name's resolver.
        sets = classifier.sets
        missing = {
            name for name in sets if sets[name] is None and not name.startswith(NETWORK_SETS)
        }
        unsure = {classifier.rules[n - 1] for n, on in classifier.in_force.items() if on is None}
        self.unloaded_tunnels = PossibleTunnels(
            classifier,
            lambda rule: (
                (missing and missing.intersection(rule.sets)) or (unsure and rule in unsure)
            ),
        )
        lasting = classifier.under(Circumstances())
        self.lasting = None if lasting is classifier else Derived(lasting)


_NO_RULES = Derived(Classifier((), "exclusive"))


@dataclass(frozen=True, eq=False)
class Snapshot:
    config: Config
    classifier: Classifier
    paused: bool = False
    pins: tuple[Pin, ...] = ()
    derived: Derived = field(default=_NO_RULES, repr=False, kw_only=True)
    # The sets of `dns.names`; None for one that has not arrived.
    dns_sets: Mapping[str, RuleSet | None] = field(default_factory=dict, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.derived.classifier is not self.classifier:
            object.__setattr__(self, "derived", Derived(self.classifier))
        if self.pins:
            pins = tuple(Pin(pin.key, self.as_chosen(pin.verdict)) for pin in self.pins)
            object.__setattr__(self, "pins", pins)

    def as_chosen(self, verdict: Verdict) -> Verdict:
        """For a verdict that no rule gave: direct or block, if its manual group chose that."""
        return replace(verdict, action=self.classifier.aliases.get(verdict.action, verdict.action))

    @property
    def rule_keys(self) -> frozenset[str]:
        """Every test of the owner that the rules make."""
        return self.derived.rule_keys

    @property
    def overrides(self) -> dict[str, object]:
        """The fields that outrank the rules and are set. A new field counts with no change here."""
        return {
            each.name: value
            for each in fields(self)
            if each.name not in _RULE_FIELDS and (value := getattr(self, each.name)) != each.default
        }

    @property
    def rules_alone_decide(self) -> bool:
        """Whether the classifier's verdict is final. Only then may a fast path skip `decide`."""
        return not self.overrides and self.config.kill_switch != "lockdown"

    @property
    def lasting(self) -> "Snapshot":
        """With the time and the network unknown: what it settles holds always and everywhere."""
        return self._lasting or self

    @cached_property
    def _lasting(self) -> "Snapshot | None":
        if (derived := self.derived.lasting) is None:
            return None
        return replace(self, classifier=derived.classifier, derived=derived)

    def under(self, circumstances: Circumstances) -> "Snapshot":
        """For another time or network: this one, if that changes no rule."""
        classifier = self.classifier.under(circumstances)
        return self if classifier is self.classifier else replace(self, classifier=classifier)

    def without_overrides(self) -> "Snapshot":
        return Snapshot(self.config, self.classifier, derived=self.derived, dns_sets=self.dns_sets)

    def pauses(self, facts: Facts) -> bool:
        """A pause lets out this machine's own traffic, and no other host's."""
        return self.paused and isinstance(facts.source, str) and is_ours(facts.source)

    def route(self, verdict: Verdict, facts: Facts) -> str:
        if self.paused and self.pauses(facts):
            return DIRECT
        if verdict.action == DIRECT and self.config.kill_switch == "lockdown":
            return DIRECT if verdict.reason == "portal" or _is_private(facts) else BLOCK
        if verdict.action == TUNNEL:
            return self.config.selected or TUNNEL
        return verdict.action

    def allows(self, route: str, node: str) -> bool:
        """Whether a flow that goes by `node` may stay there, whatever a group picks by now."""
        group = self.config.groups.get(route)
        is_member = group is not None and node in group.nodes and node not in group.out_of_use
        return node == route or is_member

    def decide(self, facts: Facts, possible_names: tuple[str | None, ...] = ()) -> Decision:
        """The decision of the pins, and then of the rules."""
        if not self.pins or facts.owner is None:
            return self._by_rules(facts, possible_names)
        if facts.owner is not UNKNOWN:
            for pin in self.pins:
                if pin.key in facts.owner:
                    return Decision((pin.verdict,), NO_FACTS)
            return self._by_rules(facts, possible_names)
        decision = self._by_rules(facts, possible_names)
        rivals = [
            pin.verdict
            for pin in self.pins
            if decision.needs
            or pin.verdict.action != decision.certain.action
            or pin.verdict.reason == "portal"
        ]
        if not rivals:
            return decision
        # Of equally protective candidates the first wins, and that must not be the portal's.
        candidates = (*decision.candidates, *rivals, decision.certain)
        return Decision(candidates, decision.needs | Fact.OWNER)

    def _by_rules(self, facts: Facts, possible_names: tuple[str | None, ...]) -> Decision:
        """For an unknown name, the decision over each name that it may be."""
        if self.config.dns.hosts and facts.by_name and self._is_fixed_and_private(facts):
            facts = replace(facts, by_name=False)  # so that `private` sees it, as at the gateway
        if facts.name is not UNKNOWN or not possible_names:
            return self.classifier.decide(facts)
        decisions = [self.classifier.decide(replace(facts, name=name)) for name in possible_names]
        needs = NO_FACTS
        for decision in decisions:
            needs |= decision.needs
        candidates = tuple(dict.fromkeys(v for d in decisions for v in d.candidates))
        if len({verdict.action for verdict in candidates}) == 1:
            return decisions[-1]
        if len(set(decisions)) > 1:
            needs |= Fact.NAME
        return Decision(candidates, needs)

    def _is_fixed_and_private(self, facts: Facts) -> bool:
        name, address = facts.name, facts.address
        if not (isinstance(name, str) and isinstance(address, str) and is_private_address(address)):
            return False
        return address in (self.config.dns.fixed_addresses(name) or ())


def load_snapshot(
    config: Config,
    previous: Snapshot | None = None,
    *,
    unattended: bool = False,
    attachment: Attachment = UNIDENTIFIED,
) -> Snapshot:
    """Loads the sets and compiles the rules, reusing what `previous` has of them."""
    before = {**previous.dns_sets, **previous.classifier.sets} if previous else {}
    sets = load_sets(config, before, unattended=unattended)
    classifier = classifier_for(config, sets, previous.classifier if previous else None, attachment)
    dns_sets = {each.reference: sets[each.reference] for each in config.dns.sets}
    return Snapshot(config, classifier, dns_sets=dns_sets)


def facts_of_address(address: str, name: str | None = None) -> Facts:
    """What holds for every flow to an address, whoever starts it."""
    return Facts(
        name,
        address,
        UNKNOWN,
        UNKNOWN,
        UNKNOWN,
        UNKNOWN,
        UNKNOWN,
        source_port=UNKNOWN,
        protocol=UNKNOWN,
    )


def facts_of_name(
    name: str, source: str | Unknown = UNKNOWN, mac: str | Unknown | None = UNKNOWN
) -> Facts:
    """What a DNS query tells of the flows that will follow it."""
    return Facts(
        name,
        UNKNOWN,
        UNKNOWN,
        UNKNOWN,
        source,
        mac,
        UNKNOWN,
        by_name=True,
        source_port=UNKNOWN,
        protocol=UNKNOWN,
    )


def _tests_mac(rule: Rule) -> bool:
    members = (member for device in rule.devices for member in device.members)
    return any(isinstance(test, MacIs) for test in (*leaves_of(rule.condition), *members))


def _is_private(facts: Facts) -> bool:
    if facts.by_name and isinstance(facts.name, str) and is_private_name(facts.name):
        return True
    return isinstance(facts.address, str) and is_private_address(facts.address)
