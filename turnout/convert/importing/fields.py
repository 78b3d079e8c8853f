"""Parses another tool's JSON or YAML, and gives typed access to values that may have any type.

JSON may have comments. Errors give a line and never quote it: it may hold a secret.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from turnout.lists.text import as_strict_json

MAX_DEPTH = 100
MAX_VALUES = 2_000_000  # counting each use of a YAML alias

_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"

MAX_SHOWN = 80


class DocumentError(ValueError):
    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Keeps numbers and dates as written, since `0123` or `1e5` may be a password."""


for _tag in ("int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: _as_written(node.value))


def _as_written(text: str) -> int | str:
    return int(text) if re.fullmatch("0|[1-9][0-9]{0,8}", text) else text


def parse_json(text: str) -> Any:
    try:
        return _bounded(json.loads(as_strict_json(text)))
    except json.JSONDecodeError as error:
        raise DocumentError(error.lineno, f"not valid JSON: {error.msg}") from None
    except RecursionError:
        raise DocumentError(None, _TOO_DEEP) from None


def parse_yaml(text: str) -> Any:
    try:
        _check_events(text)
        return _bounded(yaml.load(text, _Loader))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = re.sub(r" ?'.*'", "", getattr(error, "problem", None) or "it is not plain text")
        raise DocumentError(mark and mark.line + 1, f"not valid YAML: {cause}") from None


def _check_events(text: str) -> None:
    """Measures the document before it is built, which recurses and copies what `<<` merges."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _Loader):
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        _check_bounds(len(opened), total)


def _bounded(document: Any) -> Any:
    pending, total = [(document, 0)], 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict | list):
            total += len(value)
            _check_bounds(depth, total)
            inner = value.values() if isinstance(value, dict) else value
            pending += [(each, depth + 1) for each in inner]
    return document


def _check_bounds(depth: int, total: int) -> None:
    if depth > MAX_DEPTH:
        raise DocumentError(None, _TOO_DEEP)
    if total > MAX_VALUES:
        raise DocumentError(None, f"holds more than {MAX_VALUES:,} values")


Fields = Mapping[str, Any]


def mapping(value: object, what: str = "this") -> Fields:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a mapping of keys to values")
    return {str(key): item for key, item in value.items()}


def folded(value: object, what: str = "this") -> Fields:
    """Xray reads its keys without case."""
    return {key.lower(): item for key, item in mapping(value, what).items()}


def items(value: object) -> list[Any]:
    """A list of one may be written bare."""
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def text(value: object) -> str:
    if isinstance(value, dict | list):
        raise ValueError("a list or mapping stands where a single value belongs")
    return "" if value is None else str(value)


def texts(value: object) -> list[str]:
    return [text(item) for item in items(value)]


def joined(value: object) -> str:
    return ",".join(texts(value))


def shown(value: str) -> str:
    return f"'{value if len(value) <= MAX_SHOWN else value[: MAX_SHOWN - 3] + '...'}'"
