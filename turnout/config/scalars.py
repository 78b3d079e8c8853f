"""Finds where each key and value stands in a configuration, also in one that is not valid YAML."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from turnout.config.errors import ConfigError
from turnout.config.tree import Value, parse_tree

Keys = tuple[str, ...]

# The keys whose values are never secret, unless they hold a URL.
PLAIN_KEYS = frozenset(
    {
        *("version", "address", "socks_port", "http_port", "allow", "port", "direct", "tunnel"),
        *("canary", "strip_ech", "enabled", "lan", "containers", "sniff", "offload", "strict"),
        *("kill_switch", "selected", "last_used", "profile", "history", "mode", "rules", "pick"),
        *("every", "via", "format", "path", "geosite", "geoip", "gateway"),
    }
)
# The keys under these are names that the user chose.
NAMED_SECTIONS = frozenset({"nodes", "groups", "subscriptions", "lists", "profiles", "presets"})
KNOWN_KEYS = (
    PLAIN_KEYS
    | NAMED_SECTIONS
    | {"proxy", "users", "dns", "names", "control", "server", "split_tunnel", "probe", "url"}
)

_PROPERTIES = re.compile(r"(?:[&!]\S*+\s*+)*+")
_LEAD = re.compile(r"(?:\s|-(?!\S))*+")
_KEY = re.compile(r"""["']?([\w.*-]++)["']? ?:(?!\S)""")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"?' r"|'((?:[^']|'')*+)'?")
_PLAIN = re.compile(r"((?:\S|\s++(?=[^#]))++)")
_PLAIN_IN_BRACKETS = re.compile(r"((?:[^\s,\]}]|\s++(?=[^#,\]}]))++)")


class Scalar(NamedTuple):
    keys: Keys  # the keys above it, with misspellings corrected
    start: int  # inside its quotes. An alias has no text of its own, so `end` is the same
    end: int
    text: str
    is_key: bool = False


def find_scalars(text: str) -> tuple[list[Scalar], bool]:
    """Also says whether the text is valid YAML. If not, indentation tells what is under what."""
    try:
        return list(scalars_of(parse_tree(text, Path()), text)), True
    except ConfigError:
        return list(_scan_lines(text)), False


def scalars_of(value: Value, text: str, keys: Keys = ()) -> Iterator[Scalar]:
    """What an alias repeats is given again, under the alias's keys."""
    if isinstance(value.data, dict):
        for name, child in value.data.items():
            if child.key:
                yield _scalar(child.key, text, keys)._replace(is_key=True)
            yield from scalars_of(child, text, _with_key(keys, name))
    elif isinstance(value.data, list):
        for child in value.data:
            yield from scalars_of(child, text, keys)
    elif not value.null:
        yield _scalar(value, text, keys)


def _scalar(value: Value, text: str, keys: Keys) -> Scalar:
    start, end = _end_of(_PROPERTIES, text, value.start, value.end), value.end
    if text.startswith("*", start):
        end = start
    elif value.style in ("'", '"'):
        start, end = start + 1, end - 1
    return Scalar(keys, start, end, str(value.data))


def _scan_lines(text: str) -> Iterator[Scalar]:
    above: list[tuple[int, Keys]] = []  # each enclosing key's column, and the keys down to it
    for line in re.finditer(r"[^\r\n]+", text):
        at, end = _end_of(_LEAD, text, *line.span()), line.end()
        if at == end or text[at] == "#":
            continue
        column = len(text[line.start() : at].expandtabs(2))
        while above and above[-1][0] >= column:
            above.pop()
        keys = above[-1][1] if above else ()
        if key := _KEY.match(text, at, end):
            yield Scalar(keys, *key.span(1), key[1], is_key=True)
            keys, at = _with_key(keys, key[1]), key.end()
            above.append((column, keys))
        yield from _scan_values(text, at, end, keys)


def _scan_values(text: str, at: int, end: int, keys: Keys) -> Iterator[Scalar]:
    brackets: list[Keys] = []
    while at < end and text[at] != "#":
        if text[at] in "[{":
            brackets.append(keys)
        elif brackets and text[at] in ",]}":
            keys = brackets[-1] if text[at] == "," else brackets.pop()
        elif brackets and (key := _KEY.match(text, at, end)):
            yield Scalar(keys, *key.span(1), key[1], is_key=True)
            keys, at = _with_key(keys, key[1]), key.end() - 1
        elif not text[at].isspace():
            plain = _PLAIN_IN_BRACKETS if brackets else _PLAIN
            if found := _QUOTED.match(text, at, end) or plain.match(text, at, end):
                inside = found.lastindex or 0
                yield Scalar(keys, *found.span(inside), found[inside])
                at = found.end() - 1
        at += 1


def _with_key(keys: Keys, key: str) -> Keys:
    if not re.fullmatch(r"[\w.-]{1,64}", key):
        return (*keys, "_")  # it may be a secret that lost its place
    is_name = len(keys) == 1 and keys[0] in NAMED_SECTIONS
    return (*keys[:8], key if is_name else _corrected(key))


@lru_cache(maxsize=256)
def _corrected(key: str) -> str:
    return next(iter(get_close_matches(key, KNOWN_KEYS, n=1, cutoff=0.8)), key)


def _end_of(pattern: re.Pattern[str], text: str, start: int, end: int) -> int:
    found = pattern.match(text, start, end)
    return found.end() if found else start
