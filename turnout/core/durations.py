"""Lengths of time as people write them: 90s, 5m, 1h30m, 2d."""

import re

_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(
    r"(\d{1,9}(?:\.\d+)?) *(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *"
)


def parse_duration(text: str) -> float:
    """In seconds. A bare number is refused, since it could mean seconds or minutes."""
    written = text.strip().lower()
    seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in _PART.findall(written))
    if not written or _PART.sub("", written):
        raise ValueError(f"{text!r} is not a length of time: write it like 90s, 5m, 1h or 1d")
    if not seconds:
        raise ValueError("a length of time must be more than zero")
    return seconds


def show_duration(seconds: float) -> str:
    left, parts = max(1, round(seconds)), []
    for unit, size in _UNITS.items():
        count, left = divmod(left, size)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts[:2])
