"""Judges a flow by the facts known so far."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from turnout.core.compiler import Compiled
from turnout.core.facts import Fact, Facts
from turnout.core.private import PRIVATE_NETWORKS
from turnout.core.rules import AddressIn, Rule, default_action, leaves_of
from turnout.core.sets import RuleSet
from turnout.core.verdict import DIRECT, Decision, Mode, Verdict
from turnout.ext.classifier import BY_NAME, NativeClassifier
from turnout.ext.radix import RadixTree

MAX_CACHED_DECISIONS = 16_384

# Compiled ahead, so that ordinary flows never wait for it. Other situations compile on first use.
_COMMON_SITUATIONS = (0, Fact.NAME.value, BY_NAME, BY_NAME | Fact.ADDRESS.value)


class Classifier:
    """An immutable, compiled list of rules. A set that is missing or None is unknown, not empty."""

    def __init__(
        self,
        rules: Sequence[Rule],
        mode: Mode,
        sets: Mapping[str, RuleSet | None] = MappingProxyType({}),
        skipped: Collection[int] = (),  # the numbers of rules that never hold
    ) -> None:
        if mode not in ("exclusive", "inclusive"):
            raise ValueError(f"the mode is exclusive or inclusive, not {mode!r}")
        self.rules = tuple(rules)
        self.mode = mode
        self.sets = {name: sets.get(name) for rule in self.rules for name in rule.sets}
        self._verdicts = [
            *(
                Verdict(rule.action_in(mode), number, text=rule.text)
                for number, rule in enumerate(self.rules, 1)
            ),
            Verdict(DIRECT, None, "private"),
            Verdict(default_action(mode), None, "default"),
        ]
        actions = [verdict.action for verdict in self._verdicts]
        compiled = Compiled(self.rules, actions, self.sets, skipped)
        self.uses = Fact(compiled.uses)
        self.native = NativeClassifier(compiled)
        for situation in _COMMON_SITUATIONS:
            self.native.prepare(situation)
        self._decisions: dict[int | tuple[int, ...], Decision] = {}
        self._layers_beside_owners = [
            layer
            for members in filter(None, self.sets.values())
            if any(layer.owners for layer in members.layers())
            for layer in members.layers()
        ]

    def decide(self, facts: Facts) -> Decision:
        outcome = self.native.judge(facts)
        return self._decisions.get(outcome) or self._remember(outcome)

    def treatment(self, facts: Facts) -> Hashable:
        """The action, if it is settled. Else a value that is equal for two names only if, whatever
        the unknown facts turn out to be, they get the same action."""
        outcome = self.native.judge(facts)
        decision = self._decisions.get(outcome) or self._remember(outcome)
        if not decision.needs:
            return decision.certain.action
        # A rule is a conjunction, so being open says all, unless a set in it also lists apps.
        return outcome, *(bool(layer.entries(facts)) for layer in self._layers_beside_owners)

    def entries(self, rule_number: int, facts: Facts) -> list[str]:
        """The entries of that rule's sets that match, as `geosite:google: domain:google.com`."""
        if not 1 <= rule_number <= len(self.rules):
            raise IndexError(f"there is no rule {rule_number}")
        if facts.by_name and self.rules[rule_number - 1].no_resolve:
            facts = replace(facts, address=None)
        return [
            f"{name}: {'except ' * depth}{entry}"
            for name in self.rules[rule_number - 1].sets
            if (members := self.sets[name]) is not None
            for depth, layer in enumerate(members.layers())
            for entry in layer.entries(facts)
        ]

    def owner_keys(self, rule: Rule) -> frozenset[str]:
        """The tests of the owner that a rule makes, itself or through its sets."""
        loaded = filter(None, (self.sets[name] for name in rule.sets))
        layers = (layer.owners for members in loaded for layer in members.layers())
        return frozenset(rule.owners).union(*layers)

    def named_networks(self) -> Iterator[str]:
        """The destination networks that are tested outside any set. Some may repeat."""
        yield from PRIVATE_NETWORKS
        for rule in self.rules:
            for test in leaves_of(rule.condition):
                if isinstance(test, AddressIn):
                    yield str(test.network)

    def set_trees(self) -> tuple[RadixTree, ...]:
        """The networks of each set, and of each one's exceptions."""
        loaded = filter(None, (self.sets[name] for name in sorted(self.sets)))
        return tuple(tree for each in loaded for layer in each.layers() for tree in layer.trees())

    def _remember(self, outcome: int | tuple[int, ...]) -> Decision:
        rule, needs, *doubts = (outcome, 0) if isinstance(outcome, int) else outcome
        firsts: dict[str, Verdict] = {}
        for index in sorted(doubts):
            firsts.setdefault(self._verdicts[index].action, self._verdicts[index])
        if len(self._decisions) >= MAX_CACHED_DECISIONS:
            self._decisions.clear()
        decision = Decision((*firsts.values(), self._verdicts[rule]), Fact(needs))
        self._decisions[outcome] = decision
        return decision
