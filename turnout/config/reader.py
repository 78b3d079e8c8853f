"""Reads typed values from the tree, noting each problem and carrying on with a default.

Messages never repeat a value, since a misplaced one may be a secret.
"""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TypeVar

from turnout.config.errors import Problem
from turnout.config.tree import Value, show_key
from turnout.core.durations import parse_duration

T = TypeVar("T")
Word = TypeVar("Word", bound=str)
Entries = dict[str, Value]

TRUE_WORDS = frozenset({"true", "yes", "on"})
FALSE_WORDS = frozenset({"false", "no", "off"})
MIN_INTERVAL_SECONDS = 1


class Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.problems: list[Problem] = []

    def note(self, line: int, cause: str) -> None:
        self.problems.append(Problem(self.path, line, cause))

    def mapping(self, value: Value | None, label: str) -> Entries:
        if value is None or value.null or value.data == []:
            return {}
        if isinstance(value.data, dict):
            return value.data
        self.note(value.line, f"{label} must be a mapping of `key: value`, not {_shape(value)}")
        return {}

    def section(self, value: Value | None, label: str, keys: Collection[str]) -> Entries:
        """A mapping with fixed keys. Null ones are left out, so that they take their default."""
        entries = self.mapping(value, label)
        for key, child in entries.items():
            if key not in keys:
                hint = suggestion(key, keys) or f"; the keys are {', '.join(keys)}"
                self.note(child.key_line, f"unknown key {show_key(key)} in {label}{hint}")
        return {key: child for key, child in entries.items() if not child.null}

    def scalar(self, value: Value | None, label: str, parse: Callable[[str], T], default: T) -> T:
        """`parse` raises a ValueError whose text follows the label."""
        if value is None:
            return default
        if not isinstance(value.data, str):
            self.note(value.line, f"{label} must be a single value, not {_shape(value)}")
            return default
        try:
            return parse(value.data)
        except ValueError as error:
            self.note(value.line, f"{label} {error}")
            return default

    def each(self, value: Value | None, label: str, parse: Callable[[str], T]) -> tuple[T, ...]:
        """A list; a lone value counts as a list of one."""
        if value is None or value.null or value.data == {}:
            return ()
        items = value.data if isinstance(value.data, list) else [value]
        parsed = (self.scalar(as_text(i), f"each of {label}", parse, None) for i in items)
        return tuple(item for item in parsed if item is not None)


def as_text(value: Value) -> Value:
    """Undoes YAML's reading of `fe80::` or `port: 443`, in a list, as a mapping."""
    if not isinstance(value.data, dict) or len(value.data) != 1 or value.key:
        return value
    [(key, child)] = value.data.items()
    if not isinstance(child.data, str):
        return value
    return Value(f"{key}:{child.data}", value.line, value.start, value.end)


_OTHER_TOOLS_ACTIONS = {
    **dict.fromkeys(("reject", "rejected", "reject-drop", "reject-tinygif", "refuse"), "block"),
    **dict.fromkeys(("deny", "drop", "discard", "blackhole", "restrict"), "block"),
    **dict.fromkeys(("proxy", "vpn", "redirect", "indirect"), "tunnel"),
    **dict.fromkeys(("bypass", "freedom"), "direct"),
}


def suggestion(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    spellings = {name.lower(): name for name in known}
    meant = _OTHER_TOOLS_ACTIONS.get(word.lower())
    if meant and "direct" in spellings:  # by its letters, `reject` is nearest to `direct`
        return f"; did you mean '{meant}'?" if meant in spellings else ""
    close = get_close_matches(word.lower()[:100], spellings, n=1)
    return f"; did you mean '{spellings[close[0]]}'?" if close else ""


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word not in TRUE_WORDS | FALSE_WORDS:
        raise ValueError("must be true or false")
    return word in TRUE_WORDS


def one_of(*words: Word) -> Callable[[str], Word]:
    def parse(text: str) -> Word:
        for word in words:
            if word == text.strip().lower():
                return word
        raise ValueError(f"must be {' or '.join(words)}{suggestion(text, words)}")

    return parse


def whole_number(text: str) -> int | None:
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def version_number(value: Value) -> int | None:
    return whole_number(value.data.removesuffix(".0")) if isinstance(value.data, str) else None


def interval(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError:
        seconds = 0
    if seconds < MIN_INTERVAL_SECONDS:
        raise ValueError("must be a length of time such as 30s, 5m or 1d, and at least 1s")
    return seconds


def filled(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("must be one line of text, and not empty")
    return text.strip()


def _shape(value: Value) -> str:
    if isinstance(value.data, str):
        return "a single value"
    return "a list" if isinstance(value.data, list) else "a mapping"
