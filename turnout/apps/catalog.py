"""The installed applications: found once, remembered briefly, and never sent anywhere."""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from msgspec.structs import replace

from turnout.apps.discovery import snapshot
from turnout.apps.discovery.launchers import base_name
from turnout.apps.discovery.scan import Scan
from turnout.apps.discovery.signs import marks_of, rule_for, spellings
from turnout.apps.discovery.snapshot import Snapshot
from turnout.apps.discovery.system import this_system
from turnout.apps.model import App, Signs

log = logging.getLogger(__name__)

MAX_SNAPSHOTS = 8  # one for each set of users that was asked about

_ENVIRONMENT = ("HOME", "PATH", "XDG_DATA_HOME", "XDG_DATA_DIRS", "LC_ALL", "LC_MESSAGES", "LANG")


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
            known = self._snapshots.pop(key, None) or snapshot.load(self._cache)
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
            if key.startswith(("app:", "process:")) and not _on_disk(_value(key), folders)
        ]
        if not doubtful:
            return []
        apps = self.apps(uids)
        everything = [*(app.signs for app in apps), *self._system.running()]
        known = {_folded(app.id) for app in apps}
        known.update(_folded(name) for signs in everything for name in spellings(signs))
        folders = [folder for signs in everything for folder in signs.folders]
        return [
            key
            for key in doubtful
            if _folded(_value(key)) not in known and not _on_disk(_value(key), folders)
        ]

    def _scan(self, key: str, users: list[int]) -> Snapshot:
        scan = Scan()
        started = time.time()
        apps = self._system.installed(scan, users)
        apps.sort(key=lambda app: (app.name.casefold(), app.id))
        made = Snapshot(snapshot.VERSION, key, started, scan.stamps(), apps, scan.warnings)
        if self._cache is not None:
            try:
                snapshot.save(made, self._cache)
            except OSError as error:
                log.debug("cannot cache the applications in %s: %s", self._cache, error.strerror)
        return made


def _value(key: str) -> str:
    return key.partition(":")[2]


def _folded(name: str) -> str:
    """As in rules, only the names of Windows programs compare without case."""
    return name.lower() if name.lower().endswith(".exe") else name


def _on_disk(value: str, folders: list[str]) -> bool:
    if os.path.isabs(value):
        try:
            os.stat(value)
        except PermissionError:
            return True  # out of sight is not gone
        except (OSError, ValueError):
            return False
        return True
    return any(os.path.isfile(os.path.join(folder, value)) for folder in folders)


def _shown_by(process: Signs) -> list[str]:
    """The marks by which an application may claim this process."""
    folders = [f"{parent}{os.sep}" for path in process.paths for parent in Path(path).parents]
    names = (*process.names, *map(base_name, process.paths))
    return marks_of(replace(process, folders=tuple(folders), names=names))


def _unlisted(process: Signs, taken: set[str], now: float) -> App | None:
    names = (process.flatpak, process.snap, *process.names, *map(base_name, process.paths))
    if not (name := next(filter(None, names), None)):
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
