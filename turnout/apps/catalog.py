"""Lists the installed applications, using this platform's module in `discovery`.

A scan's result is a `Snapshot`, kept in memory and in a cache file until it is too old or its
sources change. It is never sent anywhere.
"""

import logging
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

import msgspec
from msgspec.structs import replace

from turnout.apps.discovery.launchers import base_name
from turnout.apps.discovery.scan import Broken, Reader, Scan, Stamps, rights_of, stamp_of, status_of
from turnout.apps.model import App, Signs, marks_of, rule_for
from turnout.apps.owners.matching import ON_WINDOWS, Naming
from turnout.core.conditions import ANY_CASE

VERSION = 1
LIFETIME = 300.0
MAX_CACHE_BYTES = 32 * 1024 * 1024
CLOCK_TICK = 0.02  # two changes this close together may carry the same file time

log = logging.getLogger(__name__)

MAX_SNAPSHOTS = 8  # one for each set of users that was asked about

_ENVIRONMENT = ("HOME", "PATH", "XDG_DATA_HOME", "XDG_DATA_DIRS", "LC_ALL", "LC_MESSAGES", "LANG")
# All that is in its folder, but for the clients that people start themselves.
_PART_OF_WINDOWS = re.compile(r"[a-z]:\\windows\\(?!.*\\(curl|mstsc|ssh|scp|sftp)\.exe$)", re.I)


class System(Protocol):
    def other_users(self, uids: Collection[int]) -> list[int]:
        """Whose personal applications count, beside those of this process's user."""

    def installed(self, scan: Scan, users: list[int]) -> list[App]: ...

    def running(self) -> list[Signs]:
        """What each process shows. Its first path or name is the program; none is a launcher."""

    def program_folders(self, users: list[int]) -> list[str]:
        """Where commands are looked for."""


def this_system() -> System:
    name = {"darwin": "darwin", "win32": "windows"}.get(sys.platform, "linux")
    return cast(System, import_module(f"turnout.apps.discovery.system_{name}"))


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


def load_snapshot(path: Path | None) -> Snapshot | None:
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


def save_snapshot(snapshot: Snapshot, path: Path) -> None:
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


class Catalog:
    """Every method blocks on the disk, and may be called from any thread."""

    def __init__(self, cache: Path | None = None) -> None:
        self._cache = cache  # a file
        self._system = this_system()
        self._lock = threading.Lock()
        self._snapshots: dict[str, Snapshot] = {}
        self.warnings: list[str] = []  # about the entries behind the latest answer

    def apps(self, uids: Collection[int] = (), *, refresh: bool = False) -> list[App]:
        """What is installed for this process's user, for `uids` and, as root, for the desktop."""
        users = self._system.other_users(uids)
        key = repr((users, [os.environ.get(name) for name in (*_ENVIRONMENT, "LANGUAGE")]))
        with self._lock:
            known = self._snapshots.pop(key, None) or load_snapshot(self._cache)
            if refresh or known is None or known.key != key or not known.is_current():
                known = self._scan(key, users)
            self._snapshots[key] = known
            if len(self._snapshots) > MAX_SNAPSHOTS:
                del self._snapshots[next(iter(self._snapshots))]
            self.warnings = list(known.warnings)
            return list(known.apps)

    def listing(self, uids: Collection[int] = (), *, refresh: bool = False) -> list[App]:
        """The same, with which of them run now, and then the running programs with no entry."""
        apps = self.apps(uids, refresh=refresh)
        by_mark: dict[str, list[int]] = {}
        for index, app in enumerate(apps):
            for mark in marks_of(app.signs):
                by_mark.setdefault(mark, []).append(index)
        now = time.time()
        ids = {app.id for app in apps}
        unlisted: dict[str, App] = {}
        for process in self._system.running():
            found = [index for mark in _shown_by(process) for index in by_mark.get(mark, ())]
            for index in found:
                apps[index] = replace(apps[index], running=True, last_used=now)
            if not found and (program := _unlisted(process, ids, now)):
                unlisted.setdefault(program.id, program)
        return apps + sorted(unlisted.values(), key=lambda app: app.name.casefold())

    def missing(self, keys: Iterable[str], uids: Collection[int] = ()) -> list[str]:
        """The `app:` and `process:` keys that name nothing installed, on disk or running."""
        folders = self._system.program_folders(self._system.other_users(uids))
        doubtful = [
            key
            for key in dict.fromkeys(keys)
            if key.startswith(("app:", "process:"))
            and not _on_disk(_value(key), folders)
            and not (ANY_CASE in key and _on_disk(_value(key).lower(), folders))
        ]
        if not doubtful:
            return []
        apps = self.apps(uids)
        running = self._system.running()
        naming = Naming([key.partition(":")[2] for key in doubtful])
        named = set[str]().union(*(naming.of(app.signs, app.id) for app in apps))
        named.update(*map(naming.of, running))
        everything = [*(app.signs for app in apps), *running]
        folders = [folder for signs in everything for folder in signs.folders]
        return [
            key
            for key in doubtful
            if key.partition(":")[2] not in named and not _on_disk(_value(key), folders)
        ]

    def _scan(self, key: str, users: list[int]) -> Snapshot:
        scan = Scan()
        started = time.time()
        apps = self._system.installed(scan, users)
        apps.sort(key=lambda app: (app.name.casefold(), app.id))
        made = Snapshot(VERSION, key, started, scan.stamps(), apps, scan.warnings)
        if self._cache is not None:
            try:
                save_snapshot(made, self._cache)
            except OSError as error:
                log.debug("cannot cache the applications in %s: %s", self._cache, error.strerror)
        return made


def _value(key: str) -> str:
    return key.partition(":")[2].removeprefix(ANY_CASE)


def _on_disk(value: str, folders: list[str]) -> bool:
    if os.path.isabs(value):
        try:
            os.stat(value)
        except PermissionError:
            return True  # out of sight is not gone
        except (OSError, ValueError):
            return False
        return True
    names = (value, f"{value}.exe") if ON_WINDOWS else (value,)
    return any(os.path.isfile(os.path.join(folder, name)) for folder in folders for name in names)


def _shown_by(process: Signs) -> list[str]:
    """The marks by which an application may claim this process."""
    folders = [f"{parent}{os.sep}" for path in process.paths for parent in Path(path).parents]
    names = (*process.names, *map(base_name, process.paths))
    return marks_of(replace(process, folders=tuple(folders), names=names))


def _unlisted(process: Signs, taken: set[str], now: float) -> App | None:
    names = (process.flatpak, process.snap, *process.names, *map(base_name, process.paths))
    name = next(filter(None, names), None)
    if not name or any(map(_PART_OF_WINDOWS.match, process.paths)):
        return None
    # Another application's id would make the rule mean that one too.
    identity = process.paths[0] if name in taken and process.paths else name
    if identity in taken:
        return None
    return App(
        id=identity,
        name=name,
        category="other",
        source="running",
        rule=rule_for(identity, process),
        signs=process,
        last_used=now,
        running=True,
    )
