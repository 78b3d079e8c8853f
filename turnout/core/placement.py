"""Finds where a new rule takes effect, and which earlier rules take traffic from it."""

from collections.abc import Iterator, Sequence

from turnout.core.relations import excludes, implies
from turnout.core.rules import (
    AddressIn,
    DeviceIs,
    InSet,
    MacIs,
    NameIs,
    OwnerIs,
    Private,
    Rule,
    SourceIn,
    default_action,
    parts_of,
)
from turnout.core.verdict import BLOCK, Mode
from turnout.core.warnings import covers

MAX_NAMED = 2  # earlier rules that one sentence spells out

_SENDERS = (OwnerIs, SourceIn, MacIs, DeviceIs)


def effective_index(earlier: Sequence[Rule], rule: Rule, mode: Mode) -> int:
    """Where a rule for sites goes so that no rule for a whole app or device hides it. Else last.

    A block passes all but its own exceptions. Any other rule passes nothing else that might route
    the same traffic another way.
    """
    index, action = len(earlier), rule.action_in(mode)
    if not _is_for_everyone(rule, mode):
        return index
    for at, other in reversed(list(enumerate(earlier))):
        if other.action_in(mode) == action or _are_apart(other, rule):
            continue
        if _takes_a_sender(other) and other.action_in(mode) != BLOCK:
            index = at
        elif action != BLOCK or covers(rule, other):
            break
    return index


def hidden_by_senders(rules: Sequence[Rule], mode: Mode) -> Iterator[tuple[int, str]]:
    """The index of each rule for sites that an app or a device escapes, with a warning."""
    first: dict[str, int] = {}  # by action: the first rule for a whole app or device
    for at, rule in enumerate(rules):
        action = rule.action_in(mode)
        if _takes_a_sender(rule) and action != BLOCK:
            first.setdefault(action, at)
        elif _is_for_everyone(rule, mode):
            for other, by in first.items():
                if other != action and not _are_apart(rules[by], rule):
                    cause = f"it does not apply to what {_named(rules, by)} takes first"
                    yield at, f"{cause}: move it above that rule to cover that too"
                    break


def reservation(rules: Sequence[Rule], index: int, mode: Mode) -> str:
    """How to end a sentence about a rule's route, if earlier rules route its traffic otherwise."""
    rule, rivals = rules[index], []
    for at, other in enumerate(rules[:index]):
        differs = other.action_in(mode) != rule.action_in(mode)
        if covers(other, rule):
            if differs:
                return f" only once it is moved above {_named(rules, at)}, which shadows it"
            break
        if differs and not _are_apart(other, rule) and not _seldom_meet(other, rule):
            rivals.append(at)
    if not rivals:
        return ""
    rivals.sort(key=lambda at: not _takes_a_sender(rules[at]))
    names = [_named(rules, at) for at in rivals[:MAX_NAMED]]
    if more := len(rivals) - len(names):
        names.append(f"one of {more} more" if more > 1 else "one more")
    return f", except where {' or '.join(names)} matches first"


def _named(rules: Sequence[Rule], index: int) -> str:
    return f"rule {index + 1} ('{rules[index]}')"


def _takes_a_sender(rule: Rule) -> bool:
    """Whether it routes an app or a device wherever that connects to."""
    parts = parts_of(rule.condition)
    return _has(rule, *_SENDERS) and not any(
        isinstance(part, NameIs | AddressIn | InSet | Private) for part in parts
    )


def _is_for_everyone(rule: Rule, mode: Mode) -> bool:
    """Whether it is for sites, and blocks them or would change next to nothing as the last rule.

    A network or a country may be a catch-all that is meant to come last.
    """
    names_sites = any(
        isinstance(part, NameIs)
        or (isinstance(part, InSet) and part.reference.startswith(("list:", "geosite:")))
        or (isinstance(part, AddressIn) and part.network.num_addresses == 1)
        for part in parts_of(rule.condition)
    )
    is_pointed = rule.action_in(mode) in (BLOCK, default_action(mode))
    return names_sites and is_pointed and not _has(rule, *_SENDERS)


def _are_apart(one: Rule, other: Rule) -> bool:
    return any(excludes(a, b) for a in parts_of(one.condition) for b in parts_of(other.condition))


def _seldom_meet(one: Rule, other: Rule) -> bool:
    """Two apps, two devices or two unrelated destinations, which are not worth a remark."""
    for kinds in (OwnerIs,), (SourceIn, MacIs, DeviceIs), (NameIs, AddressIn, Private):
        ours, theirs = (
            [part for part in parts_of(rule.condition) if isinstance(part, kinds)]
            for rule in (one, other)
        )
        if (
            ours
            and theirs
            and not any(implies(a, b) or implies(b, a) for a in ours for b in theirs)
        ):
            return True
    return False


def _has(rule: Rule, *kinds: type) -> bool:
    return any(isinstance(part, kinds) for part in parts_of(rule.condition))
