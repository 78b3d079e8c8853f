"""Works out which `app:` and `process:` keys a program meets, and which it inherits.

Browsers, wrappers and resolvers are special cases, known by name alone.
"""

import ntpath
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from turnout.apps.discovery.launchers import base_name
from turnout.apps.model import App, Signs, folded
from turnout.apps.process_model import UNSEEN, Program, is_interpreter, shorten
from turnout.core.conditions import ANY_CASE, is_windows_path

# Grouped, because a browser is often a script that starts a binary with another name.
_BROWSERS = {
    "firefox": "firefox org.mozilla.firefox",
    "librewolf": "librewolf io.gitlab.librewolf-community",
    "waterfox": "waterfox",
    "floorp": "floorp",
    "zen": "zen app.zen_browser.zen",
    "palemoon": "palemoon",
    "seamonkey": "seamonkey",
    "chrome": "chrome google-chrome chromium ungoogled-chromium com.google.chrome "
    "org.chromium.chromium",
    "brave": "brave com.brave.browser",
    "edge": "msedge microsoft-edge com.microsoft.edge",
    "opera": "opera",
    "vivaldi": "vivaldi",
    "epiphany": "epiphany org.gnome.epiphany",
    "falkon": "falkon",
    "konqueror": "konqueror",
    "qutebrowser": "qutebrowser",
    "midori": "midori",
    "mullvad": "mullvadbrowser mullvad-browser",
}
_FAMILIES = {name: family for family, names in _BROWSERS.items() for name in names.split()}
_EDITION = re.compile(
    r"([-.](bin|browser|esr|stable|beta|dev|unstable|nightly|real|exe|wrapped))+$"
)
_WRAPPERS = frozenset({"env", "bwrap", "flatpak", "snap", "snap-confine", "snap-exec", "firejail"})

RESOLVER_USERS = (
    "systemd-resolve",
    "nscd",
    "dnsmasq",
    "unbound",
    "bind",
    "named",
    "_dnscrypt-proxy",
    "_mdnsresponder",
)
RESOLVERS = frozenset(
    {
        "systemd-resolved",
        "nscd",
        "nsncd",
        "dnsmasq",
        "unbound",
        "named",
        "kresd",
        "pdns_recursor",
        "stubby",
        "dnscrypt-proxy",
        "connmand",
        "tailscaled",
        "dockerd",
        "aardvark-dns",
        "coredns",
        "pihole-FTL",
        "AdGuardHome",
        "mDNSResponder",
        "svchost.exe",  # hosts Windows' DNS Client service
    }
)
# One binary behind many links: the link's target says nothing about the program.
MULTI_CALL = frozenset({"snap", "flatpak", "busybox", "toybox", "coreutils", "firejail"})

MAX_REMEMBERED = 4096
ON_WINDOWS = sys.platform == "win32"

_SNAP_COMMAND = re.compile(r"(?:/var/lib/snapd)?/snap/bin/([^./]+)[^/]*")
_FLATPAK_COMMAND = re.compile(r".*/flatpak/exports/bin/([^/]+)")


def browser_family(program: Program) -> str | None:
    for name in (*sorted(program.names), program.short_name, program.flatpak or ""):
        name = name.lower().lstrip(".")
        if family := _FAMILIES.get(name) or _FAMILIES.get(_EDITION.sub("", name)):
            return family
    return None


def is_wrapper(program: Program) -> bool:
    name = folded(base_name(program.executable)).removesuffix(".exe")
    return name in _WRAPPERS or is_interpreter(name)


_Mark = tuple[str, str]  # a kind of sign, and its value


class _Match(NamedTuple):
    keys: frozenset[str]
    app: App | None
    family: str | None

    @property
    def is_browser(self) -> bool:
        return self.family is not None or (self.app is not None and self.app.category == "browser")


def _in_any_case(mark: _Mark) -> _Mark:
    return f"{mark[0]} in any case", mark[1].lower()


def _wanted(text: str, resolve: bool) -> Iterator[_Mark]:
    """The marks that a name, path or folder asks for."""
    if text.startswith(ANY_CASE):
        yield from map(_in_any_case, _wanted(text.removeprefix(ANY_CASE), resolve))
        return
    if "/" not in text and "\\" not in text:
        yield from (("name", folded(text)), ("short name", shorten(text)))
        return
    is_folder = text.endswith(("/", "\\"))
    spellings = [text]
    if resolve and _is_local(text):
        target = os.path.realpath(text)
        if os.path.basename(target) not in MULTI_CALL or is_folder:
            spellings.append(target.rstrip(os.sep) + os.sep if is_folder else target)
    for spelling in spellings:
        yield "folder" if is_folder else "path", folded(spelling)
    if command := _SNAP_COMMAND.fullmatch(text):
        yield "snap", command[1]
    elif command := _FLATPAK_COMMAND.fullmatch(text):
        yield "flatpak", command[1]
    elif not is_folder:
        yield "short script", shorten(os.path.basename(text))


def _is_local(path: str) -> bool:
    """Whether it is a full path on this system. A network share could take long to answer."""
    return os.path.isabs(path) and not path.startswith("\\\\")


def _windows_names(program: Program) -> Iterator[_Mark]:
    """Windows knows a file's name in any case, and a program without its `.exe` too."""
    if not ON_WINDOWS:  # elsewhere `app:steam` and Wine's `Steam.exe` are two programs
        return
    names = [name for name in program.names if name.lower().endswith(".exe")]
    names += [base_name(path) for path in program.paths if is_windows_path(path)]
    for name in map(str.lower, names):
        yield from (("windows name", name), ("windows name", name.removesuffix(".exe")))


def _signs(app: App) -> Iterator[_Mark]:
    signs = app.signs
    for text in (*signs.paths, *signs.folders, *signs.names):
        yield from _wanted(text, resolve=False)
    for kind, value in (("flatpak", signs.flatpak), ("snap", signs.snap), ("steam", signs.steam)):
        if value:
            yield kind, value


def _marks(program: Program, is_browser: bool) -> Iterator[_Mark]:
    """The most telling first."""
    # A game's id is in its environment, which a browser that it opens inherits.
    if program.steam and not is_browser:
        yield "steam", program.steam
    for kind, value in (("flatpak", program.flatpak), ("snap", program.snap)):
        if value:
            yield kind, value
    paths = [folded(path) for path in sorted(program.paths, key=program.path.__ne__)]
    yield from (("path", path) for path in paths)
    yield from (("name", folded(name)) for name in sorted(program.names))
    for path in paths:
        ends = [found.end() for found in re.finditer("/" if path[0] == "/" else r"\\", path)]
        yield from (("folder", path[:end]) for end in reversed(ends))
    if program.short_name:
        yield "short name", program.short_name
        if is_wrapper(program):
            yield "short script", program.short_name


class Matcher:
    """Making one reads the disk, to resolve links."""

    def __init__(self, keys: Collection[str], apps: Sequence[App]) -> None:
        self._by_id = {app.id: app for app in apps}
        self._apps: dict[_Mark, App] = {}
        self._keys: dict[_Mark, set[str]] = {}
        self._remembered: dict[Program, _Match] = {}
        signs_by_id: dict[str, list[_Mark]] = {}  # two users may each have their own copy
        for app in apps:
            for mark in _signs(app):
                self._apps.setdefault(mark, app)
                signs_by_id.setdefault(app.id, []).append(mark)
        for key in keys:
            value = key.partition(":")[2]
            bare = value.removeprefix(ANY_CASE).lower()
            ids = (("flatpak", value), ("snap", value), ("windows name", bare))
            for mark in (*_wanted(value, resolve=True), *ids, *signs_by_id.get(value, ())):
                self._keys.setdefault(mark, set()).add(key)
        self.app_ids = {key: self._app_id(key.partition(":")[2]) for key in keys if apps}

    def judge(self, program: Program, ancestors: Sequence[Program]) -> tuple[set[str], str | None]:
        """The keys that hold, and the application's id. The nearest ancestor comes first."""
        own = self._match(program)
        keys, app = set(own.keys), own.app
        browser = own if own.is_browser else None
        is_settled = bool(keys)
        for ancestor in ancestors:
            if is_settled and app:
                break
            if ancestor is UNSEEN:
                continue
            match = self._match(ancestor)
            if browser and not _is_same_browser(browser, match):
                if is_wrapper(ancestor) and not match.is_browser:
                    continue
                break
            if match.is_browser:
                browser = browser or match
            if not is_settled and match.keys:
                keys, is_settled = {key for key in match.keys if key.startswith("app:")}, True
            app = app or match.app
        return keys, app.id if app else None

    def may_inherit(self, program: Program, ancestors: Sequence[Program]) -> bool:
        """Whether a key could pass down to the program from beyond these ancestors."""
        browser = None
        for each in (program, *ancestors):
            match = self._match(each)
            if browser and not _is_same_browser(browser, match):
                if is_wrapper(each) and not match.is_browser:
                    continue
                return False
            if match.keys:
                return False
            if match.is_browser:
                browser = browser or match
        return True

    def program_named(self, text: str, leads_to: Sequence[str] | None = None) -> Program:
        """What a path, a bare name or an application's id would run as.

        Given the caller's own `paths_behind` a path, that path is not looked at.
        """
        if app := self._by_id.get(text):
            return replace(_program_with(app.signs, text), name=app.name)
        is_bare = "/" not in text and "\\" not in text
        path = (shutil.which(text) or "") if is_bare else text
        if is_bare or leads_to is None:
            leads_to = paths_behind(path)
        paths = [each for each in (path, *leads_to) if each]
        name = ntpath.basename(text)
        names = {name, *map(ntpath.basename, paths)}
        if ON_WINDOWS and not name.lower().endswith(".exe"):
            names.add(f"{name}.exe")
        return Program(
            name=name,
            path=path,
            names=frozenset(names),
            paths=frozenset(paths),
            flatpak=text if is_bare else None,
        )

    def app_called(self, text: str) -> str | None:
        if "/" in text or "\\" in text:
            return None
        if text in self._by_id or self._match(self.program_named(text)).keys or shutil.which(text):
            return text
        wanted, apps = text.casefold(), self._by_id.values()
        named = (app.id for app in apps if wanted in (app.name.casefold(), app.id.casefold()))
        return next(named, text if self._app_id(text) else None)

    def _app_id(self, text: str) -> str | None:
        app = self._match(self.program_named(text.removeprefix(ANY_CASE), leads_to=())).app
        return app.id if app else None

    def _match(self, program: Program) -> _Match:
        """The one place that decides whether a rule names a program."""
        if match := self._remembered.get(program):
            return match
        family = browser_family(program)
        marks = list(_marks(program, family is not None))
        asked = (*marks, *map(_in_any_case, marks), *_windows_names(program))
        keys = frozenset(key for mark in asked for key in self._keys.get(mark, ()))
        app = next((self._apps[mark] for mark in marks if mark in self._apps), None)
        if len(self._remembered) >= MAX_REMEMBERED:
            self._remembered.clear()
        match = self._remembered[program] = _Match(keys, app, family)
        return match


class Naming:
    """Tells which values of `app:` rules name a listed program, as the daemon would."""

    def __init__(self, values: Collection[str]) -> None:
        self._matcher = Matcher([f"app:{value}" for value in values], ())

    def of(self, signs: Signs, *ids: str) -> set[str]:
        """With the folders that hold it."""
        keys, _ = self._matcher.judge(_program_with(signs, *ids), ())
        return {key.removeprefix("app:") for key in keys}


def _program_with(signs: Signs, *ids: str) -> Program:
    return Program(
        path=next(iter(signs.paths), ""),
        names=frozenset((*ids, *signs.names, *map(base_name, signs.paths))),
        paths=frozenset(filter(None, (*signs.paths, *signs.folders))),
        flatpak=signs.flatpak,
        snap=signs.snap,
        steam=signs.steam,
    )


def _is_same_browser(browser: _Match, ancestor: _Match) -> bool:
    if not ancestor.is_browser:
        return False
    if browser.family and ancestor.family:
        return browser.family == ancestor.family
    return not browser.app or not ancestor.app or browser.app.id == ancestor.app.id


def paths_behind(path: str) -> list[str]:
    """The file and its interpreter, each also with its links resolved."""
    if not path or (is_windows_path(path) and not _is_local(path)):
        return []
    paths = [os.path.abspath(path), *_interpreter(path)]
    return [*paths, *map(os.path.realpath, paths)]


def _interpreter(path: str) -> list[str]:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                line = file.readline(256)
            if line.startswith(b"#!") and (words := os.fsdecode(line[2:]).split()):
                if os.path.basename(words[0]) == "env":
                    words = [word for word in words[1:] if word[0] != "-" and "=" not in word]
                return [found for word in words[:1] if (found := shutil.which(word))]
    return []
