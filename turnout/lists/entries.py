"""Checks one entry and adds it to a list. A `ValueError` says why it cannot be used."""

import re
from collections.abc import Iterator
from ipaddress import ip_address

from turnout.core.conditions import PREFIXES
from turnout.core.names import normalise_name
from turnout.core.regexes import compile_regex
from turnout.core.rules import NameKind, OwnerIs
from turnout.core.sets import Prefix, as_prefix
from turnout.lists.model import LimitError, ParsedList

MAX_REGEX_LENGTH = 1024

ADDRESS_LIKE = re.compile(r"(?:[0-9.]+|\[?[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*\]?)(?:/[0-9.]+)?", re.I)
_KEYWORD = re.compile(r"[\w.-]{1,253}", re.ASCII)
_WILDCARD = re.compile(r"[\w.*?-]+", re.ASCII)


def add_name(parsed: ParsedList, kind: NameKind, value: str) -> None:
    if kind == "regexp":
        if not 0 < len(value) <= MAX_REGEX_LENGTH:
            raise ValueError(f"a regular expression has 1 to {MAX_REGEX_LENGTH:,} characters")
        count_regex(parsed, value)
    elif kind == "keyword":
        if not _KEYWORD.fullmatch(value):
            raise ValueError("a keyword has only ASCII letters, digits, '.', '-' and '_'")
    else:
        value = normalise_name(value)
        if value.rpartition(".")[2].isdigit():
            raise ValueError("a name cannot end in a number")
        if not value.strip("-_."):
            raise ValueError("a ruled line, not a name")
    parsed.names.setdefault(kind, []).append(value)


def count_regex(parsed: ParsedList, pattern: str) -> None:
    try:
        size = compile_regex(pattern).programsize
    except ValueError as error:
        if "too large" in str(error):  # finding that out is slow, so it is not done twice
            raise LimitError("a regular expression is too large") from None
        parsed.budget.spend(0)
        raise
    parsed.budget.spend(size)


def wildcard_regex(text: str, star: str = ".*") -> str:
    """Unanchored. `?` is one character."""
    if not _WILDCARD.fullmatch(text):
        raise ValueError("not a pattern for host names")
    return text.lower().replace(".", r"\.").replace("?", ".").replace("*", star)


def network_of(text: str) -> Prefix:
    if "/" not in text:
        text += "/128" if ":" in text else "/32"
    packed, length = as_prefix(text)
    if not 0 <= length <= 8 * len(packed):
        raise ValueError("the prefix is longer than the address")
    return packed, length


def add_host(parsed: ParsedList, kind: NameKind, text: str) -> None:
    """A name, or an address or network where a name was expected."""
    if ADDRESS_LIKE.fullmatch(text):
        parsed.networks.append(network_of(text))
    else:
        add_name(parsed, kind, text)


def add_process(parsed: ParsedList, program: str) -> None:
    if not program.isprintable():
        raise ValueError("not a program's name or path")
    test = PREFIXES["process"](program)
    assert isinstance(test, OwnerIs)
    parsed.owners.append(test.key)


def range_prefixes(first: bytes, last: bytes) -> Iterator[Prefix]:
    """The fewest networks that cover the addresses from `first` to `last`, both packed."""
    size, start, end = len(first), int.from_bytes(first), int.from_bytes(last)
    if size not in (4, 16) or size != len(last) or start > end:
        raise ValueError("not a range of addresses")
    while start <= end:
        aligned = (start & -start).bit_length() - 1 if start else 8 * size
        host_bits = min(aligned, (end - start + 1).bit_length() - 1)
        yield start.to_bytes(size), 8 * size - host_bits
        start += 1 << host_bits


def add_range(parsed: ParsedList, first: bytes, last: bytes) -> None:
    parsed.networks += range_prefixes(first, last)
    parsed.check_size()


def add_typed_range(parsed: ParsedList, first: str, last: str) -> None:
    add_range(parsed, ip_address(first).packed, ip_address(last).packed)
