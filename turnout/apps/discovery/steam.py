"""Steam's games, from the manifests in its libraries."""

import os
import re
from collections.abc import Iterable, Iterator

from turnout.apps.discovery.scan import Broken, Reader, Scan, label
from turnout.apps.model import App, Signs, rule_for

MAX_LIBRARIES = 64

_PAIR = re.compile(r'"(\w+)"[ \t]+"((?:[^"\\\n]|\\.)*)"')
_MANIFEST = re.compile(r"appmanifest_(\d+)\.acf")
_TOOLS = re.compile(r"Proton (\d|Exp|Hot|Easy|Battl)|Steam Linux Runtime|Steamworks ")


def games(scan: Scan, reader: Reader, roots: Iterable[str]) -> Iterator[App]:
    libraries = []
    for root in roots:
        listed = _pairs(reader.text(os.path.join(root, "steamapps", "libraryfolders.vdf")))
        libraries += [root, *(value for key, value in listed if key == "path")]
    for library in dict.fromkeys(map(os.path.realpath, libraries[:MAX_LIBRARIES])):
        folder = os.path.join(library, "steamapps")
        for name in sorted(reader.names(folder)):
            if match := _MANIFEST.fullmatch(name):
                path = os.path.join(folder, name)
                try:
                    game = _game(match[1], folder, reader.read(path))
                except Broken as error:
                    scan.skip(path, error)
                    continue
                if not _TOOLS.match(game.name):
                    yield game


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = _PAIR.findall(text.replace("\0", ""))
    return [(key.lower(), re.sub(r"\\(.)", r"\1", value)) for key, value in pairs]


def _game(number: str, folder: str, manifest: bytes) -> App:
    keys = dict(reversed(_pairs(manifest.decode(errors="replace"))))
    name, home = label(keys.get("name")), keys.get("installdir", "")
    if not name or not home.strip(".") or os.path.basename(home) != home:
        raise Broken("the game's name or folder is missing")
    home = os.path.realpath(os.path.join(folder, "common", home))
    signs = Signs(steam=number, folders=(home + os.sep,))
    played = keys.get("lastplayed", "")
    return App(
        id=f"steam_app_{number}",
        name=name,
        category="game",
        source="steam",
        rule=rule_for(f"steam_app_{number}", signs),
        signs=signs,
        icon=f"steam_icon_{number}",
        version=label(keys.get("buildid")),
        last_used=float(played) if re.fullmatch(r"[1-9]\d{0,9}", played) else None,
    )
