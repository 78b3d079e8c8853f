"""The recent changes of one configuration, kept for `undo` in a hidden folder beside it.

Each is one file, sealed with the configuration's key. It is written before the change and deleted
after its undoing, so all that a crash can leave is a record that changes nothing. Whoever writes
here holds the store's lock.
"""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec

from turnout.core.errors import BadInput
from turnout.storage.files import write_atomically
from turnout.storage.keys import keychain
from turnout.storage.paths import state_dir
from turnout.storage.sealing import Key, SealError, is_sealed

VERSION = 1
MAX_CHANGES = 50
MAX_BYTES = 64 << 20  # the newest change is kept whatever its size

SKIP_ADVICE = "`turnout undo --skip` leaves it as it is, and goes on to the change before"


class KeptFile(msgspec.Struct, frozen=True):
    """A file that a change deleted or replaced."""

    name: str  # relative to the configuration's folder, or to the state folder
    data: bytes
    is_private: bool
    is_state: bool = False
    successor: bytes | None = None  # the digest of what replaced it

    def __repr__(self) -> str:
        return f"KeptFile({self.name!r})"

    def place(self, config: Path) -> Path:
        folder = state_dir() if self.is_state else config.absolute().parent
        inside = folder / "subscriptions" if self.is_state else folder
        if not (folder / self.name).resolve().is_relative_to(inside.resolve()):
            raise BadInput(f"the last change names a file outside {inside}; {SKIP_ADVICE}")
        return folder / self.name


class Change(msgspec.Struct, frozen=True):
    time: float
    summary: list[str]
    before: str
    after: str
    files: list[KeptFile] = []
    created: list[str] = []  # the names of the copies that it put beside the configuration
    version: int = VERSION

    def __repr__(self) -> str:
        return f"Change({self.summary!r})"  # the texts hold secrets


class _Versioned(msgspec.Struct):
    version: int


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def keep_file(path: Path, config: Path, successor: bytes | None = None) -> KeptFile | None:
    """None if there is no such file, or nothing readable in it."""
    try:
        stored = path.read_bytes()
        data = keychain.open(stored, path)
    except (FileNotFoundError, SealError):
        return None
    if data == successor:
        return None
    is_state = path.parent == state_dir() / "subscriptions"
    return KeptFile(
        path.absolute()
        .relative_to(state_dir().absolute() if is_state else config.absolute().parent)
        .as_posix(),
        data,
        is_state or is_sealed(stored) or path.name.startswith("turnout-node-"),
        is_state,
        None if successor is None else digest_of(successor),
    )


class ChangeLog:
    def __init__(self, config: Path) -> None:
        real = Path(os.path.realpath(config))
        self._folder = real.parent / f".{real.name}.changes"

    def records(self) -> list[Path]:
        """Oldest first."""
        found = (path for path in self._folder.glob("*.change") if path.stem.isdecimal())
        return sorted(found, key=lambda path: int(path.stem))

    def read(self, record: Path) -> Change:
        try:
            data = keychain.open(record.read_bytes(), record)
            if msgspec.msgpack.decode(data, type=_Versioned).version == VERSION:
                return msgspec.msgpack.decode(data, type=Change)
            cause = "a newer Turnout made it"
        except OSError as error:
            cause = str(error.strerror)
        except SealError as error:
            cause = str(error)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            cause = "its record is damaged"
        raise BadInput(f"the last change cannot be taken back: {cause}; {SKIP_ADVICE}")

    def add(self, change: Change, key: Key | None) -> Path:
        records = self.records()
        record = self._folder / f"{int(records[-1].stem) + 1 if records else 1}.change"
        data = msgspec.msgpack.encode(change)
        self.remove_drafts()
        write_atomically(record, key.seal(data) if key else data)
        return record

    def trim(self) -> None:
        total = 0
        for age, record in enumerate(reversed(self.records())):
            total += record.stat().st_size
            if age >= MAX_CHANGES or (age and total > MAX_BYTES):
                record.unlink()

    def forget_from(self, first: Path) -> None:
        """Deletes a record and the newer ones, newest first."""
        for record in reversed(self.records()):
            if int(record.stem) >= int(first.stem):
                record.unlink()
        with contextlib.suppress(OSError):  # unless it holds older ones
            self._folder.rmdir()

    def remove_drafts(self) -> None:
        """What a killed writer left may hold secrets."""
        for draft in self._folder.glob(".*.draft"):
            draft.unlink(missing_ok=True)
