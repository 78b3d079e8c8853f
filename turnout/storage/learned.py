"""What DNS answers have taught, kept across restarts.

A log of JSON lines after a version line. Each sighting is appended as it is learned, so a killed
daemon loses none, and the file is written afresh once most of it is out of date.
"""

import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from turnout.storage.private import PrivateLog, read_private

log = logging.getLogger(__name__)

# A name that was asked, after what it led to: an address, a CNAME's target or an ECH cover name.
Kind = Literal["address", "alias", "cover"]
Sighting = tuple[Kind, str, str, float]  # the last is when it expires

_HEADER = b'{"version":1}\n'
_decode = msgspec.json.Decoder(Sighting).decode
_SLACK = 5000


def learned_file(state: Path) -> Path:
    return state / "learned.jsonl"


class LearnedStore:
    def __init__(self, state: Path) -> None:
        self._path = learned_file(state)
        self._log: PrivateLog | None = None
        self._lines = self._lines_when_written = 0
        self._failing = False

    @property
    def is_bloated(self) -> bool:
        return self._lines > 2 * self._lines_when_written + _SLACK

    @property
    def is_failing(self) -> bool:
        return self._failing

    def read(self) -> list[Sighting]:
        try:
            header, *lines = read_private(self._path).splitlines(keepends=True) or [b""]
        except FileNotFoundError:
            return []
        except OSError as error:
            log.warning("cannot read %s: %s", self._path, error.strerror)
            return []
        if header != _HEADER:
            log.warning(
                "%s is not in a format that this version reads; starting afresh", self._path
            )
            return []
        sightings, now = [], time.time()
        for line in lines:
            try:
                sighting = _decode(line)
            except (msgspec.DecodeError, UnicodeError):  # cut short by a crash
                continue
            if sighting[-1] > now:
                sightings.append(sighting)
        return sightings

    def rewrite(self, sightings: Iterable[Sighting]) -> None:
        lines = _lines(sightings)
        self.close()
        self._lines = self._lines_when_written = len(lines)
        try:
            self._log = PrivateLog(self._path, _HEADER + b"".join(lines))
        except OSError as error:
            self._fail(error)
            return
        self._failing = False

    def append(self, sightings: Iterable[Sighting]) -> None:
        if self._log is None:
            return
        lines = _lines(sightings)
        self._lines += len(lines)
        try:
            self._log.append(b"".join(lines))
        except OSError as error:
            self._fail(error)

    def close(self) -> None:
        if self._log is not None:
            self._log.close()
            self._log = None

    def _fail(self, error: OSError) -> None:
        if not self._failing:
            log.warning(
                "cannot write %s (%s), so a restart will forget which names are at which addresses",
                self._path,
                error.strerror,
            )
        self._failing = True


def _lines(sightings: Iterable[Sighting]) -> list[bytes]:
    return [msgspec.json.encode(sighting) + b"\n" for sighting in sightings]
