"""Applications from the desktop entries in XDG data folders."""

import os

from turnout.apps.discovery import desktop_entry
from turnout.apps.discovery.categories import category_of
from turnout.apps.discovery.command import Context, target_of
from turnout.apps.discovery.desktop_entry import Entry
from turnout.apps.discovery.details import Details
from turnout.apps.discovery.launchers import is_launcher
from turnout.apps.discovery.programs import Programs
from turnout.apps.discovery.scan import Broken, Reader, Scan, label
from turnout.apps.discovery.signs import NONE, joined, rule_for
from turnout.apps.model import App, Signs

SUFFIX = ".desktop"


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
