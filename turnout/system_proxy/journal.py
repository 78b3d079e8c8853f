"""The record of the setting's old values. It is never encrypted: `down` must need no key."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from turnout.control.messages import ProxyTarget
from turnout.core.errors import Failure
from turnout.storage.files import make_folder, write_atomically
from turnout.system_proxy.store import Values

if sys.platform == "win32":
    from turnout.storage.lock_windows import try_lock
else:
    from turnout.storage.lock_posix import try_lock

VERSION = 1
LOCK_SECONDS = 60


class Change(msgspec.Struct):
    before: Values
    written: list[Values]  # more than one while the port changes


class Record(msgspec.Struct):
    """It exists while the switch is on."""

    version: int
    target: ProxyTarget
    changes: dict[str, Change]  # by store
    is_complete: bool = False  # every value has been written
    is_put_back: bool = False  # by a clean stop, until the next start


class _Versioned(msgspec.Struct):
    version: int


class Journal:
    def __init__(self, state: Path) -> None:
        self.path = state / "system-proxy" / "journal.json"

    def read(self) -> Record | None:
        try:
            data = self.path.read_bytes()
            if msgspec.json.decode(data, type=_Versioned).version > VERSION:
                raise Failure(f"{self.path} is from a newer Turnout: upgrade this one")
            return msgspec.json.decode(data, type=Record)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            raise Failure(
                f"{self.path} is damaged, so the old proxy setting is unknown. "
                "Set it by hand, and delete that file"
            ) from None

    def write(self, record: Record) -> None:
        write_atomically(self.path, msgspec.json.encode(record))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The daemon and the command line both change the setting."""
        make_folder(self.path.parent)
        deadline = time.monotonic() + LOCK_SECONDS
        while (lock := try_lock(self.path.parent)) is None:
            if time.monotonic() > deadline:
                raise Failure("another Turnout is changing the desktop's proxy setting")
            time.sleep(0.05)
        try:
            yield
        finally:
            os.close(lock)
