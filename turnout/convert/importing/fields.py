"""Typed access to another tool's document, where any value may have any type."""

from collections.abc import Mapping
from typing import Any

Fields = Mapping[str, Any]

MAX_SHOWN = 80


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
