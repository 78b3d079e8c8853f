"""Reads files that others wrote: with their author's rights, within limits, never waiting."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from turnout.core.errors import is_shortage
from turnout.core.text import printable

MAX_FILE_BYTES = 512 * 1024
MAX_FOLDER_NAMES = 20_000
MAX_WALKED_NAMES = 20_000
MAX_DEPTH = 6
MAX_WARNINGS = 200
MAX_TEXT = 256  # of a name, an icon or a version

Stamp = tuple[int, int, int, int] | None  # change time, modification time, size and inode
Stamps = list[tuple[int | None, dict[bytes, Stamp]]]  # by the user whose rights applied

_OPEN = os.O_RDONLY | sum(getattr(os, f"O_{flag}", 0) for flag in ("NONBLOCK", "NOCTTY", "BINARY"))


class Broken(Exception):
    """An entry that cannot be used."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class Reader:
    """Remembers the state of all that it looked at, so that a change can be noticed.

    It raises OSError in a shortage, or a scan would record that applications have gone.
    """

    def __init__(self, uid: int | None = None) -> None:
        self.uid = uid
        self.stamps: dict[bytes, Stamp] = {}
        self._names: dict[str, frozenset[str]] = {}

    def stat(self, path: str) -> os.stat_result | None:
        status = status_of(path)
        self.stamps[os.fsencode(path)] = stamp_of(status)
        return status

    def is_file(self, path: str) -> bool:
        return (status := self.stat(path)) is not None and stat.S_ISREG(status.st_mode)

    def names(self, folder: str) -> frozenset[str]:
        if folder not in self._names:
            self.stat(folder)
            try:
                with os.scandir(folder) as entries:
                    limited = zip(range(MAX_FOLDER_NAMES), entries, strict=False)
                    self._names[folder] = frozenset(entry.name for _, entry in limited)
            except (OSError, ValueError) as error:
                if isinstance(error, OSError) and is_shortage(error):
                    raise
                self._names[folder] = frozenset()
        return self._names[folder]

    def find(self, root: str, suffix: str) -> Iterator[str]:
        """The paths below `root` that end in `suffix`, shallowest first."""
        folders, seen, budget = [(root, 0)], {os.path.realpath(root)}, MAX_WALKED_NAMES
        for folder, depth in folders:
            names = sorted(self.names(folder))[:budget]
            budget -= len(names)
            for name in names:
                path = os.path.join(folder, name)
                if name.lower().endswith(suffix):
                    yield path
                elif depth < MAX_DEPTH and os.path.isdir(path):
                    if (real := os.path.realpath(path)) not in seen:
                        folders.append((path, depth + 1))
                    seen.add(real)
            if not budget:
                return

    def read(self, path: str, limit: int = MAX_FILE_BYTES) -> bytes:
        if (status := self.stat(path)) is None:
            raise Broken("cannot be reached")
        self._require_plain(status, limit)  # merely opening a device can act on it
        try:
            with open(os.open(path, _OPEN), "rb", buffering=0) as file:
                self._require_plain(status := os.fstat(file.fileno()), limit)
                return file.read(status.st_size) or b""
        except OSError as error:
            if is_shortage(error):
                raise
            raise Broken(error.strerror or "cannot be read") from None

    def text(self, path: str, limit: int = MAX_FILE_BYTES) -> str:
        """For a file that may well be absent: empty unless it can be read."""
        try:
            return self.read(path, limit).decode(errors="replace")
        except Broken:
            return ""

    def _require_plain(self, status: os.stat_result, limit: int) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise Broken("not a regular file")
        # Root's groups stay in force while it borrows a user's id, so they must not count.
        if self.uid not in (None, status.st_uid) and not status.st_mode & stat.S_IROTH:
            raise Broken("Permission denied")
        if status.st_size > limit:
            raise Broken(f"larger than {limit} bytes")


class Scan:
    """One pass over the disk."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._readers: list[Reader] = []

    @contextmanager
    def reading_as(self, uid: int | None) -> Iterator[Reader]:
        """None stands for this process's own user."""
        self._readers.append(reader := Reader(uid))
        with rights_of(uid):
            yield reader

    def skip(self, path: str, error: Broken) -> None:
        place = path if error.line is None else f"{path}:{error.line}"
        if len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(printable(f"{place}: {error}; skipped"))
        elif len(self.warnings) == MAX_WARNINGS:
            self.warnings.append("more application entries were skipped")

    def stamps(self) -> Stamps:
        return [(reader.uid, reader.stamps) for reader in self._readers]


@contextmanager
def rights_of(uid: int | None) -> Iterator[None]:
    if sys.platform == "linux" and uid is not None and os.geteuid() == 0:
        from turnout.apps.discovery.rights_linux import file_rights_of

        with file_rights_of(uid):
            yield
    else:
        yield


def can_read_as(uid: int) -> bool:
    try:
        with rights_of(uid):
            return True
    except PermissionError:
        return False


def status_of(path: str | bytes) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def stamp_of(status: os.stat_result | None) -> Stamp:
    if status is None:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def label(value: object) -> str | None:
    """Outside data as a short text, if it is text."""
    return (value.strip()[:MAX_TEXT] or None) if isinstance(value, str) else None
