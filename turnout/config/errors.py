"""What is wrong with a configuration, and where."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from turnout.core.errors import BadInput, Failure
from turnout.core.text import printable

MAX_PROBLEMS_SHOWN = 50
MAX_CAUSE_LENGTH = 500


class Problem(NamedTuple):
    path: Path
    line: int | None
    cause: str

    def __str__(self) -> str:
        place = self.path if self.line is None else f"{self.path}:{self.line}"
        cut = "..." if len(self.cause) > MAX_CAUSE_LENGTH else ""
        return printable(f"{place}: {self.cause[:MAX_CAUSE_LENGTH]}{cut}")


class ConfigError(BadInput):
    """Its text is one `file:line: cause` for each problem."""

    problems: tuple[Problem, ...] = ()

    @classmethod
    def at(cls, path: Path, line: int | None, cause: str) -> "ConfigError":
        return cls.listing([Problem(path, line, cause)])

    @classmethod
    def listing(cls, problems: Iterable[Problem]) -> "ConfigError":
        ordered = sorted(dict.fromkeys(problems), key=lambda problem: problem.line or 0)
        shown = ordered[:MAX_PROBLEMS_SHOWN]
        if hidden := ordered[MAX_PROBLEMS_SHOWN:]:
            shown.append(hidden[0]._replace(cause=f"and {len(hidden)} more from here on"))
        error = cls("\n".join(map(str, shown)))
        error.problems = tuple(ordered)
        return error


class StaleRevision(Failure):
    """The file is no longer the one that an edit was made for."""
