"""Turns mihomo's filters of node names, which may look around, into patterns that RE2 takes."""

import re
from itertools import permutations
from typing import NamedTuple

from turnout.config.groups import MAX_PATTERN
from turnout.convert.importing.fields import shown
from turnout.core.regexes import compile_regex

MAX_WANTED = 3  # patterns that must all occur: each order of them is spelled out

_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*\]"
_TOKEN = re.compile(rf"\\.|{_CLASS}|\(\?-?i\)|\((?:\?(?:<?[=!]|-?i?:))?|.", re.S)
_ONE_CHARACTER = re.compile(r"\\[dsw]|\\\W|[^\\.^$|()\[\]*+?{}]")
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_FLAGS = ("(?i)", "(?-i)")
_ANYTHING: tuple[list[str], ...] = ([], [".", "*"], [".", "*", "?"], [".", "+"])

Tokens = list[str]


class Filter(NamedTuple):
    """A name passes if all of `wanted` occur in it, and none of `unwanted`."""

    wanted: tuple[str, ...] = ()
    unwanted: tuple[str, ...] = ()

    @property
    def match(self) -> str | None:
        return "|".join(".*".join(order) for order in permutations(self.wanted)) or None

    @property
    def exclude(self) -> str | None:
        return "|".join(self.unwanted) or None

    def wants(self, name: str) -> bool:
        return all(compile_regex(each).search(name) for each in self.wanted)

    def excludes(self, name: str) -> bool:
        return any(compile_regex(each).search(name) for each in self.unwanted)

    def passes(self, name: str) -> bool:
        return self.wants(name) and not self.excludes(name)


def read_filter(keep: str, drop: str = "") -> Filter:
    """From `filter` and `exclude-filter`, in which a backquote separates alternatives."""
    kept = [_read(each) for each in keep.split("`") if each]
    if len(kept) > 1:
        if any(each.unwanted or not each.wanted for each in kept):
            raise ValueError(f"the filter {shown(keep)} has alternatives that look ahead")
        kept = [Filter((f"(?:{'|'.join(each.match or '' for each in kept)})",))]
    wanted, unwanted = kept[0] if kept else Filter()
    for each in map(_read, filter(None, drop.split("`"))):
        if not each.unwanted:
            unwanted += (each.match or "^",)
        elif not each.wanted:
            wanted += (f"(?:{each.exclude})",)
        else:
            raise ValueError(f"the filter {shown(drop)} both wants and rules out names")
    if len(wanted) > MAX_WANTED:
        raise ValueError(f"the filter {shown(keep)} looks ahead more than {MAX_WANTED} times")
    result = Filter(wanted, unwanted)
    if max(len(result.match or ""), len(result.exclude or "")) > MAX_PATTERN:
        raise ValueError(f"its filters would take more than {MAX_PATTERN} characters")
    return result


def _read(pattern: str) -> Filter:
    try:
        if len(pattern) > MAX_PATTERN:
            raise ValueError(f"has more than {MAX_PATTERN} characters")
        spelled = re.sub(r"\\u([0-9a-fA-F]{4})", r"\\x{\1}", pattern.removeprefix("(?u)"))
        result = _split(_TOKEN.findall(spelled))
        for each in (*result.wanted, *result.unwanted):
            compile_regex(each)
    except ValueError as error:
        raise ValueError(f"the filter {shown(pattern)}: {error}") from None
    return result


def _split(tokens: Tokens) -> Filter:
    """Takes the look-aheads off the front. Each says what the whole name has, or lacks."""
    wanted: list[str] = []
    unwanted: list[str] = []
    flag, is_anchored, rest = "-i", False, tokens  # mihomo minds case, unless told not to
    while rest and not _has_alternatives(rest):
        first, end = rest[0], _end_of(rest, 0)
        inner = rest[1 : end - 1]
        if first in _FLAGS:
            flag = first[2:-1]
        elif first == "^":
            is_anchored = True
        elif first == "(?=" or (first == "(?!" and is_anchored):
            (wanted if first == "(?=" else unwanted).append(_piece(inner, flag, is_anchored))
        elif is_anchored and rest[end:] in (["*", "$"], ["+", "$"]) and (never := _tempered(inner)):
            unwanted.append(_piece(never, flag, is_anchored=False))
            end = len(rest)
        else:
            break
        rest = rest[end:]
    if rest not in _ANYTHING and not (rest[-1] == "$" and rest[:-1] in _ANYTHING[1:]):
        wanted.append(_piece(rest, flag, is_anchored))
    return Filter(tuple(wanted), tuple(unwanted))


def _tempered(inner: Tokens) -> Tokens:
    """X, of `(?!X).`: repeated from end to end, that rules X out everywhere."""
    is_tempered = inner[:1] == ["(?!"] and inner[_end_of(inner, 0) :] == ["."]
    return inner[1:-2] if is_tempered else []


def _piece(tokens: Tokens, flag: str, is_anchored: bool) -> str:
    """A pattern to search for, which keeps its own case rule beside others."""
    has_alternatives = _has_alternatives(tokens)
    if tokens[:2] == [".", "*"] and not has_alternatives:
        tokens, is_anchored = tokens[3 if tokens[2:3] == ["?"] else 2 :], False
    while tokens[-3:] == [".", "*", "$"] or tokens[-2:] == [".", "*"]:
        tokens = tokens[: -3 if tokens[-1] == "$" else -2]
    if tokens[:1] == ["(?i)"]:
        tokens, flag = tokens[1:], "i"
    return f"{'^' * is_anchored}(?{flag}:{_without_looks(tokens)})"


def _without_looks(tokens: Tokens) -> str:
    """A look at one character before or after a word may as well take that character."""
    spelled, at = [], 0
    while at < len(tokens):
        if (token := tokens[at]) not in _LOOKS:
            spelled.append(token)
            at += 1
            continue
        end = _end_of(tokens, at)
        is_behind = "<" in token
        if not (_starts_word(tokens, at) if is_behind else _ends_word(tokens, end)):
            raise ValueError("looks around in the middle of a word, which RE2 cannot")
        inner = tokens[at + 1 : end - 1]
        if token.endswith("="):
            spelled.append(f"(?:{_without_looks(inner)})")
        else:
            spelled.append(f"(?:{'^' if is_behind else '$'}|[^{_characters(inner)}])")
        at = end
    return "".join(spelled)


def _starts_word(tokens: Tokens, at: int) -> bool:
    before = tokens[:at]
    return not before or before[-1] == "|" or before[-1][0] == "(" or before[-2:] == [".", "*"]


def _ends_word(tokens: Tokens, end: int) -> bool:
    return tokens[end : end + 1] in ([], ["|"], [")"]) or tokens[end : end + 2] == [".", "*"]


def _characters(tokens: Tokens) -> str:
    """The inside of a class that holds each of the alternatives."""
    choices = tokens[::2]
    if set(tokens[1::2]) - {"|"} or not all(
        _ONE_CHARACTER.fullmatch(each) or re.match(r"\[[^^]", each) for each in choices
    ):
        raise ValueError("looks around by more than one character, which RE2 cannot")
    inside = (each[1:-1] if each[0] == "[" else each for each in choices)
    return "".join(re.sub(r"^-|(?<!\\)-$", r"\\-", each) for each in inside)


def _end_of(tokens: Tokens, start: int) -> int:
    """Past the token, or past the whole group that it opens."""
    depth = 0
    for at in range(start, len(tokens)):
        token = tokens[at]
        depth += (token[0] == "(" and token not in _FLAGS) - (token == ")")
        if depth <= 0:
            return at + 1
    raise ValueError("has an unclosed bracket")


def _has_alternatives(tokens: Tokens) -> bool:
    at = 0
    while at < len(tokens) and tokens[at] != "|":
        at = _end_of(tokens, at)
    return at < len(tokens)
