"""What every reader produces, and what a load reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from turnout.core.rules import NameKind
from turnout.core.sets import Prefix, RuleSet
from turnout.core.text import printable

MAX_ENTRIES = 5_000_000
MAX_KEYWORDS = 100_000
MAX_REGEXES = 10_000  # wildcards count too
MAX_REGEX_INSTRUCTIONS = 1_000_000  # of all a list's expressions, as RE2 compiles them
MAX_NESTING = 16
MAX_EXAMPLES = 20
MAX_EXAMPLE_LENGTH = 80


class ListError(ValueError):
    """A list cannot be loaded. The message names the file and the cause, and is safe to print."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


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
