"""Stores byte totals by device, app, site and node: a small file for each hour, day and month.

A save rewrites only the current three. A report adds up the files of one unit. Everything blocks.
"""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from turnout.control.messages import UsageKind, UsageQuery, UsageReport, UsageRow
from turnout.core.durations import parse_duration
from turnout.core.errors import BadInput, Failure
from turnout.storage.private import read_private, remove_private, write_private

log = logging.getLogger(__name__)

VERSION = 1
MAX_ROWS: dict[UsageKind, int] = {"device": 512, "app": 200, "site": 600, "node": 100}
OTHER, UNKNOWN_APP = "(other)", "(unknown)"

# Sent direct, received direct, sent through a tunnel and received through one.
Counts = Annotated[list[int], msgspec.Meta(min_length=4, max_length=4)]
Table = dict[str, Counts]
Tables = dict[UsageKind, Table]


class Unit(NamedTuple):
    pattern: str  # of its files' names, in local time; they sort by time
    kept: int
    reach: float  # the seconds that those files are sure to cover

    def period_at(self, moment: float) -> str:
        return datetime.fromtimestamp(moment).strftime(self.pattern)

    def start_of(self, period: str) -> float | None:
        try:
            return datetime.strptime(period, self.pattern).timestamp()
        except ValueError:
            return None


UNITS = (
    Unit("hour-%Y-%m-%dT%H", 50, 48 * 3600),
    Unit("day-%Y-%m-%d", 64, 62 * 86_400),
    Unit("month-%Y-%m", 24, float("inf")),
)


class _Versioned(msgspec.Struct):
    version: int


class _Stored(_Versioned):
    tables: Tables


class _Damaged(Failure):
    """A file of this version, or of none, that cannot be decoded."""


def add_row(table: Table, key: str, counts: Counts) -> None:
    if (row := table.get(key)) is None:
        table[key] = list(counts)
    else:
        for column, count in enumerate(counts):
            row[column] += count


def trim(table: Table, limit: int) -> None:
    """The smaller half of a full table becomes one row, so that the sums stay true."""
    if len(table) > limit:
        for key in sorted(table, key=lambda key: sum(table[key]))[: -(limit // 2)]:
            add_row(table, OTHER, table.pop(key))


def merge(tables: Tables, more: Tables) -> None:
    for kind, rows in more.items():
        table = tables.setdefault(kind, {})
        for key, counts in rows.items():
            add_row(table, key, counts)
        trim(table, MAX_ROWS[kind])


def name_devices(report: UsageReport, label_of: Callable[[str], str]) -> None:
    """In a report by device, keys with one name become one row, under the busiest key."""
    if report.by != "device":
        return
    rows: dict[str, UsageRow] = {}
    for row in report.rows:
        row.name = label_of(row.key)
        if (first := rows.setdefault(row.name, row)) is not row:
            first.bytes += row.bytes
            first.direct += row.direct
            first.tunnelled += row.tunnelled
            first.sent += row.sent
            first.received += row.received
    report.rows = sorted(rows.values(), key=lambda row: -row.bytes)


class TotalsStore:
    def __init__(self, state: Path) -> None:
        self._folder = state / "usage"

    def add(self, period: str, more: Tables) -> None:
        path = self._path(period)
        try:
            try:
                tables = self._read(period)
            except _Damaged:
                log.warning("%s is damaged, so it is set aside and begun afresh", path)
                path.replace(self._folder / "damaged")
                tables = {}
            merge(tables, more)
            write_private(path, msgspec.json.encode(_Stored(VERSION, tables)))
        except OSError as error:
            raise Failure(f"cannot write {path}: {error.strerror}") from None

    def expire(self, now: float) -> None:
        """Goes by number, so that a clock that is wrong for a while deletes next to nothing."""
        try:
            for unit in UNITS:
                starts = self._starts(unit)
                for _, period in sorted((abs(now - at), p) for p, at in starts.items())[
                    unit.kept :
                ]:
                    remove_private(self._path(period))
        except OSError as error:
            raise Failure(f"cannot tidy {self._folder}: {error.strerror}") from None

    def report(self, query: UsageQuery, now: float, unsaved: Mapping[str, Tables]) -> UsageReport:
        """Each row is named by its key. `unsaved` holds, by period, what the files still lack."""
        try:
            seconds = float("inf") if query.since is None else parse_duration(query.since)
        except ValueError as error:
            raise BadInput(str(error)) from None
        unit = next(unit for unit in UNITS if seconds <= unit.reach)
        first = unit.period_at(now - seconds) if seconds < now else ""
        last = unit.period_at(now) if query.since else "~"
        try:
            starts = self._starts(unit, unsaved)
        except OSError as error:
            raise Failure(f"cannot read {self._folder}: {error.strerror}") from None
        periods = sorted(period for period in starts if first <= period <= last)
        table: Table = {}
        total, notes = [0, 0, 0, 0], []
        for period in periods:
            parts = [unsaved.get(period, {})]
            try:
                parts.append(self._read(period))
            except Failure as error:
                notes.append(f"Some traffic is left out: {error}")
            for tables in parts:
                total = _sum([total, *tables.get("node", {}).values()])
                for key, counts in tables.get(query.by, {}).items():
                    add_row(table, key, counts)
        trim(table, 4 * MAX_ROWS[query.by])
        if query.by == "app":
            known = _sum(table.values())
            table[UNKNOWN_APP] = [max(0, a - b) for a, b in zip(total, known, strict=True)]
        rows = [_row(key, counts) for key, counts in table.items() if any(counts)]
        return UsageReport(
            by=query.by,
            since=starts[periods[0]] if periods else None,
            total=_row("total", total),
            rows=sorted(rows, key=lambda row: (-row.bytes, row.key)),
            notes=notes,
        )

    def wipe(self) -> None:
        try:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self._folder)
        except OSError as error:
            raise Failure(f"cannot delete {self._folder}: {error.strerror}") from None

    def _path(self, period: str) -> Path:
        return self._folder / f"{period}.json"

    def _starts(self, unit: Unit, more: Iterable[str] = ()) -> dict[str, float]:
        periods = set(more)
        with contextlib.suppress(FileNotFoundError):
            periods.update(path.stem for path in self._folder.iterdir() if path.suffix == ".json")
        return {each: start for each in periods if (start := unit.start_of(each)) is not None}

    def _read(self, period: str) -> Tables:
        path = self._path(period)
        try:
            data = read_private(path)
            if msgspec.json.decode(data, type=_Versioned).version != VERSION:
                raise Failure(f"{path} is from another version; `turnout history wipe` deletes it")
            return msgspec.json.decode(data, type=_Stored).tables
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise Failure(f"cannot read {path}: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise _Damaged(f"{path} is damaged; `turnout history wipe` deletes it") from None


def _sum(rows: Iterable[Counts]) -> Counts:
    return [sum(column) for column in zip([0, 0, 0, 0], *rows, strict=True)]


def _row(key: str, counts: Counts) -> UsageRow:
    direct, tunnelled = sum(counts[:2]), sum(counts[2:])
    return UsageRow(
        key=key,
        name=key,
        bytes=direct + tunnelled,
        direct=direct,
        tunnelled=tunnelled,
        sent=sum(counts[::2]),
        received=sum(counts[1::2]),
    )
