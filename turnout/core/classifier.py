"""Compiles rules, and judges a flow by the facts known so far.

`Compiled` turns rules and sets into indexes of atoms, and a term over those atoms for each rule. A
`Plan` specialises the terms for one situation: the facts that are unknown in it. Tests on those
facts become constants, so rules that differ only there fall into one group, which is evaluated
once. Each group is filed under triggers, one of which must fire for it not to be false. That keeps
a decision's cost apart from the number of rules. `turnout.ext.classifier` runs the plans.
"""

from array import array
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from types import MappingProxyType
from typing import Any, Final, NamedTuple

from turnout.core.circumstances import Circumstances, has_circumstances
from turnout.core.facts import Fact, Facts
from turnout.core.private import PRIVATE_NETWORKS, PRIVATE_SUFFIXES
from turnout.core.regexes import RegexSet
from turnout.core.rules import (
    NETWORK_SETS,
    AddressIn,
    AllOf,
    Condition,
    DayIn,
    DeviceIs,
    InSet,
    MacIs,
    NameIs,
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
    TransportIs,
    default_action,
    leaves_of,
)
from turnout.core.sets import TRIE_KINDS, RuleSet, as_prefix
from turnout.core.verdict import DIRECT, Decision, Mode, Verdict
from turnout.ext.classifier import (
    ALL,
    ALWAYS,
    ANY,
    ATOM,
    BY_NAME,
    DOUBT,
    NOT,
    PENDING_REGEXES,
    PORT,
    PORT_BUCKETS,
    PRIVATE_NAME,
    PROTOCOL,
    PROTOCOLS,
    REGEX,
    SOURCE_PORT,
    TRANSPORT,
    TRANSPORTS,
    NativeClassifier,
)
from turnout.ext.keywords import KeywordAutomaton
from turnout.ext.radix import RadixBuilder, RadixTree
from turnout.ext.trie import SUFFIX, SuffixTrie, TrieBuilder

MAX_CACHED_DECISIONS = 16_384

# Compiled ahead, so that ordinary flows never wait for it. Other situations compile on first use.
_COMMON_SITUATIONS = (0, Fact.NAME.value, BY_NAME, BY_NAME | Fact.ADDRESS.value)

IF_BY_NAME: Final = -1  # its operands are the terms for a flow asked for by name, and for others
_MAX_TRIGGER_PORTS = 64

# An index kept apart costs every decision a look-up; a merged one costs every edit a copy.
MAX_INDEXES_APART = 4
MIN_NAMES_APART = 50_000
MIN_NETWORKS_APART = 5_000

_PRIVATE_ADDRESS = PRIVATE_NAME + 1
_ANY_CIRCUMSTANCES = Circumstances()


class Classifier:
    """An immutable, compiled list of rules. A set that is missing or None is unknown, not empty."""

    def __init__(
        self,
        rules: Sequence[Rule],
        mode: Mode,
        sets: Mapping[str, RuleSet | None] = MappingProxyType({}),
        skipped: Collection[int] = (),  # the numbers of rules that never hold
        aliases: Mapping[str, str] = MappingProxyType({}),  # actions that stand for others
        circumstances: Circumstances = _ANY_CIRCUMSTANCES,
    ) -> None:
        if mode not in ("exclusive", "inclusive"):
            raise ValueError(f"the mode is exclusive or inclusive, not {mode!r}")
        self.rules = tuple(rules)
        self.mode, self.aliases = mode, aliases
        self.skipped, self.circumstances = skipped, circumstances
        # By number, for each rule with `time:`, `day:` or `network:`. None: it is unknown.
        self.in_force = {
            number: circumstances.allow(rule.condition)
            for number, rule in enumerate(self.rules, 1)
            if has_circumstances(rule.condition)
        }
        self.sets = {name: sets.get(name) for rule in self.rules for name in rule.sets}
        self._verdicts = [
            *(
                Verdict(self.action_of(rule), number, text=rule.text)
                for number, rule in enumerate(self.rules, 1)
            ),
            Verdict(DIRECT, None, "private"),
            Verdict(aliases.get(default_action(mode), default_action(mode)), None, "default"),
        ]
        actions = [verdict.action for verdict in self._verdicts]
        compiled = Compiled(self.rules, actions, self.sets, skipped, self.in_force)
        self.uses = Fact(compiled.uses)
        self.native = NativeClassifier(compiled)
        for situation in _COMMON_SITUATIONS:
            self.native.prepare(situation)
            self.native.prepare(situation | Fact.PROTOCOL.value)
        self._decisions: dict[int | tuple[int, ...], Decision] = {}
        self._layers_beside_owners = [
            layer
            for members in filter(None, self.sets.values())
            if any(layer.owners for layer in members.layers())
            for layer in members.layers()
        ]

    def holds_under(self, circumstances: Circumstances) -> bool:
        """Whether the same rules are in force at that time and on that network."""
        return all(
            circumstances.allow(self.rules[number - 1].condition) is truth
            for number, truth in self.in_force.items()
        )

    def under(self, circumstances: Circumstances) -> "Classifier":
        """The classifier for another time or network: this one, if that changes no rule."""
        if self.holds_under(circumstances):
            return self
        return Classifier(
            self.rules, self.mode, self.sets, self.skipped, self.aliases, circumstances
        )

    def action_of(self, rule: Rule) -> str:
        action = rule.action_in(self.mode)
        return self.aliases.get(action, action)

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


class Term(NamedTuple):
    operation: int
    operands: tuple[Any, ...]  # numbers for a test, otherwise terms
    varies: int = 0  # the bits of a situation that change the term


TRUE: Final = Term(ALL, ())
FALSE: Final = Term(ANY, ())


def doubt(fact: int) -> Term:
    return Term(DOUBT, (fact,))


def if_by_name(then: Term, otherwise: Term) -> Term:
    return Term(IF_BY_NAME, (then, otherwise), BY_NAME | then.varies | otherwise.varies)


def negate(term: Term) -> Term:
    if term.operation == DOUBT:
        return term
    return FALSE if term == TRUE else TRUE if term == FALSE else Term(NOT, (term,), term.varies)


def join(operation: int, terms: Iterable[Term]) -> Term:
    neutral, decisive = (TRUE, FALSE) if operation == ALL else (FALSE, TRUE)
    kept: list[Term] = []
    varies = 0
    for term in terms:
        if term == decisive:
            return decisive
        if term != neutral and term not in kept:
            kept.append(term)
            varies |= term.varies
    return kept[0] if len(kept) == 1 else Term(operation, tuple(kept), varies)


_DOUBTS = {int(fact): doubt(int(fact)) for fact in Fact}


def _specialise(term: Term, situation: int) -> Term:
    operation, operands, varies = term
    if not varies & (situation | BY_NAME):
        return term
    if operation == IF_BY_NAME:
        return _specialise(operands[0 if situation & BY_NAME else 1], situation)
    if operation == NOT:
        return negate(_specialise(operands[0], situation))
    if operation in (ALL, ANY):
        return join(operation, [_specialise(operand, situation) for operand in operands])
    return _DOUBTS[varies]


def _encode(term: Term) -> list[int]:
    operation, operands, _ = term
    if operation in (NOT, ALL, ANY):
        operands = tuple(chain.from_iterable(map(_encode, operands)))
    return [operation, len(operands) + 2, *operands]


class Plan:
    """The arrays that `turnout.ext.classifier` runs."""

    def __init__(
        self, terms: Sequence[Term], actions: Sequence[int], atom_count: int, situation: int
    ) -> None:
        self._atom_count = atom_count
        groups: dict[tuple[Term, int], list[int]] = {}
        sure: dict[int, int] = {}  # the first rule that an atom makes true by itself
        for rule, term in enumerate(terms):
            if (term := _specialise(term, situation)) == TRUE:
                break
            if term.operation == ATOM:
                sure.setdefault(term.operands[0], rule)
            elif term != FALSE:
                groups.setdefault((term, actions[rule]), []).append(rule)
        # The last term is always true, so `rule` is where every search ends at the latest.
        self.heads = array("I", (rule, 0)) * (atom_count + PENDING_REGEXES + 2)
        for atom, first in sure.items():
            self.heads[2 * atom] = first

        choices = [self._trigger_choices(term) for term, _ in groups]
        load = Counter(chain.from_iterable(chain.from_iterable(choices)))
        load[atom_count + PENDING_REGEXES] = len(groups)

        self.code, self.groups, self.rules = array("I"), array("I"), array("I")
        filed: dict[int, list[int]] = {}
        for number, ((term, _), rules) in enumerate(groups.items()):
            start = len(self.rules)
            self.groups.extend((rules[0], len(self.code), start, start + len(rules)))
            self.rules.extend(rules)
            self.code.extend(_encode(term))
            options = choices[number] or [[atom_count + ALWAYS]]
            if len(options) > 1:
                options.sort(key=lambda triggers: max(map(load.__getitem__, triggers)))
            for trigger in options[0]:
                filed.setdefault(trigger, []).append(number)

        sizes = [0] * (atom_count + PENDING_REGEXES + 1)
        for trigger, numbers in filed.items():
            sizes[trigger] = len(numbers)
        self.heads[1::2] = array("I", accumulate(sizes, initial=0))
        self.triggered = array("I", chain.from_iterable(map(filed.__getitem__, sorted(filed))))

    def _trigger_choices(self, term: Term) -> list[list[int]]:
        """Lists of triggers. The term is false unless one trigger of each list fires."""
        operation, operands, _ = term
        if operation == ATOM:
            return [[operands[0]]]
        if operation == REGEX:
            return [[operands[0], self._atom_count + PENDING_REGEXES]]
        if operation == PORT:
            ranges = [range(a, b + 1) for a, b in zip(operands[::2], operands[1::2], strict=True)]
            if sum(map(len, ranges)) <= _MAX_TRIGGER_PORTS:
                return [list({self._atom_count + port % PORT_BUCKETS for port in chain(*ranges)})]
        elif operation == ALL:
            return [choice for operand in operands for choice in self._trigger_choices(operand)]
        elif operation == ANY:
            branches = [self._trigger_choices(operand) for operand in operands]
            if all(branches):
                return [list({trigger for choices in branches for trigger in choices[0]})]
        return []


# These never vary: `private` is false, not unknown, when the destination is missing.
_PRIVATE = if_by_name(Term(ATOM, (PRIVATE_NAME,)), Term(ATOM, (_PRIVATE_ADDRESS,)))


class Compiled:
    """`actions` has one for each rule, then for `private` and for the default."""

    def __init__(
        self,
        rules: Sequence[Rule],
        actions: Sequence[str],
        sets: Mapping[str, RuleSet | None],
        skipped: Collection[int] = (),
        in_force: Mapping[int, bool | None] = MappingProxyType({}),
    ) -> None:
        self.uses = 0
        self.atom_count = _PRIVATE_ADDRESS + 1
        self._sets = sets
        self._names, self._networks, self._sources = TrieBuilder(), RadixBuilder(), RadixBuilder()
        self._keywords: list[tuple[bytes, int]] = []
        self._regexes: dict[str, list[int]] = {}
        self._owners: dict[str, list[int]] = {}
        self._tests: dict[Test, Term] = {}
        self._without_networks: dict[str, Term] = {}
        self.tries: list[tuple[SuffixTrie, int]] = []
        self.trees: list[tuple[RadixTree, int]] = []
        self._trie_sizes: dict[int, int] = {}

        for suffix in PRIVATE_SUFFIXES:
            self._names.add(suffix, SUFFIX, PRIVATE_NAME)
        for network in PRIVATE_NETWORKS:
            self._networks.add(*as_prefix(network), _PRIVATE_ADDRESS)
        terms = (
            FALSE if number in skipped else self._rule_if(rule, in_force.get(number, True))
            for number, rule in enumerate(rules, 1)
        )
        self._terms = [*terms, _PRIVATE, TRUE]
        numbers: dict[str, int] = {}
        self.actions = array("I", [numbers.setdefault(name, len(numbers)) for name in actions])

        self._merge_small_sets()
        self.sources = self._sources.build()
        self.keywords = KeywordAutomaton(self._keywords)
        self._regex_set = RegexSet(list(self._regexes))
        self._regex_atoms = list(self._regexes.values())
        del self._networks, self._sources, self._keywords, self._tests, self._without_networks

    def plan(self, situation: int) -> Plan:
        return Plan(self._terms, self.actions, self.atom_count, situation)

    def owner_atoms(self, keys: Iterable[str]) -> list[int]:
        return [atom for key in keys for atom in self._owners.get(key, ())]

    def regex_atoms(self, name: str) -> list[int]:
        return [atom for at in self._regex_set.matches(name) for atom in self._regex_atoms[at]]

    def _merge_small_sets(self) -> None:
        tries = sorted(self.tries, key=lambda pair: -self._trie_sizes[pair[1]])
        trees = sorted(self.trees, key=lambda pair: -len(pair[0]))
        self.tries, self.trees = [], []
        for trie, atom in tries:
            if self._trie_sizes[atom] >= MIN_NAMES_APART and len(self.tries) < MAX_INDEXES_APART:
                self.tries.append((trie, atom))
            else:
                self._names.merge(trie, atom)
        for tree, atom in trees:
            if len(tree) >= MIN_NETWORKS_APART and len(self.trees) < MAX_INDEXES_APART:
                self.trees.append((tree, atom))
            else:
                self._networks.merge(tree, atom)
        self.tries.append((self._names.build(), 0))
        self.trees.append((self._networks.build(), 0))

    def _rule_if(self, rule: Rule, is_in_force: bool | None) -> Term:
        term = self._rule(rule)  # in any case, so that `uses` does not change with the clock
        if is_in_force is None:
            self.uses |= Fact.CIRCUMSTANCES.value
            return join(ALL, [term, doubt(Fact.CIRCUMSTANCES.value)])
        return term if is_in_force else FALSE

    def _rule(self, rule: Rule) -> Term:
        term = self._condition(rule.condition)
        if not rule.no_resolve:
            return term
        if any(map(self._needs_address, leaves_of(rule.condition))):
            return if_by_name(FALSE, term)
        unresolved = self._unresolved(rule.condition)
        return term if unresolved == term else if_by_name(unresolved, term)

    def _unresolved(self, condition: Condition) -> Term:
        """The condition with the networks of its sets left out."""
        if isinstance(condition, AllOf):
            return join(ALL, [self._unresolved(part) for part in condition.parts])
        if isinstance(condition, Not) and not has_circumstances(condition):
            return negate(self._unresolved(condition.test))
        if isinstance(condition, InSet) and condition.reference in self._without_networks:
            return self._without_networks[condition.reference]
        return self._condition(condition)

    def _needs_address(self, test: Test) -> bool:
        if not isinstance(test, InSet):
            return isinstance(test, AddressIn)
        if (members := self._sets.get(test.reference)) is None:
            return test.reference.startswith(NETWORK_SETS)
        return members.is_only_networks

    def _condition(self, condition: Condition) -> Term:
        if isinstance(condition, AllOf):
            return join(ALL, [self._condition(part) for part in condition.parts])
        if isinstance(condition, Not):
            return TRUE if has_circumstances(condition) else negate(self._condition(condition.test))
        if (term := self._tests.get(condition)) is None:
            term = self._tests[condition] = self._test(condition)
        return term

    def _leaf(self, operation: int, operands: tuple[int, ...], fact: Fact) -> Term:
        self.uses |= fact.value
        return Term(operation, operands, fact.value)

    def _atom(self, fact: Fact, operation: int = ATOM) -> tuple[int, Term]:
        self.atom_count += 1
        return self.atom_count - 1, self._leaf(operation, (self.atom_count - 1,), fact)

    def _test(self, test: Test) -> Term:
        match test:
            case NameIs("regexp", pattern):
                atom, term = self._atom(Fact.NAME, REGEX)
                self._regexes.setdefault(pattern, []).append(atom)
            case NameIs("keyword", keyword):
                atom, term = self._atom(Fact.NAME)
                self._keywords.append((keyword.encode(), atom))
            case NameIs(kind, name):
                atom, term = self._atom(Fact.NAME)
                if not self._names.add(name, TRIE_KINDS[kind], atom):
                    raise ValueError(f"not a normalised name: {name!r}")
            case AddressIn(network):
                atom, term = self._atom(Fact.ADDRESS)
                self._networks.add(*as_prefix(network), atom)
            case SourceIn(network):
                atom, term = self._atom(Fact.SOURCE)
                self._sources.add(*as_prefix(network), atom)
            case MacIs(mac):
                atom, term = self._atom(Fact.MAC)
                self._sources.add(bytes.fromhex(mac.replace(":", "")), 48, atom)
            case DeviceIs(_, sources):
                term = join(ANY, map(self._condition, sources))
            case OwnerIs(key):
                atom, term = self._atom(Fact.OWNER)
                self._owners.setdefault(key, []).append(atom)
            case PortIn(ranges):
                term = self._leaf(PORT, tuple(chain(*ranges)), Fact.PORT)
            case SourcePortIn(ranges):
                term = self._leaf(SOURCE_PORT, tuple(chain(*ranges)), Fact.SOURCE_PORT)
            case ProtocolIn(protocols):
                bits = sum(PROTOCOLS[name] for name in protocols)
                term = self._leaf(PROTOCOL, (bits,), Fact.PROTOCOL)
            case TransportIs(transport):
                term = self._leaf(TRANSPORT, (TRANSPORTS[transport],), Fact.TRANSPORT)
            case InSet(reference):
                if (members := self._sets.get(reference)) is None:
                    return self._unloaded(reference)
                term, self._without_networks[reference] = self._set(members)
            case Private():
                term = _PRIVATE
            case TimeIn() | DayIn() | OnNetwork():
                term = TRUE  # `_rule_if` answers for them together
        return term

    def _unloaded(self, reference: str) -> Term:
        """Unknown, except that no set but the geodata's `private` is taken to hold the LAN."""
        self.uses |= Fact.LIST.value
        unknown = doubt(Fact.LIST.value)
        kind, _, category = reference.partition(":")
        if reference.startswith(NETWORK_SETS):
            private = self._leaf(ATOM, (_PRIVATE_ADDRESS,), Fact.ADDRESS)
            if category == "private":
                return join(ANY, [private, unknown])
            return join(ALL, [negate(private), unknown])
        if kind == "geosite":
            parts = [self._condition(NameIs("regexp", ".")), unknown]  # it holds only names
            if category != "private":
                parts.append(negate(self._leaf(ATOM, (PRIVATE_NAME,), Fact.NAME)))
            return join(ALL, parts)
        # A public name stays in doubt wherever it leads, since the list may hold that name.
        public_name = negate(self._leaf(ATOM, (PRIVATE_NAME,), Fact.NAME))
        named = join(ALL, [self._condition(NameIs("regexp", ".")), public_name])
        return join(ALL, [join(ANY, [negate(_PRIVATE), named]), unknown])

    def _set(self, members: RuleSet) -> tuple[Term, Term]:
        """The set's term, and the same without its networks."""
        branches, networks = [], []
        if members.indexed_names or members.keywords or members.regexes:
            atom, term = self._atom(Fact.NAME, REGEX if members.regexes else ATOM)
            branches.append(term)
            self.tries.append((members.trie, atom))
            self._trie_sizes[atom] = members.indexed_names
            self._keywords += [(keyword.encode(), atom) for keyword in members.keywords]
            for pattern in members.regexes:
                self._regexes.setdefault(pattern, []).append(atom)
        for tree in members.trees():
            atom, term = self._atom(Fact.ADDRESS)
            is_literal = members.no_resolve or tree is members.literal_tree
            networks.append(if_by_name(FALSE, term) if is_literal else term)
            self.trees.append((tree, atom))
        if members.owners:
            atom, term = self._atom(Fact.OWNER)
            branches.append(term)
            for key in members.owners:
                self._owners.setdefault(key, []).append(atom)
        whole, rest = join(ANY, branches + networks), join(ANY, branches)
        if members.exceptions is None:
            return whole, rest
        excepted, rest_excepted = self._set(members.exceptions)
        return join(ALL, [whole, negate(excepted)]), join(ALL, [rest, negate(rest_excepted)])
