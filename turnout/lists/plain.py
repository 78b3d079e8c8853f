"""Lists with a bare name on each line: plain ones, v2fly's, and Surge's domain sets."""

import re

from turnout.core.rules import NameKind
from turnout.lists.entries import ADDRESS_LIKE, add_host, add_name, add_typed_range
from turnout.lists.model import ParsedList
from turnout.lists.text import CLEAN_NAME, COMMENT, read_lines

# Not every #, which is syntax in `example.com##.banner`.
_COMMENT = re.compile(COMMENT.pattern + r"|#(?![#@?$%])(?<![#@?$%]#)")
_FOREIGN = re.compile(r"[\s:/,;|^$@!#=]")
_RANGE = re.compile(r"([0-9.]{7,15}|[0-9a-f]*:[0-9a-f:]+) ?- ?([0-9.]{7,15}|[0-9a-f:]+)", re.I)
_WILDCARD = re.compile(r"^[*+]?\.")
_HEADING = re.compile(r"(?i:domain|host|hostname|name|ip|cidr|url|site|\w*list)s?|[A-Z][a-z]{3,}")
_V2FLY_KINDS: dict[str, NameKind] = {
    "domain": "suffix",
    "full": "full",
    "keyword": "keyword",
    "regexp": "regexp",
}
_V2FLY_ATTRIBUTES = re.compile(r"(?::@|\s[@&])[\w!-].*")


def read(text: str) -> ParsedList:
    """A name covers all names below it, as in a rule."""
    return read_lines(text, _add_plain, CLEAN_NAME, ("suffix",), _COMMENT)


def read_v2fly(text: str) -> ParsedList:
    common = rf"(?:(?:domain:)?{CLEAN_NAME}|full:{CLEAN_NAME})(?:[: ]@[a-z!-]+)?"
    return read_lines(text, _add_v2fly, common, ("suffix", "full"), _COMMENT)


def read_domain_set(text: str) -> ParsedList:
    common = rf"\.{CLEAN_NAME}|{CLEAN_NAME}"
    return read_lines(text, _add_to_domain_set, common, ("suffix", "full"), _COMMENT)


def refuse_title(parsed: ParsedList, entry: str) -> None:
    """A first line of one word could be a top-level domain, and would then match far too much."""
    if _HEADING.fullmatch(entry) and len(parsed) == 0:
        raise ValueError("taken for a title; end it with a dot if it is a name")


def _add_plain(parsed: ParsedList, entry: str) -> None:
    entry = entry.rstrip(",; \t")
    if len(entry) > 2 and entry[0] + entry[-1] in ('""', "''", "“”", "\u2018\u2019"):
        entry = entry[1:-1]
    refuse_title(parsed, entry)
    if ends := _RANGE.fullmatch(entry):
        add_typed_range(parsed, ends[1], ends[2])
    elif ADDRESS_LIKE.fullmatch(entry):
        add_host(parsed, "suffix", entry)
    elif _FOREIGN.search(entry):
        raise ValueError("not a plain name, address or network")
    else:
        add_name(parsed, "suffix", _WILDCARD.sub("", entry))


def _add_v2fly(parsed: ParsedList, entry: str) -> None:
    entry = _V2FLY_ATTRIBUTES.sub("", entry).rstrip()
    prefix, colon, value = entry.partition(":")
    prefix = prefix.strip().lower()
    if colon and prefix == "include":
        raise ValueError("other files are not read: add that one as a list, or use geosite:")
    if colon and prefix in _V2FLY_KINDS:
        add_name(parsed, _V2FLY_KINDS[prefix], value.strip())
    else:
        _add_plain(parsed, entry)


def _add_to_domain_set(parsed: ParsedList, entry: str) -> None:
    refuse_title(parsed, entry)
    if entry.startswith("."):
        add_name(parsed, "suffix", entry[1:])
    else:
        add_host(parsed, "full", entry)
