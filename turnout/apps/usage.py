"""The usage history: counts by application and by name, with no times and no link between them."""

from pathlib import Path

import msgspec

from turnout.core.errors import Failure
from turnout.core.names import registrable
from turnout.core.usage import Tally, Usage
from turnout.storage.private import read_private, write_private

VERSION = 1
MAX_APPS = 500
MAX_NAMES = 2000
MAX_KEY_LENGTH = 255

Counts = dict[tuple[str, bool], int]  # flows, by key and by whether no rule matched


class _Stored(msgspec.Struct):
    version: int
    usage: Usage = msgspec.field(default_factory=Usage)


class _Shown(msgspec.Struct):
    version: int
    rules: list[str]


def add_counts(usage: Usage, apps: Counts, names: Counts) -> None:
    for (app, unmatched), flows in apps.items():
        _count(usage.apps, app, flows, unmatched)
    for (name, unmatched), flows in names.items():
        _count(usage.names, registrable(name), flows, unmatched)
    usage.apps = _bounded(usage.apps, MAX_APPS)
    usage.names = _bounded(usage.names, MAX_NAMES)


def _count(table: dict[str, Tally], key: str | None, flows: int, unmatched: bool) -> None:
    if key and len(key) <= MAX_KEY_LENGTH and key.isprintable():
        tally = table.setdefault(key, Tally())
        tally.flows += flows
        tally.unmatched += flows * unmatched


def _bounded(table: dict[str, Tally], limit: int) -> dict[str, Tally]:
    """A full table keeps its busier half at half the counts, so that new habits can catch up."""
    if len(table) <= limit:
        return table
    busiest = sorted(table.items(), key=lambda item: -item[1].flows)[: limit // 2]
    return {key: Tally((t.flows + 1) // 2, (t.unmatched + 1) // 2) for key, t in busiest}


class UsageStore:
    def __init__(self, state: Path) -> None:
        self._path = state / "history.json"
        self._shown_path = state / "suggested.json"

    def read(self) -> Usage:
        try:
            stored = msgspec.json.decode(read_private(self._path), type=_Stored)
        except FileNotFoundError:
            return Usage()
        except OSError as error:
            raise Failure(f"cannot read {self._path}: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            stored = None
        if stored is None or stored.version != VERSION:
            raise Failure(
                f"{self._path} is damaged or from another version; "
                "`turnout history wipe` starts afresh"
            )
        return stored.usage

    def add(self, apps: Counts, names: Counts) -> None:
        add_counts(usage := self.read(), apps, names)
        try:
            write_private(self._path, msgspec.json.encode(_Stored(VERSION, usage)))
        except OSError as error:
            raise Failure(f"cannot write {self._path}: {error.strerror}") from None

    def wipe(self) -> None:
        for path in (self._path, self._shown_path):
            try:
                # With the copies that were set aside, or that a crash left half written.
                for copy in (path, *path.parent.glob(f"*{path.name}.*")):
                    copy.unlink(missing_ok=True)
            except OSError as error:
                raise Failure(f"cannot delete {path}: {error.strerror}") from None

    def remember_shown(self, rules: list[str]) -> None:
        """Keeps a listing's numbers true while the counts move on. Raises OSError."""
        write_private(self._shown_path, msgspec.json.encode(_Shown(VERSION, rules)))

    def last_shown(self) -> list[str] | None:
        try:
            shown = msgspec.json.decode(read_private(self._shown_path), type=_Shown)
        except (OSError, msgspec.DecodeError, UnicodeError, RecursionError):
            return None
        return shown.rules if shown.version == VERSION else None
