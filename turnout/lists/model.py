"""What every reader produces, and what a load reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from turnout.core.rules import NameKind
from turnout.core.sets import Prefix, RuleSet
from turnout.core.text import printable

MAX_EXAMPLES = 20
MAX_EXAMPLE_LENGTH = 80


class ListError(ValueError):
    """A list cannot be loaded. The message names the file and the cause, and is safe to print."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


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
    no_resolve: bool = False
    skipped: Skipped = field(default_factory=Skipped)

    def compile(self) -> RuleSet:
        return RuleSet(
            ((kind, name) for kind, names in self.names.items() for name in names),
            self.networks,
            self.owners,
            exceptions=self.exceptions.compile() if self.exceptions else None,
            no_resolve=self.no_resolve,
        )


Reader = Callable[[bytes], ParsedList]  # raises a ValueError that says what is wrong with the file


@dataclass(frozen=True, slots=True)
class Report:
    format: str
    skipped: Skipped


class Loaded(NamedTuple):
    members: RuleSet
    report: Report
