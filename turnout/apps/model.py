"""An installed application, and the `Signs` by which its processes are recognised."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from turnout.apps.discovery.launchers import is_launcher
from turnout.core.conditions import is_windows_path
from turnout.core.rules import OwnerIs

Category = Literal[
    "browser",
    "messaging",
    "email",
    "office",
    "development",
    "media",
    "graphics",
    "game",
    "file-sharing",
    "network",
    "system",
    "other",
]


class Signs(Struct, frozen=True, kw_only=True):
    """A process that shows any of these is the application."""

    paths: tuple[str, ...] = ()  # programs, scripts and AppImages, as written and as resolved
    folders: tuple[str, ...] = ()  # each ends in a separator
    names: tuple[str, ...] = ()  # Wine's .exe names, and commands that are not on the PATH
    flatpak: str | None = None
    snap: str | None = None
    steam: str | None = None  # a game's app id


class App(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    category: Category
    source: str  # desktop, flatpak, snap, wine, steam, bundle, registry, store, running or rule
    rule: str | None  # the condition that matches it; None when only its launcher is known
    signs: Signs = Signs()
    icon: str | None = None
    version: str | None = None
    last_used: float | None = None
    running: bool = False
    hidden: bool = False  # recognised, but kept out of menus and plain listings


NONE = Signs()


def joined(first: Signs, second: Signs) -> Signs:
    return Signs(
        paths=tuple(dict.fromkeys(first.paths + second.paths)),
        folders=tuple(dict.fromkeys(first.folders + second.folders)),
        names=tuple(dict.fromkeys(first.names + second.names)),
        flatpak=first.flatpak or second.flatpak,
        snap=first.snap or second.snap,
        steam=first.steam or second.steam,
    )


def marks_of(signs: Signs) -> list[str]:
    """Each sign as a key that can be looked up."""
    ids = {"flatpak": signs.flatpak, "snap": signs.snap, "steam": signs.steam}
    return [
        *(f"path:{folded(path)}" for path in signs.paths + signs.folders),
        *(f"name:{name.casefold()}" for name in signs.names),
        *(f"{kind}:{value}" for kind, value in ids.items() if value),
    ]


def folded(text: str) -> str:
    """Windows names and paths compare without case."""
    if is_windows_path(text):
        return text.lower().replace("/", "\\")
    folder, slash, name = text.rpartition("/")
    return folder + slash + name.lower() if name.lower().endswith(".exe") else text


def of_programs(paths: Iterable[str]) -> list[Signs]:
    return [Signs(paths=(path,)) for path in dict.fromkeys(paths) if not is_launcher(path)]


def rule_for(identity: str, signs: Signs) -> str | None:
    if signs == NONE:
        return None
    # `app:` also matches by executable name, so an id such as `sh` would take every shell.
    for value in (identity, *signs.paths, *signs.names, signs.flatpak, signs.snap):
        if value and value.isprintable() and not is_launcher(value):
            return str(OwnerIs(f"app:{value}"))
    return None
