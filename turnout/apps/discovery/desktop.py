"""Finds applications from the desktop entries in XDG data folders.

`Programs` finds on disk what an entry starts, and so the signs that its processes will show.
`Details` adds the version and the last use, where they are cheap to learn.
"""

import os
import re
from contextlib import suppress
from functools import cached_property

from turnout.apps.discovery import desktop_entry, launchers, shortcuts
from turnout.apps.discovery.categories import category_of
from turnout.apps.discovery.command import Context, Target, commands, target_of
from turnout.apps.discovery.desktop_entry import Entry
from turnout.apps.discovery.launchers import is_launcher
from turnout.apps.discovery.scan import Broken, Reader, Scan, label, status_of
from turnout.apps.model import NONE, App, Signs, joined, rule_for

MAX_SCRIPT_BYTES = 32 * 1024

_OWN_FOLDER = re.compile(r"/(?:lib|lib64|libexec|share|opt)/(?=([^/]+)/(?:([^/]+)/)?)")
_EDITION = re.compile(r"([-_.](stable|bin|browser|desktop|launcher|wrapper|sh))+$")
_SCRIPT_LINE = re.compile(r"^[ \t]*(?:export )?(\w+=.*|exec .*)", re.MULTILINE)

MAX_DATABASE_BYTES = 32 * 1024 * 1024
DPKG = "/var/lib/dpkg"
SNAPS = "/snap"
INSTALL_SECONDS = 60  # an access this soon after a change is the installer's

_RELEASE = re.compile(r"""<release\s[^<>]*?\bversion=["']([^"'<>]+)""")
_SNAP_VERSION = re.compile(r"""^version:[ \t]*["']?([^"'\n]+)""", re.MULTILINE)
_PACKAGE = re.compile(r"\nPackage: (\S+)\n(?:.+\n)*?Version: (?:\d+:)?(\S+)")
_LAST_SEEN = re.compile(r'<application id="([^"]+)\.desktop"[^<>]*last-seen="(\d{1,10})"')

SUFFIX = ".desktop"


class Programs:
    def __init__(self, reader: Reader, search_path: list[str]) -> None:
        self._reader = reader
        self._search_path = search_path
        self._known: dict[str, Signs] = {}

    def locate(self, command: str) -> str | None:
        if "/" in command:
            return command if self._reader.is_file(command) else None
        for folder in self._search_path:
            path = f"{folder}/{command}"
            if command in self._reader.names(folder) and os.access(path, os.X_OK):
                return path
        return None

    def signs_of(self, target: Target | None, context: Context) -> Signs:
        if target is None or not target.value:
            return NONE
        match target.kind:
            case "flatpak":
                return Signs(flatpak=target.value)
            case "snap":
                return Signs(snap=target.value)
            case "steam":
                return Signs(steam=target.value)
            case "module":
                return Signs(names=(target.value,))
            case "wine":
                return self._wine(target.value, context)
        path = target.value
        if "/" in path or target.kind == "script":
            path = os.path.normpath(os.path.join(context.folder, path))
        else:
            path = self.locate(path) or os.path.join(context.folder, path)
            if not self._reader.is_file(path):
                path = target.value
        if not os.path.isabs(path) or "$" in path:
            name = os.path.basename(path)
            unusable = not name.strip(".") or re.search(r"[$`)]", name)
            return NONE if unusable or launchers.is_launcher(name) else Signs(names=(name,))
        if path not in self._known:
            self._known[path] = self._file(path)
        return self._known[path]

    def _file(self, path: str) -> Signs:
        real = os.path.realpath(path) if self._reader.stat(path) else path
        packaged = target_of([path], Context())
        if packaged and packaged.kind in ("snap", "flatpak"):
            return self.signs_of(packaged, Context())
        paths = [each for each in dict.fromkeys((path, real)) if not launchers.is_launcher(each)]
        folder = _own_folder(real, paths)
        signs = Signs(paths=tuple(paths), folders=(folder,) if folder else ())
        return joined(signs, self._behind_script(real, paths))

    def _behind_script(self, script: str, paths: list[str]) -> Signs:
        """What a wrapper script execs, but only where that is plainly the same application."""
        text = self._reader.text(script, MAX_SCRIPT_BYTES)
        signs, context = NONE, Context()
        for line in _SCRIPT_LINE.findall(text) if text.startswith("#!") else ():
            for _, argv in commands(line)[:1]:
                target = target_of(argv, context)
                if target is None:
                    continue
                if target.kind in ("snap", "flatpak"):
                    if _plain(target.value.rpartition(".")[2]) in map(_plain, paths):
                        signs = joined(signs, self.signs_of(target, context))
                elif folder := _own_folder(os.path.normpath(target.value), paths):
                    signs = joined(signs, Signs(folders=(folder,)))
        return signs

    def _wine(self, path: str, context: Context) -> Signs:
        name = launchers.base_name(path)
        if name.lower().endswith(".lnk"):
            if path[1:2] == ":":
                prefix = context.variables.get("WINEPREFIX") or context.expand("~/.wine")
                path = f"{prefix}/dosdevices/{path[:2].lower()}" + path[2:].replace("\\", "/")
            name = name[:-4] + ".exe"  # the usual case, for when the shortcut cannot be read
            with suppress(Broken):
                name = launchers.base_name(shortcuts.parse(self._reader.read(path)).target) or name
        usable = name.lower().endswith(".exe") and not launchers.is_launcher(name)
        return Signs(names=(name,)) if usable else NONE


def _plain(path: str) -> str:
    return _EDITION.sub("", os.path.basename(path).lower())


def _own_folder(path: str, programs: list[str]) -> str | None:
    """The folder such as /usr/lib/NAME/ that holds `path`, if it is named after the program."""
    if not os.path.isabs(path):
        return None
    names = {_plain(program) for program in programs}
    for match in _OWN_FOLDER.finditer(path):
        first, second = match.groups()
        if second and match[0] == "/opt/" and {_plain(f"{first}-{second}"), _plain(second)} & names:
            return _unless_unknown(path[: match.end(2) + 1])
        if _plain(first) in names and not launchers.is_launcher(first):
            return _unless_unknown(path[: match.end(1) + 1])
    return None


def _unless_unknown(folder: str) -> str | None:
    return None if "$" in folder else os.path.realpath(folder) + "/"


class Details:
    def __init__(self, reader: Reader, home: str) -> None:
        self._reader = reader
        self._home = home

    def version(self, identity: str, signs: Signs, data_folder: str, entry: str) -> str | None:
        if signs.snap:
            text = self._reader.text(f"{SNAPS}/{signs.snap}/current/meta/snap.yaml")
            return label(match[1]) if (match := _SNAP_VERSION.search(text)) else None
        if signs.flatpak:
            installation = data_folder.removesuffix("/exports/share")
            files = f"{installation}/app/{signs.flatpak}/current/active/files/share"
            return self._appstream(signs.flatpak, files)
        return self._dpkg(identity, signs, entry) or self._appstream(identity, data_folder)

    def last_used(self, identity: str, signs: Signs) -> float | None:
        times = [self._last_seen.get(identity, 0.0)]
        if signs.flatpak and (cache := status_of(f"{self._home}/.var/app/{signs.flatpak}/cache")):
            times.append(cache.st_mtime)
        for status in filter(None, map(status_of, signs.paths)):
            # Discovery itself reads the smaller files, in case they are scripts.
            if status.st_size > MAX_SCRIPT_BYTES and (
                status.st_atime > status.st_ctime + INSTALL_SECONDS
            ):
                times.append(status.st_atime)
        return max(times) or None

    def _appstream(self, identity: str, data_folder: str) -> str | None:
        for folder in (f"{data_folder}/metainfo", f"{data_folder}/appdata"):
            for name in (f"{identity}.metainfo.xml", f"{identity}.appdata.xml"):
                if name in self._reader.names(folder):
                    match = _RELEASE.search(self._reader.text(f"{folder}/{name}"))
                    return label(match[1]) if match else None
        return None

    def _dpkg(self, identity: str, signs: Signs, entry: str) -> str | None:
        """Tries the likely packages only: reading every file list takes too long."""
        if not entry.startswith("/usr/"):
            return None
        for name in (identity, identity.rpartition(".")[2], *map(os.path.basename, signs.paths)):
            if version := self._packages.get(name.lower()):
                files = self._reader.text(f"{DPKG}/info/{name.lower()}.list", MAX_DATABASE_BYTES)
                if any(f"{path}\n" in files for path in (entry, *signs.paths)):
                    return label(version)
        return None

    @cached_property
    def _packages(self) -> dict[str, str]:
        status = self._reader.text(f"{DPKG}/status", MAX_DATABASE_BYTES)
        return dict(_PACKAGE.findall("\n" + status))

    @cached_property
    def _last_seen(self) -> dict[str, float]:
        # A reader of its own, since this file changes too often to be a reason to scan again.
        path = f"{self._home}/.local/share/gnome-shell/application_state"
        text = Reader(self._reader.uid).text(path)
        return {identity: float(seen) for identity, seen in _LAST_SEEN.findall(text)}


class Desktop:
    """As one user sees it."""

    def __init__(self, scan: Scan, reader: Reader, home: str, search_path: list[str]) -> None:
        self._scan = scan
        self._reader = reader
        self._home = home
        self._programs = Programs(reader, search_path)
        self._parser = desktop_entry.Parser(desktop_entry.locales(os.environ))
        self.details = Details(reader, home)

    def apps(self, data_folders: list[str]) -> list[App]:
        """Of the entries with one id, the first sound one counts, even if it says "deleted"."""
        found: dict[str, App | None] = {}
        for data_folder in data_folders:
            root = f"{data_folder}/applications"
            for path in self._reader.find(root, SUFFIX):
                relative = os.fsencode(path[len(root) + 1 : -len(SUFFIX)])
                identity = relative.decode(errors="replace").replace("/", "-")
                if not identity or identity in found:
                    continue
                try:
                    entry = self._parser.parse(self._reader.read(path))
                except Broken as error:
                    self._scan.skip(path, error)
                else:
                    found[identity] = (
                        self._app(identity, entry, data_folder, path) if entry else None
                    )
        return [app for app in found.values() if app]

    def _app(self, identity: str, entry: Entry, data_folder: str, path: str) -> App | None:
        keys = entry.keys
        context = Context({"HOME": self._home})
        if keys.get("TryExec") and not self._is_runnable(context.expand(keys["TryExec"])):
            return None
        context.enter(keys.get("Path", ""))
        target = target_of(entry.argv, context)
        signs = self._programs.signs_of(target, context)
        is_wine = target is not None and target.kind == "wine"
        window = keys.get("StartupWMClass", "")
        if is_wine and window.lower().endswith(".exe") and not is_launcher(window):
            signs = joined(signs, Signs(names=(window,)))
        if not entry.argv or (signs != NONE and not signs.steam):
            package = Signs(flatpak=keys.get("X-Flatpak"), snap=keys.get("X-SnapInstanceName"))
            signs = joined(signs, package)
        sources = {
            "steam": signs.steam,
            "flatpak": signs.flatpak,
            "snap": signs.snap,
            "wine": is_wine,
        }
        declared = ["Game"] if signs.steam else keys.get("Categories", "").split(";")
        return App(
            id=identity,
            name=label(entry.name) or identity,
            category=category_of(map(str.strip, declared), identity if signs != NONE else ""),
            source=next((source for source, holds in sources.items() if holds), "desktop"),
            rule=rule_for(identity, signs),
            signs=signs,
            icon=label(keys.get("Icon")),
            version=label(keys.get("X-AppImage-Version"))
            or self.details.version(identity, signs, data_folder, path),
            last_used=self.details.last_used(identity, signs),
            hidden=entry.flag("NoDisplay"),
        )

    def _is_runnable(self, command: str) -> bool:
        path = self._programs.locate(command)
        return path is not None and os.access(path, os.X_OK)
