"""Finds the picture that a desktop entry names, and reads it only if it is a harmless one."""

import os
import sys
from collections.abc import Collection, Iterator
from typing import NamedTuple
from xml.parsers import expat

MAX_ICON_BYTES = 512 * 1024
MAX_PIXELS = 2048  # of a side

_SIZES = (64, 96, 128, 48, 0, 256, 192, 72, 512, 32, 24, 22, 16)  # the best first; 0 is scalable
_SUFFIXES = (".png", ".svg")
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_SVG = "http://www.w3.org/2000/svg"
_HTML = "http://www.w3.org/1999/xhtml"


class Icon(NamedTuple):
    media_type: str
    data: bytes


class Icons:
    """As one user may see them; None is this process's own. Only Linux has any."""

    def __init__(self, uid: int | None) -> None:
        self._uid = uid
        self._files: dict[str, list[str]] | None = None

    def has(self, name: str | None) -> bool:
        """Whether there is a file to try. It may still prove to be no picture."""
        return next(self._contents(name, 0), None) is not None

    def read(self, name: str | None) -> Icon | None:
        for data in self._contents(name, MAX_ICON_BYTES):
            if _is_png(data):
                return Icon("image/png", data)
            if _is_inert_svg(data):
                return Icon("image/svg+xml", data)
        return None

    def _contents(self, name: str | None, wanted: int) -> Iterator[bytes]:
        if sys.platform != "linux" or not name:
            return
        from turnout.apps.discovery.rights_linux import read_as

        for path in self._paths(name):
            if (data := read_as(self._uid, path, MAX_ICON_BYTES, wanted)) is not None:
                yield data

    def _paths(self, name: str) -> Collection[str]:
        if os.path.isabs(name):  # as with Snap
            return [name]
        if self._files is None:
            self._files = _files_by_name(self._uid)
        return self._files.get(name[:-4] if name.endswith((*_SUFFIXES, ".xpm")) else name, ())


def _files_by_name(uid: int | None) -> dict[str, list[str]]:
    from turnout.apps.discovery.scan import Reader
    from turnout.apps.discovery.system_linux import data_folders
    from turnout.apps.discovery.users_posix import home_of

    users = [None] if uid is None else [uid, None]
    roots = [root for user in users for root in data_folders(user, home_of(user))]
    themed = [f"icons/hicolor/{f'{n}x{n}' if n else 'scalable'}/apps" for n in _SIZES]
    reader, files = Reader(), dict[str, list[str]]()
    for folder in (f"{root}/{place}" for place in (*themed, "icons", "pixmaps") for root in roots):
        for file in sorted(reader.names(folder)):
            if file.endswith(_SUFFIXES):
                files.setdefault(file[:-4], []).append(f"{folder}/{file}")
    return files


def _is_png(data: bytes) -> bool:
    sides = (int.from_bytes(data[at : at + 4]) for at in (16, 20))
    return data.startswith(_PNG_START) and all(0 < side <= MAX_PIXELS for side in sides)


def _is_inert_svg(data: bytes) -> bool:
    """The page's policy stops script too, but a copy saved from the page has no policy."""
    seen: list[str] = []

    def refuse(*_: object) -> None:
        raise ValueError

    def enter(name: str, attributes: dict[str, str]) -> None:
        seen.append(name)
        space, _, tag = name.rpartition(" ")
        if space == _HTML or tag.lower() in ("script", "handler"):
            refuse()
        for key, value in attributes.items():
            is_handler = key.lower().startswith("on") and " " not in key
            if is_handler or "javascript:" in "".join(value.lower().split()):
                refuse()

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = enter
    parser.EntityDeclHandler = parser.ProcessingInstructionHandler = refuse
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, ValueError, LookupError):
        return False
    return seen[0] == f"{_SVG} svg"
