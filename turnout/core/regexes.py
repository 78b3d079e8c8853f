"""Regular expressions in linear time. RE2 is imported only once there is one."""

from collections.abc import Sequence
from typing import Any

_MAX_MEMORY = 32 << 20  # for one automaton, and only as it is used
_PATTERNS_PER_SET = 512


class RegexTooLarge(ValueError):
    """The pattern is valid, but its automaton is over the memory limit."""


def _options() -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    options.case_sensitive = False
    options.max_mem = _MAX_MEMORY
    return options


def compile_regex(pattern: str) -> Any:
    """Raises `ValueError` with RE2's reason."""
    import re2

    try:
        return re2.compile(pattern, _options())
    except re2.error as error:
        reason = error.args[0]
        text = reason.decode(errors="replace") if isinstance(reason, bytes) else reason
        # RE2's binding gives no code for the error, only its text.
        kind = RegexTooLarge if text.startswith("pattern too large") else ValueError
        raise kind(f"not a regular expression that RE2 accepts ({text})") from None


class RegexSet:
    """Finds which of many patterns occur in a name."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._sets = [
            (start, _compile_set(patterns[start : start + _PATTERNS_PER_SET]))
            for start in range(0, len(patterns), _PATTERNS_PER_SET)
        ]

    def matches(self, name: str) -> list[int]:
        found: list[int] = []
        for start, compiled in self._sets:
            if indexes := compiled and compiled.Match(name):
                found += [start + index - 1 for index in indexes if index]
            else:
                chunk = enumerate(self._patterns[start : start + _PATTERNS_PER_SET], start)
                found += [index for index, text in chunk if compile_regex(text).search(name)]
        return found


def _compile_set(patterns: Sequence[str]) -> Any:
    """None when the patterns are too big for one automaton, and must be tried one by one."""
    import re2

    compiled = re2.Set.SearchSet(_options())
    try:
        # A set that runs out of memory reports no match. One that always matches tells them apart.
        for pattern in ("^", *patterns):
            compiled.Add(pattern)
        compiled.Compile()
    except re2.error:
        return None
    return compiled
