"""What every reader produces and a load reports, and the checks that add an entry to a list.

Each `add_` function raises a `ValueError` that says why its entry cannot be used.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import NamedTuple

from turnout.core.conditions import PREFIXES
from turnout.core.names import normalise_name
from turnout.core.regexes import RegexTooLarge, compile_regex
from turnout.core.rules import NameKind, OwnerIs
from turnout.core.sets import Prefix, RuleSet, as_prefix
from turnout.core.text import printable

MAX_ENTRIES = 5_000_000
MAX_KEYWORDS = 100_000
MAX_REGEXES = 10_000  # wildcards count too
MAX_REGEX_INSTRUCTIONS = 1_000_000  # of all a list's expressions, as RE2 compiles them
MAX_NESTING = 16
MAX_EXAMPLES = 20
MAX_EXAMPLE_LENGTH = 80

MAX_REGEX_LENGTH = 1024

ADDRESS_LIKE = re.compile(r"(?:[0-9.]+|\[?[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*\]?)(?:/[0-9.]+)?", re.I)
_KEYWORD = re.compile(r"[\w.-]{1,253}", re.ASCII)
_WILDCARD = re.compile(r"[\w.*?-]+", re.ASCII)


class ListError(ValueError):
    """A list cannot be loaded. The message names the file and the cause, and is safe to print."""

    def __init__(self, message: str, lacks_category: bool = False) -> None:
        super().__init__(printable(message))
        self.lacks_category = lacks_category


class MissingCategory(ValueError):
    """A geodata file can be read, but does not hold what was asked for."""


class LimitError(ValueError):
    """Refuses the whole file, where another `ValueError` may skip only an entry."""


@dataclass(slots=True)
class RegexBudget:
    count: int = 0
    instructions: int = 0

    def spend(self, instructions: int) -> None:
        self.count += 1
        self.instructions += instructions
        if self.count > MAX_REGEXES:
            raise LimitError(f"over the limit of {MAX_REGEXES:,} regular expressions and wildcards")
        if self.instructions > MAX_REGEX_INSTRUCTIONS:
            raise LimitError("its regular expressions are too large together")


class SkippedEntry(NamedTuple):
    line: int | None  # None in a format without lines
    text: str
    cause: str

    def __str__(self) -> str:
        place = "" if self.line is None else f"line {self.line}: "
        return printable(f"{place}{self.text!r}: {self.cause}")


@dataclass(slots=True)
class Skipped:
    """Counts the entries that cannot be used, and keeps the first few."""

    count: int = 0
    examples: list[SkippedEntry] = field(default_factory=list)

    def add(self, line: int | None, text: str, cause: str) -> None:
        self.count += 1
        if len(self.examples) < MAX_EXAMPLES:
            self.examples.append(SkippedEntry(line, text[:MAX_EXAMPLE_LENGTH], cause))

    def __str__(self) -> str:
        if self.count == 1:
            return f"skipped 1 entry: {self.examples[0]}"
        return f"skipped {self.count:,} entries, such as " + "; ".join(map(str, self.examples[:3]))


@dataclass(slots=True)
class ParsedList:
    """Valid entries only. What `exceptions` skipped is counted in the outermost list."""

    names: dict[NameKind, list[str]] = field(default_factory=dict)
    networks: list[Prefix] = field(default_factory=list)
    owners: list[str] = field(default_factory=list)
    exceptions: "ParsedList | None" = None
    literal_networks: list[Prefix] = field(default_factory=list)  # marked `no-resolve`
    skipped: Skipped = field(default_factory=Skipped)
    budget: RegexBudget = field(default_factory=RegexBudget)

    def __len__(self) -> int:
        """The number of entries, exceptions aside."""
        others = len(self.networks) + len(self.literal_networks) + len(self.owners)
        return sum(map(len, self.names.values())) + others

    def __bool__(self) -> bool:
        return True

    def extend(self, other: "ParsedList") -> None:
        """Adds its entries, and not its exceptions."""
        for kind, names in other.names.items():
            self.names.setdefault(kind, []).extend(names)
        self.networks += other.networks
        self.literal_networks += other.literal_networks
        self.owners += other.owners

    def attempt(self, add: Callable[[str], None], entry: str, line: int | None = None) -> None:
        """Reports the entry as skipped if `add` refuses it."""
        try:
            add(entry)
        except LimitError:
            raise
        except ValueError as error:
            self.skipped.add(line, entry, str(error))

    def check_size(self) -> None:
        if len(self) > MAX_ENTRIES:
            raise LimitError(f"over the limit of {MAX_ENTRIES:,} entries")
        if len(self.names.get("keyword", ())) > MAX_KEYWORDS:
            raise LimitError(f"over the limit of {MAX_KEYWORDS:,} keywords")

    def compile(self) -> RuleSet:
        return RuleSet(
            ((kind, name) for kind, names in self.names.items() for name in names),
            self.networks,
            self.owners,
            exceptions=self.exceptions.compile() if self.exceptions else None,
            literal_networks=self.literal_networks,
        )


@dataclass(frozen=True, slots=True)
class Report:
    format: str
    skipped: Skipped


class Loaded(NamedTuple):
    members: RuleSet
    report: Report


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
    except RegexTooLarge:  # finding that out is slow, so it is not done twice
        raise LimitError("a regular expression is too large") from None
    except ValueError:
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
