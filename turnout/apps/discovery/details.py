"""An application's version and last use on a freedesktop.org system, where cheaply known."""

import os
import re
from functools import cached_property

from turnout.apps.discovery.programs import MAX_SCRIPT_BYTES
from turnout.apps.discovery.scan import Reader, label, status_of
from turnout.apps.model import Signs

MAX_DATABASE_BYTES = 32 * 1024 * 1024
DPKG = "/var/lib/dpkg"
SNAPS = "/snap"
INSTALL_SECONDS = 60  # an access this soon after a change is the installer's

_RELEASE = re.compile(r"""<release\s[^<>]*?\bversion=["']([^"'<>]+)""")
_SNAP_VERSION = re.compile(r"""^version:[ \t]*["']?([^"'\n]+)""", re.MULTILINE)
_PACKAGE = re.compile(r"\nPackage: (\S+)\n(?:.+\n)*?Version: (?:\d+:)?(\S+)")
_LAST_SEEN = re.compile(r'<application id="([^"]+)\.desktop"[^<>]*last-seen="(\d{1,10})"')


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
