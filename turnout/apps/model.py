"""An installed application, and how its processes are recognised."""

from typing import Literal

from msgspec import Struct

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
