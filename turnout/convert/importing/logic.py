"""Conditions of any and/or/not shape, flattened into ordered rules that only have `and`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from turnout.core.grammar import parse_rule
from turnout.core.relations import excludes
from turnout.core.rules import AllOf, Not, Rule, Test

MAX_EXPANSION = 2048  # alternatives that one foreign rule may turn into

Part = Test | Not


@dataclass(frozen=True, slots=True)
class Holds:
    part: Part
    given: bool = False  # tests the address that the client gave, so is false if it gave a name


@dataclass(frozen=True, slots=True)
class Unknown:
    """Cannot be carried over. It is false even under a negation, so that no rule widens."""


@dataclass(frozen=True, slots=True)
class Both:
    parts: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Either:
    parts: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Opposite:
    of: "Expression"


Expression = Holds | Unknown | Both | Either | Opposite
ALWAYS, NEVER, UNKNOWN = Both(()), Either(()), Unknown()


def both(parts: Iterable[Expression]) -> Expression:
    return Both(tuple(parts))


def either(parts: Iterable[Expression]) -> Expression:
    return Either(tuple(parts))


class Term(NamedTuple):
    """One alternative: all of `parts` hold, and none of `unless`."""

    parts: frozenset[Part] = frozenset()
    given: bool = False
    unless: frozenset[Part] = frozenset()  # tests of the given address


Step = tuple[Term, str]  # and its action


def terms_of(expression: Expression, negated: bool = False) -> list[Term]:
    match expression:
        case Unknown():
            return []
        case Opposite(inner):
            return terms_of(inner, not negated)
        case Holds(part, given):
            if negated and given:
                return [Term(unless=frozenset({part}))]
            return [Term(frozenset({opposite(part) if negated else part}), given)]
    branches = [terms_of(part, negated) for part in expression.parts]
    if isinstance(expression, Either) != negated:
        terms = list(dict.fromkeys(term for branch in branches for term in branch))
        _check_size(len(terms))
        return [Term()] if Term() in terms else terms
    terms = [Term()]
    for branch in sorted(branches, key=len):
        _check_size(len(terms) * len(branch))
        terms = [met for one in terms for other in branch if (met := _meet(one, other))]
    return terms


def steps_before(term: Term, action: str, later: Iterable[Step]) -> list[Step]:
    """`later` is read only for `unless`, and ends with a step that takes everything.

    `not ADDRESS no-resolve` would skip flows that have only a name, which `unless` takes. So the
    flows that it spares are first given what the later steps would give them.
    """
    if term.given or not term.unless:
        plain = _meet(Term(term.parts, term.given), Term(frozenset(map(opposite, term.unless))))
        return [(plain, action)] if plain else []
    steps: list[Step] = []
    remaining = list(later)
    for part in sorted(term.unless, key=str):
        if spared := _meet(Term(term.parts), Term(frozenset({part}), given=True)):
            for other, its_action in remaining:
                if met := _meet(spared, other):
                    steps.append((met, its_action))
                    if met == spared:
                        break
        _check_size(len(steps))
    return [*steps, (Term(term.parts), action)]


def rule_text(term: Term, action: str) -> str:
    """Raises a ValueError if it is too long for a rule."""
    return parse_rule(Rule(AllOf(tuple(term.parts)), action, term.given).text).text


def _meet(one: Term, other: Term) -> Term | None:
    parts: Sequence[Part] = list(one.parts | other.parts)
    if any(excludes(a, b) or excludes(b, a) for a, b in combinations(parts, 2)):
        return None
    return Term(frozenset(parts), one.given or other.given, one.unless | other.unless)


def opposite(part: Part) -> Part:
    return part.test if isinstance(part, Not) else Not(part)


def _check_size(count: int) -> None:
    if count > MAX_EXPANSION:
        raise ValueError(f"its combinations would take more than {MAX_EXPANSION} rules")
