"""Every system change is written here before it is made, so that `down` can undo it."""

import contextlib
import logging
import os
from pathlib import Path

import msgspec

from turnout.core.errors import Failure
from turnout.storage.files import write_atomically

log = logging.getLogger(__name__)

VERSION = 1


class _Record(msgspec.Struct):
    version: int
    scope: str
    settings: dict[str, str] = {}  # each changed setting's first value, in the order of change


class Journal:
    """`scope` names this boot of this network: what was written for another is void.

    A `copy` is kept if it can be written, for whoever comes next with another state folder.
    """

    def __init__(self, state: Path, scope: str, copy: Path | None = None) -> None:
        self._path, self._copy = state / "undo.json", copy
        self._record = _Record(VERSION, scope)
        self.exists = False
        self._is_saved = self._take_in(self._path)
        if copy and os.access(copy, os.R_OK):
            self._take_in(copy)

    @property
    def settings(self) -> dict[str, str]:
        return dict(self._record.settings)

    def begin(self) -> None:
        """Writes nothing after a crash, so that a full disk does not keep the daemon away."""
        if not self._is_saved:
            self._save(self._record.settings)

    def remember(self, settings: dict[str, str]) -> None:
        fresh = {key: value for key, value in settings.items() if key not in self._record.settings}
        if fresh:
            self._save(self._record.settings | fresh)

    def forget(self, keys: list[str]) -> None:
        for key in keys:
            del self._record.settings[key]
        if keys:
            with contextlib.suppress(Failure):  # undoing twice is harmless
                self._save(self._record.settings)

    def end(self) -> None:
        self._record.settings.clear()
        for path in filter(None, (self._path, self._copy)):
            with contextlib.suppress(OSError):
                path.unlink()
        self.exists = self._is_saved = False

    def _take_in(self, path: Path) -> bool:
        """Whether the file holds a record of this scope."""
        try:
            found = msgspec.json.decode(path.read_bytes(), type=_Record)
            if found.version != VERSION:
                raise ValueError(f"version {found.version} is not {VERSION}")
        except (FileNotFoundError, NotADirectoryError):
            return False
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("%s cannot be read, so earlier sysctl changes stay: %s", path, error)
            self.exists = True
            return False
        self.exists = True
        if found.scope == self._record.scope:
            self._record.settings |= found.settings
        return found.scope == self._record.scope

    def _save(self, settings: dict[str, str]) -> None:
        """Only what is on the disk counts as remembered."""
        record = msgspec.structs.replace(self._record, settings=settings)
        try:
            write_atomically(self._path, msgspec.json.encode(record))
        except OSError as error:
            raise Failure(f"cannot write {self._path}: {error.strerror}") from None
        self._record, self.exists, self._is_saved = record, True, True
        if self._copy:
            with contextlib.suppress(OSError):
                write_atomically(self._copy, msgspec.json.encode(record))
