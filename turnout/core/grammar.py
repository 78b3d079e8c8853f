"""Reads `CONDITION [CONDITION ...] [-> ACTION]`."""

import re
from collections.abc import Iterator
from itertools import combinations

from turnout.core.circumstances import minutes_of_week
from turnout.core.conditions import PREFIXES, parse_destination, parse_name, parse_network
from turnout.core.relations import excludes
from turnout.core.rules import (
    RESERVED_WORDS,
    AddressIn,
    AllOf,
    DayIn,
    DeviceIs,
    MacIs,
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
)
from turnout.core.text import printable
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL

MAX_RULE_LENGTH = 8192
MAX_CONDITIONS = 256

_ARROWS = ("->", "→")
_ACTIONS = (DIRECT, BLOCK, TUNNEL)
# Inside quotes a doubled quote is a quote, and backslashes are plain: patterns and paths need them.
_TOKEN = re.compile(
    r"""
      -> | →
    | (?i:(?:source-)?port):\s*[0-9-]+(?:\s*,\s*[0-9-]+)+(?<!-)(?=\s|->|→|$)
    | (?i:day:\s*[a-z-]+(?:\s*,\s*[a-z-]+)+)(?<!-)(?=\s|->|→|$)
    | (?:\w+:)? (?: "(?:[^"]|"")*" | '[^']*' ) (?=\s|->|→|$)
    | (?:(?!->)[^\s→])+
    """,
    re.VERBOSE,
)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))
_WORDS: dict[str, Test] = {
    "tcp": TransportIs("tcp"),
    "udp": TransportIs("udp"),
    "private": Private(),
}
# The canonical order: who, where to (the default rank), where from, how, when.
_RANKS: dict[type, int] = {
    OwnerIs: 0,
    SourceIn: 2,
    MacIs: 2,
    DeviceIs: 2,
    SourcePortIn: 3,
    PortIn: 4,
    TransportIs: 5,
    ProtocolIn: 6,
    TimeIn: 7,
    DayIn: 8,
    OnNetwork: 9,
}


class RuleError(ValueError):
    """A rule cannot be read. The message is safe to print."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def split_rule(text: str) -> list[str]:
    return _TOKEN.findall(text.translate(_INVISIBLE))


def parse_rule(text: str) -> Rule:
    if len(text) > MAX_RULE_LENGTH:
        raise RuleError(f"a rule has at most {MAX_RULE_LENGTH} characters")
    tokens = split_rule(text)
    for token in tokens:
        if not token.isprintable():
            raise _fault(token, "has a control character")
    words = [token for token in tokens if token.lower() != "no-resolve"]
    no_resolve = len(words) < len(tokens)
    if no_resolve and "not no-resolve" in " ".join(tokens).lower():
        raise RuleError("no-resolve is not a condition, so it has no opposite")
    arrow = next((at for at, word in enumerate(words) if word in _ARROWS), len(words))
    action = _action(words[arrow + 1 :]) if arrow < len(words) else None
    parts = sorted(set(_parts(words[:arrow])), key=_order)
    if not parts:
        raise RuleError("the rule has no condition; the mode decides where everything else goes")
    if len(parts) > MAX_CONDITIONS:
        raise RuleError(f"a rule has at most {MAX_CONDITIONS} conditions")
    for one, other in combinations(parts, 2):
        if excludes(one, other):
            raise RuleError(
                f"{one} and {other} can never both hold, and all conditions of a rule must: "
                "write one rule for each, and -> before an action"
            )
    if not minutes_of_week(parts):
        raise RuleError(
            "its times and days never hold together, and all conditions of a rule must: "
            "list them with commas, as in day:sat,sun"
        )
    return Rule(parts[0] if len(parts) == 1 else AllOf(tuple(parts)), action, no_resolve)


def parse_typed(value: str, type: str) -> Rule:
    """Reads the `{value: ..., type: ...}` form of a rule."""
    kind, value = type.strip().lower(), value.strip()
    if kind not in ("ip", "cidr", "domain", "wildcard"):
        raise _fault(type, "unknown type (known: ip, cidr, domain, wildcard)")
    try:
        return Rule(
            AddressIn(parse_network(value)) if kind in ("ip", "cidr") else parse_name(value)
        )
    except ValueError as error:
        raise _fault(value, f"{error} (its type is {kind})") from None


def _fault(token: str, cause: str) -> RuleError:
    # A pasted URL may hold a password or a token.
    shown = re.sub(r"(?<=://)(?:.*@)?([^/?#]*).*", r"\1", token[:MAX_RULE_LENGTH])
    return RuleError(f"'{shown if len(shown) <= 80 else shown[:77] + '...'}': {cause}")


def _order(part: Test | Not) -> tuple[int, bool, str]:
    test = part.test if isinstance(part, Not) else part
    return _RANKS.get(type(test), 1), test is not part, str(test)


def _unquote(text: str) -> str:
    if not text.startswith(('"', "'")):
        return text
    if len(text) < 2 or text[-1] != text[0]:
        raise _fault(text, "the quote is not closed")
    return text[1:-1].replace('""', '"') if text[0] == '"' else text[1:-1]


def _action(words: list[str]) -> str:
    if any(word in _ARROWS for word in words):
        raise RuleError("a rule has only one ->")
    if len(words) != 1 or not (action := _unquote(words[0])):
        raise RuleError("-> takes one action: direct, block, tunnel, or a node's or group's name")
    return action.lower() if action.lower() in _ACTIONS else action


def _parts(words: list[str]) -> Iterator[Test | Not]:
    nots = 0
    remaining = iter(words)
    for word in remaining:
        if word.lower() == "not":
            nots += 1
            continue
        if word.endswith(":") and word[:-1].lower() in PREFIXES:
            word += next(remaining, "")
        try:
            tests = _tests(word)
        except RuleError:
            raise
        except ValueError as error:
            raise _fault(word, str(error)) from None
        if nots % 2 == 0:
            yield from tests
        elif len(tests) == 1:
            yield Not(tests[0])
        else:
            raise _fault(word, "not takes one condition, and this is a host and a port")
        nots = 0
    if nots:
        raise RuleError("not needs a condition after it")


def _tests(word: str) -> list[Test]:
    lowered = word.lower()
    if lowered in _WORDS:
        return [_WORDS[lowered]]
    if lowered in _ACTIONS:
        raise ValueError(f"an action follows an arrow, as in example.com -> {lowered}")
    if lowered in RESERVED_WORDS:
        raise ValueError("conditions side by side must all hold; for either, write two rules")
    if not word.strip("-=>\u2013\u2014"):
        raise ValueError("the arrow is written ->, and a shell needs quotes around the whole rule")
    prefix, colon, value = word.partition(":")
    if not colon or prefix.lower() not in PREFIXES:
        return parse_destination(_unquote(word))
    if not (value := _unquote(value)):
        raise ValueError("needs a value after the colon")
    return [PREFIXES[prefix.lower()](value)]
