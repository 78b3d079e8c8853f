"""What DNS answers have taught, kept across restarts.

A log of JSON lines after a version line. Each sighting is appended as it is learned, so a killed
daemon loses none, and the file is written afresh once most of it is out of date.
"""

import logging
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from turnout.config.files import write_atomically

log = logging.getLogger(__name__)

# A name that was asked, after what it led to: an address, a CNAME's target or an ECH cover name.
Kind = Literal["address", "alias", "cover"]
Sighting = tuple[Kind, str, str, float]  # the last is when it expires

_HEADER = b'{"version":1}\n'
_decode = msgspec.json.Decoder(Sighting).decode
_SLACK = 5000
MAX_BYTES = 256 << 20


class LearnedStore:
    def __init__(self, state: Path) -> None:
        self._path = state / "learned.jsonl"
        self._descriptor: int | None = None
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
            with self._path.open("rb") as file:
                header, lines = file.readline(100), file.readlines(MAX_BYTES)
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
            write_atomically(self._path, _HEADER + b"".join(lines))
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        except OSError as error:
            self._fail(error)
            return
        self._failing = False

    def append(self, sightings: Iterable[Sighting]) -> None:
        if self._descriptor is None:
            return
        lines = _lines(sightings)
        self._lines += len(lines)
        try:
            os.write(self._descriptor, b"".join(lines))
        except OSError as error:
            self._fail(error)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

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
