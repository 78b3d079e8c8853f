"""Flattens ordered steps into what Xray has: rules of one list for each fact, and no `not`.

A negated range is complemented. For negated names or programs, the rules below are repeated for
just the flows that the `not` lets through, ahead of the rule itself.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Final, Generic, NamedTuple, TypeVar

from turnout.convert.exporting.formulas import SPANNED, Formula, Inexpressible, Leaf, Negation
from turnout.convert.exporting.name_entries import Entry, common_names, names_without
from turnout.convert.exporting.plan import Ask
from turnout.convert.exporting.programs import is_path
from turnout.convert.exporting.spans import IPV4, IPV6, Spans, common, without
from turnout.engines.export_model import Objection

MAX_ADDED_RULES: Final = 5000

_WHOLE: dict[str, Spans] = {
    "address": IPV4 + IPV6,
    "source": IPV4 + IPV6,
    "port": ((1, 65535),),
    "transport": ((0, 1),),
}
_TOO_MANY = (
    f"without `not`, Xray would need over {MAX_ADDED_RULES} more rules to keep the order",
    "put the exception in a rule of its own above, or export to sing-box",
)

# Xray gives these, and names of one label, to its `localhost` server whatever that is told to take.
_RESERVED = ("local", "localdomain", "localhost", "lan", "home.arpa", "example", "invalid", "test")

_T = TypeVar("_T")
Clause = dict[str, tuple[Any, ...]]  # the values of each fact; all facts must match


class Row(NamedTuple, Generic[_T]):
    clause: Clause
    result: _T


class Refusal(Exception):
    def __init__(self, objections: list[Objection]) -> None:
        self.objections = objections


def flatten(steps: Sequence[tuple[Formula, _T, int | None]]) -> list[Row[_T]]:
    """Takes each step's condition, result and rule number. The last step must always hold."""
    rows: list[Row[_T]] = []
    objections = []
    for when, result, rule in reversed(steps):
        try:
            for clause, unless in _clauses(when):
                ahead = [row for each in unless for row in _within(rows, clause, each)]
                while ahead and ahead[-1].result == result:
                    ahead.pop()
                rows[:0] = [*ahead, Row(clause, result)]
                if len(rows) > MAX_ADDED_RULES + 4 * len(steps):
                    raise Refusal([Objection(rule, *_TOO_MANY)])
        except Inexpressible as error:
            objections.append(Objection(rule, *error.args))
    if objections:
        raise Refusal(objections[::-1])
    end = next((at for at, row in enumerate(rows) if not row.clause), len(rows))
    return rows[: end + 1]


def _within(rows: Sequence[Row[_T]], clause: Clause, excepted: Leaf) -> Iterator[Row[_T]]:
    if (part := meet(clause, {excepted.kind: excepted.values})) is None:
        return
    for row in rows:
        if (shared := meet(part, row.clause)) is not None:
            yield Row(shared, row.result)
            if shared == part:
                return


def _clauses(formula: Formula) -> list[tuple[Clause, tuple[Leaf, ...]]]:
    """The ways in which it can hold: each a clause, and the leaves that must not match."""
    if isinstance(formula, Leaf):
        return [({formula.kind: formula.values}, ())]
    if isinstance(formula, Negation):
        kind = formula.leaf.kind
        if kind not in SPANNED:
            return [({}, (formula.leaf,))]
        rest = without(_WHOLE[kind], formula.leaf.values)
        return [({kind: rest}, ())] if rest else []
    if formula.mode == "or":
        return [each for part in formula.parts for each in _clauses(part)]
    found: list[tuple[Clause, tuple[Leaf, ...]]] = [({}, ())]
    for options in map(_clauses, formula.parts):
        if len(found) * len(options) > MAX_ADDED_RULES:
            raise Inexpressible(*_TOO_MANY)
        found = [
            (shared, unless + more)
            for clause, unless in found
            for option, more in options
            if (shared := meet(clause, option)) is not None
        ]
    return found


def meet(left: Clause, right: Clause) -> Clause | None:
    """Both at once; None if no flow can match that."""
    result = left | right
    # Names last: they may be inexpressible where another fact would have ruled the clause out.
    for kind in sorted(left.keys() & right.keys(), key=lambda kind: kind not in SPANNED):
        join: Any = common if kind in SPANNED else common_names if kind == "name" else _programs
        if not (values := join(left[kind], right[kind])):
            return None
        result[kind] = values
    return result


def _programs(left: Sequence[str], right: Sequence[str]) -> tuple[str, ...]:
    found = []
    for pair in ((a, b) for a in left for b in right):
        for wide, narrow in (pair, pair[::-1]):
            is_folder = wide.endswith("/")
            if narrow.startswith(wide) if is_folder else wide in (narrow, narrow.split("/")[-1]):
                found.append(narrow)
            elif is_folder and not is_path(narrow):
                raise Inexpressible(
                    "Xray cannot test a program's name and its folder together",
                    "give the program's exact path",
                )
    return tuple(dict.fromkeys(found))


def ahead_of_system(rows: list[Row[tuple[Ask, ...]]]) -> list[Row[tuple[Ask, ...]]]:
    """Repeats, before the system's resolver, the claims of later servers on reserved names."""
    start, taken, ahead = None, list[Entry](), []
    for at, (clause, asks) in enumerate(rows):
        names = clause.get("name", (("any", ""),))
        if any(ask.server.scheme == "system" for ask in asks):
            start = at if start is None else start
            taken += names
        elif start is not None and (left := tuple(names_without(_reserved(names), taken))):
            ahead.append(Row({"name": left}, asks))
    return [*rows[:start], *ahead, *rows[start:]] if ahead else rows


def _reserved(names: Sequence[Entry]) -> list[Entry]:
    plain = [each for each in names if each[0] != "regexp"]
    found = list(common_names(plain, [("single", ""), *(("suffix", s) for s in _RESERVED)]))
    ending = "|".join(map(re.escape, _RESERVED))
    for kind, text in names:
        if kind == "regexp":
            as_it_is = re.search(ending, text) is not None
            found.append((kind, text if as_it_is else rf"(?:{text}).*\b(?:{ending})$"))
    return found
