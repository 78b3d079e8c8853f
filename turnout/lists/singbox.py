"""sing-box rule sets: what their rules mean, and their JSON form."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from turnout.lists import adblock
from turnout.lists.model import (
    MAX_ENTRIES,
    MAX_NESTING,
    LimitError,
    ParsedList,
    add_name,
    add_process,
    add_range,
    network_of,
    wildcard_regex,
)
from turnout.lists.text import as_strict_json

MAX_RULES = 1_000_000

START = re.compile(r"^[ \t]*\{", re.M)
_NAME_FIELDS = {
    "full": "domain",
    "suffix": "domain_suffix",
    "sub": "domain_suffix",
    "keyword": "domain_keyword",
    "regexp": "domain_regex",
}


def name_field(kind: str, name: str) -> tuple[str, str]:
    """The field of a sing-box rule for this kind of name, and the name as it is written there."""
    return _NAME_FIELDS[kind], f".{name}" if kind == "sub" else name


def _add_suffix(parsed: ParsedList, value: str) -> None:
    add_name(parsed, "sub" if value.startswith(".") else "suffix", value.removeprefix("."))


def _add_ending(parsed: ParsedList, value: str) -> None:
    add_name(parsed, "regexp", wildcard_regex(value) + "$")


# Within a rule these are alternatives, and every other field must hold as well.
_DESTINATIONS: dict[str, Callable[[ParsedList, str], None]] = {
    "domain": lambda parsed, value: add_name(parsed, "full", value),
    "domain_suffix": _add_suffix,
    "domain_keyword": lambda parsed, value: add_name(parsed, "keyword", value),
    "domain_regex": lambda parsed, value: add_name(parsed, "regexp", value),
    "ip_cidr": lambda parsed, value: parsed.networks.append(network_of(value)),
}
_PROGRAMS = {"process_name": add_process, "process_path": add_process}
# Only the binary form has these. Their keys are not text, so JSON cannot spell them.
ENDINGS, RANGES, ADGUARD = range(3)


def read(text: str) -> ParsedList:
    document = _load(text)
    if not isinstance(document, dict) or not isinstance(document.get("rules"), list):
        if isinstance(document, dict) and document.keys() & {"outbounds", "inbounds", "route"}:
            raise ValueError("not a list: it is a whole configuration; use `turnout import`")
        raise ValueError("not a list: it is JSON without `rules`, perhaps a server's error message")
    parsed = read_rules(document["rules"])
    for at, example in enumerate(parsed.skipped.examples):
        if text.count(quoted := json.dumps(example.text, ensure_ascii=False)) == 1:
            line = text.count("\n", 0, text.index(quoted)) + 1
            parsed.skipped.examples[at] = example._replace(line=line)
    return parsed


def _load(text: str) -> Any:
    if start := START.search(text):  # past any title
        text = "\n" * text.count("\n", 0, start.start()) + text[start.start() :]
    if text.count(",") > 2 * MAX_ENTRIES or text.count("{") + text.count("[") > 3 * MAX_RULES:
        raise LimitError(f"over the limit of {MAX_ENTRIES:,} entries or {MAX_RULES:,} rules")
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:  # sing-box allows comments and trailing commas
            return json.loads(as_strict_json(text))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: truncated or invalid JSON ({error.msg})") from None
    except RecursionError:
        raise LimitError(f"rules nest deeper than the limit of {MAX_NESTING}") from None


def read_rules(rules: list[Any]) -> ParsedList:
    if len(rules) > MAX_RULES:
        raise LimitError(f"over the limit of {MAX_RULES:,} rules")
    return _any_of(ParsedList(), rules, 1)


def _any_of(parsed: ParsedList, rules: list[Any], depth: int) -> ParsedList:
    for rule in rules:
        try:
            _unite(parsed, _members(parsed, rule, depth))
        except LimitError:
            raise
        except ValueError as error:
            parsed.skipped.add(None, _sample(rule), f"its whole rule is left out: {error}")
    return parsed


def _members(outer: ParsedList, rule: Any, depth: int) -> ParsedList:
    if depth > MAX_NESTING:
        raise LimitError(f"rules nest deeper than the limit of {MAX_NESTING}")
    if not isinstance(rule, dict):
        raise ValueError("not a rule")
    if rule.get("invert"):
        raise ValueError("a list cannot hold everything but some entries")
    parsed = ParsedList(skipped=outer.skipped, budget=outer.budget)
    if rule.get("type") != "logical":
        return _fields(parsed, rule)
    rules = rule.get("rules")
    if not isinstance(rules, list) or rule.get("mode") not in ("and", "or"):
        raise ValueError("a logical rule needs a mode and rules")
    if rule["mode"] == "or":
        return _any_of(parsed, rules, depth + 1)
    is_inverted = [isinstance(part, dict) and bool(part.get("invert")) for part in rules]
    if is_inverted.count(False) != 1:
        raise ValueError("a list cannot require several conditions at once")
    parsed = _members(outer, rules.pop(is_inverted.index(False)), depth + 1)
    for part in rules:
        skipped = outer.skipped.count
        excepted = _members(outer, part | {"invert": False}, depth + 1)
        if outer.skipped.count > skipped:
            raise ValueError("it would match too much without one of its exceptions")
        parsed.exceptions = _unite(parsed.exceptions or ParsedList(), excepted)
    return parsed


def _fields(parsed: ParsedList, rule: dict[Any, Any]) -> ParsedList:
    fields = {key: value for key, value in rule.items() if value and key not in ("type", "invert")}
    if not fields:
        raise ValueError("it has no condition")
    adders: dict[Any, Callable[[ParsedList, str], None]] = {**_DESTINATIONS, ENDINGS: _add_ending}
    if len(fields) == 1:
        adders |= _PROGRAMS
    if others := fields.keys() - adders.keys() - {RANGES, ADGUARD}:
        raise ValueError(f"a list cannot also require {min(others)[:40]}")
    for first, last in fields.pop(RANGES, ()):
        add_range(parsed, first, last)
    if patterns := fields.pop(ADGUARD, None):
        _add_each(parsed, adblock.add_pattern, patterns)
    for key, values in fields.items():
        _add_each(parsed, adders[key], values if isinstance(values, list) else [values])
    return parsed


def _add_each(
    parsed: ParsedList, add: Callable[[ParsedList, str], None], values: list[Any]
) -> None:
    for value in values:
        if isinstance(value, str):
            parsed.attempt(partial(add, parsed), value)
        else:
            parsed.skipped.add(None, _sample(value), "not a string")


def _unite(parsed: ParsedList, other: ParsedList) -> ParsedList:
    """Adds `other`, whose entries the exceptions of `parsed` must not hide, nor the reverse."""
    if other.exceptions is not None:
        if parsed.exceptions is not None:
            raise ValueError("only one rule of a list can have exceptions")
        earlier = ParsedList()
        earlier.extend(parsed)
        parsed.exceptions = other.exceptions
    else:
        earlier = other
    parsed.extend(other)
    if (excepted := parsed.exceptions) is not None and len(earlier):
        excepted.exceptions = _unite(excepted.exceptions or ParsedList(), earlier)
    parsed.check_size()
    return parsed


def _sample(value: Any) -> str:
    """Its first entry, by which a person can find a rule."""
    while value and isinstance(value, dict | list):
        if isinstance(value, list):
            value = value[0]
        else:
            parts = (part for key, part in value.items() if key not in ("type", "mode", "invert"))
            value = next(filter(None, parts), "")
    return value if isinstance(value, str) else "a rule" if isinstance(value, tuple) else str(value)
