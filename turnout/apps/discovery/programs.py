"""Finds on disk what a command starts, and so the signs that its processes will show."""

import os
import re
from contextlib import suppress

from turnout.apps.discovery import command as words
from turnout.apps.discovery import launchers, shortcuts
from turnout.apps.discovery.command import Context, Target, target_of
from turnout.apps.discovery.scan import Broken, Reader
from turnout.apps.model import NONE, Signs, joined

MAX_SCRIPT_BYTES = 32 * 1024

_OWN_FOLDER = re.compile(r"/(?:lib|lib64|libexec|share|opt)/(?=([^/]+)/(?:([^/]+)/)?)")
_EDITION = re.compile(r"([-_.](stable|bin|browser|desktop|launcher|wrapper|sh))+$")
_SCRIPT_LINE = re.compile(r"^[ \t]*(?:export )?(\w+=.*|exec .*)", re.MULTILINE)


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
            for _, argv in words.commands(line)[:1]:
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
