"""A scan's result, how long it holds, and its cache file."""

import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from turnout.apps.discovery.scan import Broken, Reader, Stamps, rights_of, stamp_of, status_of
from turnout.apps.model import App

VERSION = 1
LIFETIME = 300.0
MAX_CACHE_BYTES = 32 * 1024 * 1024
CLOCK_TICK = 0.02  # two changes this close together may carry the same file time


class Snapshot(msgspec.Struct, frozen=True):
    version: int
    key: str  # the users and the environment that it was made for
    made: float
    stamps: Stamps
    apps: list[App]
    warnings: list[str]

    def is_current(self) -> bool:
        if not 0 <= time.time() - self.made < LIFETIME:
            return False
        for uid, stamps in self.stamps:
            with rights_of(uid):
                for path, stamp in stamps.items():
                    if stamp != stamp_of(status_of(path)):
                        return False
                    if stamp and abs(stamp[0] / 1e9 - self.made) < CLOCK_TICK:
                        return False
        return True


def load(path: Path | None) -> Snapshot | None:
    """None unless the file is sound and this user's own, since it decides what a rule matches."""
    if path is None or (status := status_of(str(path))) is None:
        return None
    if not _is_mine(path) or (os.name == "posix" and status.st_mode & 0o077):
        return None
    try:
        stored = msgspec.msgpack.decode(Reader().read(str(path), MAX_CACHE_BYTES), type=Snapshot)
    except (Broken, ValueError, msgspec.DecodeError):
        return None
    return stored if stored.version == VERSION else None


def save(snapshot: Snapshot, path: Path) -> None:
    try:
        content = msgspec.msgpack.encode(snapshot)
    except UnicodeEncodeError:
        return  # a path that is not UTF-8: the next process scans again
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def _is_mine(path: Path) -> bool:
    try:
        return sys.platform == "win32" or path.lstat().st_uid == os.geteuid()
    except OSError:
        return False
