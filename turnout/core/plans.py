"""Turns the rules' terms into a plan for one situation: the facts that are unknown in it.

Tests on those facts become constants, so rules that differ only there fall into one group, which
is evaluated once. Each group is filed under triggers, one of which must fire for it not to be
false. That keeps a decision's cost apart from the number of rules.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, Final, NamedTuple

from turnout.core.facts import Fact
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
    REGEX,
)

IF_BY_NAME: Final = -1  # its operands are the terms for a flow asked for by name, and for others
_MAX_TRIGGER_PORTS = 64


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
