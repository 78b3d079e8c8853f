"""Downloaded copies in the state folder.

A copy is named after its contents and never changes. Its record names the copy in use, so
replacing the record swaps the contents and their validators in one step.
"""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from turnout.storage.files import write_atomically
from turnout.storage.paths import state_dir

DEFAULT_EVERY = 86_400.0
FIRST_RETRY_SECONDS = 2.0
MAX_RETRY_SECONDS = 3600.0
MAX_RETRY_SECONDS_WITHOUT_COPY = 60.0
MAX_UNUSED_SECONDS = 30 * 86_400


@dataclass(frozen=True, slots=True)
class Remote:
    """Something that is downloaded, and again every so many seconds."""

    url: str = field(repr=False)
    every: float = DEFAULT_EVERY
    via: str | None = None  # None: the route that the rules give the URL's host


class Validators(msgspec.Struct, frozen=True):
    etag: str = ""
    modified: str = ""


class Record(msgspec.Struct, frozen=True):
    version: Literal[1] = 1
    digest: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]*$")] = ""  # empty: there is no copy
    validators: Validators = Validators()
    changed: float | None = None  # when the copy was downloaded
    checked: float | None = None  # when the server last confirmed it
    tried: float = 0.0
    failures: int = 0  # in a row
    error: str | None = None


@dataclass(frozen=True, slots=True)
class DownloadCache:
    """Where one URL's copy and record lie. `kind` keeps apart different readings of one URL."""

    kind: str
    remote: Remote

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{self.kind} {self.remote.url}".encode()).hexdigest()[:24]

    def record(self) -> Record:
        """A damaged record, or one whose copy is gone, reads as nothing fetched."""
        try:
            record = msgspec.json.decode(self._record_path().read_bytes(), type=Record)
        except (OSError, msgspec.DecodeError, UnicodeError):
            return Record()
        return Record() if record.digest and not self.path_of(record.digest).is_file() else record

    def copy(self) -> Path | None:
        digest = self.record().digest
        return self.path_of(digest) if digest else None

    def path_of(self, digest: str) -> Path:
        return _folder() / f"{self.key}-{digest}.copy"

    def save(self, record: Record) -> None:
        write_atomically(self._record_path(), msgspec.json.encode(record))

    def keep_only(self, *digests: str) -> None:
        for path in set(_folder().glob(f"{self.key}-*.copy")) - set(map(self.path_of, digests)):
            path.unlink(missing_ok=True)

    def drop_if_damaged(self) -> bool:
        """Says whether the copy was no longer what had been downloaded."""
        if digest := self.record().digest:
            try:
                if digest_of(self.path_of(digest).read_bytes()) == digest:
                    return False
            except FileNotFoundError:
                return True
            except OSError:
                return False  # a lack of descriptors or rights says nothing about the copy
            with contextlib.suppress(OSError):
                self.path_of(digest).unlink()
        return True

    def wait(self, record: Record, now: float) -> float:
        """Seconds until the next attempt is due."""
        if record.tried > now:  # the clock was set back
            return 0.0
        pause = self.remote.every
        if record.failures:
            longest = MAX_RETRY_SECONDS if record.digest else MAX_RETRY_SECONDS_WITHOUT_COPY
            pause = min(FIRST_RETRY_SECONDS * 2 ** min(record.failures - 1, 20), longest)
        return max(0.0, record.tried + pause - now) if record.tried else 0.0

    def _record_path(self) -> Path:
        return _folder() / f"{self.key}.json"


@dataclass(frozen=True, slots=True)
class Provider:
    """How a subscription is asked for, and where its secrets go. The functions block."""

    agents: Sequence[str]  # User-Agents, tried in this order
    headers: Callable[[], Mapping[str, str]]  # for the URL's own server only
    # Takes a reply's body and headers, and the agent. Returns a receipt to cache in its place.
    store: Callable[[bytes, Mapping[str, str], str], bytes]


@dataclass(frozen=True, slots=True)
class Feed:
    """Something that is kept fresh."""

    name: str  # such as `list:ads` or `geosite`
    cache: DownloadCache
    limit: int  # in bytes
    validate: Callable[[Path], None]  # blocks; raises a ValueError unless that file is fit for use
    provider: Provider | None = None  # for a subscription
    if_unreachable: str = ""  # advice, added to the error


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def prune(feeds: Iterable[Feed]) -> None:
    """Deletes old files of URLs that are no longer asked for."""
    keys = tuple(feed.cache.key for feed in feeds)
    with contextlib.suppress(OSError):
        for path in _folder().iterdir():
            is_old = time.time() - path.stat().st_mtime > MAX_UNUSED_SECONDS
            if is_old and not path.name.startswith(keys):
                path.unlink()


def _folder() -> Path:
    return state_dir() / "downloads"
