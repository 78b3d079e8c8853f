"""AdGuard and Adblock Plus rules, as far as they speak of whole hosts."""

import re

from turnout.lists import plain
from turnout.lists.model import ADDRESS_LIKE, ParsedList, add_host, add_name, wildcard_regex
from turnout.lists.text import CLEAN_NAME, read_lines, without_comment

_COMMENT = re.compile(r"^[!;]|^#(?![@?$%]?#[^\s#])|^\[(?i:adblock|adguard|autoproxy|ublock)|\s[#!]")
_COSMETIC = re.compile(r"#[@?$%]{0,3}#|\$@?\$")
_PATTERN = re.compile(r"(\|\||\||://|)(.*?)(\^\|?|\||)", re.S)  # an .srs key may have lines
_STARTS = {"||": r"(?:^|\.)", "|": "^", "://": "^", "": ""}
_HARMLESS = {"important", "all"}
_SHORTEST_PATTERN = 3  # AdGuard refuses shorter ones as too wide

Rule = tuple[str, frozenset[str]]  # a pattern and its modifiers


def read(text: str) -> ParsedList:
    disabled = _disabled(text)
    # Each overrides those before it: exceptions, important blocks, important exceptions.
    allowed, important, always_allowed = ParsedList(), ParsedList(), ParsedList()

    def add(blocked: ParsedList, entry: str) -> None:
        if _COSMETIC.search(entry):
            raise ValueError("it changes a page's contents")
        pattern, modifiers = _split(entry)
        if "badfilter" in modifiers or (pattern.lower(), modifiers) in disabled:
            return
        if narrowing := modifiers - _HARMLESS:
            raise ValueError(f"${min(narrowing)[:40]} applies it to only some requests")
        layers = (allowed, always_allowed) if pattern.startswith("@@") else (blocked, important)
        layer = layers["important" in modifiers]
        layer.budget = blocked.budget
        if entry[0] not in "|@/" and len(entry.split()) > 1:
            plain.add_line(blocked, entry)
        else:
            add_pattern(layer, pattern.removeprefix("@@"))

    blocked = read_lines(text, add, rf"\|\|{CLEAN_NAME}\^", ("suffix",), _COMMENT)
    if disabled:  # the commonest lines never reach `add`
        names = blocked.names["suffix"]
        names[:] = [name for name in names if (f"||{name}^", frozenset()) not in disabled]
    blocked.extend(important)
    allowed.extend(always_allowed)
    if len(allowed):
        blocked.exceptions = allowed
        if len(important):
            allowed.exceptions = important
            important.exceptions = always_allowed if len(always_allowed) else None
    return blocked


def _split(entry: str) -> Rule:
    pattern, dollar, modifiers = entry.rpartition("$")
    if not dollar or (entry.endswith("/") and entry.removeprefix("@@").startswith("/")):
        return entry, frozenset()
    return pattern, frozenset(filter(None, map(str.strip, modifiers.lower().split(","))))


def _disabled(text: str) -> set[Rule]:
    """The rules that `$badfilter` names."""
    if "badfilter" not in (text := text.lower()):
        return set()
    lines = (line for line in text.split("\n") if "badfilter" in line)
    rules = (_split(without_comment(line, _COMMENT)) for line in lines)
    return {(pattern, rest - {"badfilter"}) for pattern, rest in rules if "badfilter" in rest}


def add_pattern(parsed: ParsedList, pattern: str) -> None:
    if len(pattern) > 2 and pattern[0] == pattern[-1] == "/":
        if "/" in pattern[1:-1].replace("[^/]", ""):
            raise ValueError("it needs the whole URL")
        add_name(parsed, "regexp", pattern[1:-1])
        return
    found = _PATTERN.fullmatch(pattern)
    assert found is not None, "every part is optional"
    start, body, end = found.groups()
    if ADDRESS_LIKE.fullmatch(body) and (end or not start):
        add_host(parsed, "full", body)
    elif re.search(r"[/?=&:^]", body):
        raise ValueError("it is about part of a URL, not the whole host")
    elif start and end and "*" not in body and not body.startswith("."):
        add_name(parsed, "suffix" if start == "||" else "full", body)
    elif end and (below := re.fullmatch(r"\*\.([^*]+)" if start else r"\*?\.([^*]+)", body)):
        add_name(parsed, "sub", below[1])
    elif not (start or end) and re.fullmatch(r"\w[\w-]*(?:\.[\w-]+)+", body):
        add_name(parsed, "full", body)
    elif len(body.replace("*", "")) < _SHORTEST_PATTERN:
        raise ValueError("it would match nearly everything")
    elif not (start or end) and body.isalnum():
        raise ValueError("a bare word is taken for a title; write *word* for part of a name")
    else:
        add_name(parsed, "regexp", _STARTS[start] + wildcard_regex(body) + ("$" if end else ""))
