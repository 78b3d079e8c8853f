"""Rewrites a rule's condition as and, or and not over lists of values, with its sets written out.

Ports and addresses are `Spans`: sorted, inclusive ranges, with IPv6 numbered after IPv4.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, summarize_address_range
from typing import Any, Final, Literal

from turnout.convert.exporting.model import Export
from turnout.core.private import PRIVATE_NETWORKS, PRIVATE_SUFFIXES
from turnout.core.rules import (
    AddressIn,
    DayIn,
    DeviceIs,
    InSet,
    MacIs,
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
    TransportIs,
    leaves_of,
    parts_of,
)
from turnout.core.sets import TRIE_KINDS, Prefix, RuleSet, as_prefix

_IPV6_START = 2**33  # the gap keeps a range from joining the two families

SPANNED: Final = ("address", "source", "port", "source_port", "transport")
TRANSPORTS: Final = ("tcp", "udp")

_TRIE_NODE = struct.Struct("=IIB")  # parent, kinds of entry, size of the label


Spans = tuple[tuple[int, int], ...]

IPV4: Final[Spans] = ((0, 2**32 - 1),)
IPV6: Final[Spans] = ((_IPV6_START, _IPV6_START + 2**128 - 1),)


def merged(spans: Iterable[tuple[int, int]]) -> Spans:
    result: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return tuple(result)


def common(left: Spans, right: Spans) -> Spans:
    result, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        low, high = max(left[i][0], right[j][0]), min(left[i][1], right[j][1])
        if low <= high:
            result.append((low, high))
        i, j = (i + 1, j) if left[i][1] < right[j][1] else (i, j + 1)
    return tuple(result)


def without(whole: Spans, taken: Spans) -> Spans:
    lows = (0, *(high + 1 for _, high in taken))
    highs = (*(low - 1 for low, _ in taken), IPV6[0][1])
    return common(whole, tuple((a, b) for a, b in zip(lows, highs, strict=True) if a <= b))


def spans_of(networks: Iterable[str | Network | Prefix]) -> Spans:
    spans = []
    for packed, length in map(as_prefix, networks):
        size = 1 << 8 * len(packed) - length
        low = (int.from_bytes(packed) & -size) + (_IPV6_START if len(packed) == 16 else 0)
        spans.append((low, low + size - 1))
    return merged(spans)


def networks_of(spans: Spans) -> list[str]:
    found: list[str] = []
    for low, high in spans:
        if low < _IPV6_START:
            found += map(str, summarize_address_range(IPv4Address(low), IPv4Address(high)))
        else:
            first, last = IPv6Address(low - _IPV6_START), IPv6Address(high - _IPV6_START)
            found += map(str, summarize_address_range(first, last))
    return found


Kind = Literal[
    "name", "address", "source", "port", "source_port", "transport", "protocol", "program", "user"
]


class Inexpressible(Exception):
    """Its arguments are the reason and the advice."""


@dataclass(frozen=True, slots=True)
class Leaf:
    """Holds when a fact is among the values: spans, (kind, name) pairs, or text."""

    kind: Kind
    values: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Negation:
    leaf: Leaf


@dataclass(frozen=True, slots=True)
class Join:
    mode: Literal["and", "or"]
    parts: tuple["Formula", ...]


Formula = Leaf | Negation | Join

TRUE: Final = Join("and", ())
FALSE: Final = Join("or", ())
ANY_NAME: Final = Leaf("name", (("any", ""),))
PRIVATE_NAME: Final = Leaf("name", (("single", ""), *(("suffix", s) for s in PRIVATE_SUFFIXES)))
PRIVATE_ADDRESS: Final = Leaf("address", spans_of(PRIVATE_NETWORKS))


def leaf(kind: Kind, values: Iterable[Any]) -> Formula:
    kept = merged(values) if kind in SPANNED else tuple(dict.fromkeys(values))
    return Leaf(kind, kept) if kept else FALSE


def _flattened(mode: str, parts: Iterable[Formula]) -> list[Formula]:
    nested = (p.parts if isinstance(p, Join) and p.mode == mode else (p,) for p in parts)
    return [part for group in nested for part in group]


def all_of(*parts: Formula) -> Formula:
    kept = _flattened("and", parts)
    if FALSE in kept:
        return FALSE
    return kept[0] if len(kept) == 1 else Join("and", tuple(kept))


def any_of(*parts: Formula) -> Formula:
    kept = _flattened("or", parts)
    if TRUE in kept:
        return TRUE
    values: dict[Kind, list[Any]] = {}
    for part in kept:
        if isinstance(part, Leaf):
            values.setdefault(part.kind, []).extend(part.values)
    kept = [*map(leaf, values, values.values()), *(p for p in kept if not isinstance(p, Leaf))]
    return kept[0] if len(kept) == 1 else Join("or", tuple(kept))


def negate(formula: Formula) -> Formula:
    if isinstance(formula, Join):
        return (any_of if formula.mode == "and" else all_of)(*map(negate, formula.parts))
    return Negation(formula) if isinstance(formula, Leaf) else formula.leaf


def leaves(formula: Formula) -> Iterator[Leaf]:
    if isinstance(formula, Join):
        for part in formula.parts:
            yield from leaves(part)
    else:
        yield formula if isinstance(formula, Leaf) else formula.leaf


def kinds(formula: Formula) -> set[Kind]:
    return {each.kind for each in leaves(formula)}


def rewrite(formula: Formula, change: Callable[[Leaf], Formula]) -> Formula:
    if isinstance(formula, Join):
        join = all_of if formula.mode == "and" else any_of
        return join(*(rewrite(part, change) for part in formula.parts))
    return change(formula) if isinstance(formula, Leaf) else negate(change(formula.leaf))


def absent(formula: Formula, kind: Kind) -> Formula:
    """For a flow that lacks this fact."""
    return rewrite(formula, lambda each: FALSE if each.kind == kind else each)


def assume(formula: Formula, unknown: Iterable[str], outcome: Formula) -> Formula:
    """With FALSE, when it surely holds whatever the `unknown` facts are; with TRUE, when it may."""
    if isinstance(formula, Join):
        join = all_of if formula.mode == "and" else any_of
        return join(*(assume(part, unknown, outcome) for part in formula.parts))
    return outcome if kinds(formula).intersection(unknown) else formula


def formula_of(rule: Rule, export: Export, by_name: bool) -> Formula:
    """The rule for flows asked for by name, or else by address."""
    tests = leaves_of(rule.condition)
    unresolved = by_name and rule.no_resolve
    if unresolved and any(_needs_address(test, export) for test in tests):
        return FALSE
    return all_of(
        *(
            negate(_test(part.test, export, by_name, unresolved))
            if isinstance(part, Not)
            else _test(part, export, by_name, unresolved)
            for part in parts_of(rule.condition)
        )
    )


def _needs_address(test: Test, export: Export) -> bool:
    if isinstance(test, InSet):
        return export.sets[test.reference].is_only_networks
    return isinstance(test, AddressIn)


def _test(test: Test, export: Export, by_name: bool, unresolved: bool) -> Formula:
    match test:
        case NameIs(kind, value):
            return leaf("name", [(kind, value)])
        case AddressIn(network):
            return leaf("address", spans_of([network]))
        case SourceIn(network):
            return leaf("source", spans_of([network]))
        case PortIn(ranges):
            return leaf("port", ranges)
        case TransportIs(transport):
            return leaf("transport", [(TRANSPORTS.index(transport),) * 2])
        case OwnerIs(key):
            return _owner(key)
        case InSet(reference):
            return _set(export.sets[reference], by_name, unresolved)
        case Private():
            return PRIVATE_NAME if by_name else PRIVATE_ADDRESS
        case DeviceIs(_, members):
            return any_of(*(_test(each, export, by_name, unresolved) for each in members))
        case MacIs():
            raise Inexpressible("the engine cannot see a MAC address", "use the source address")
        case TimeIn() | DayIn() | OnNetwork():
            raise Inexpressible(f"the engine cannot match {test}", "drop that condition")
        case SourcePortIn(ranges):
            return leaf("source_port", ranges)
        case ProtocolIn(protocols):
            return leaf("protocol", protocols)


def names_in(members: RuleSet) -> Formula:
    """The set's names alone."""
    return absent(absent(_set(members, True, True), "program"), "user")


def _owner(key: str) -> Formula:
    kind, _, value = key.partition(":")
    return leaf("user" if kind == "user" else "program", [value])


def _set(members: RuleSet, by_name: bool, unresolved: bool) -> Formula:
    names = [
        *_indexed_names(members),
        *(("keyword", word) for word in members.keywords),
        *(("regexp", text) for text in members.regexes),
    ]
    trees = members.trees()
    if by_name:
        trees = [] if unresolved or members.no_resolve else [members.tree]
    networks = spans_of(tree[index] for tree in trees for index in range(len(tree)))
    owners = (_owner(key) for key in sorted(members.owners))
    listed = any_of(leaf("name", names), leaf("address", networks), *owners)
    if members.exceptions is None:
        return listed
    return all_of(listed, negate(_set(members.exceptions, by_name, unresolved)))


def _indexed_names(members: RuleSet) -> Iterator[tuple[str, str]]:
    """Walks the nodes of `ext/trie.pyx`, in which a parent comes before its children."""
    nodes, names, at = bytes(members.trie.buffers[1]), {0: ""}, 1
    while at < len(nodes):
        parent, present, size = _TRIE_NODE.unpack_from(nodes, at)
        end = at + _TRIE_NODE.size + size
        label = nodes[end - size : end].decode()
        name = names[at] = f"{label}.{names[parent]}" if parent else label
        yield from ((kind, name) for kind, bit in TRIE_KINDS.items() if present & bit)
        at = end
