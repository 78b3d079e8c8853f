"""Finds applications on Linux: from XDG folders, Flatpak, Snap, Steam and /proc."""

import os
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from turnout.apps.discovery import steam, users_posix
from turnout.apps.discovery.command import Context, target_of
from turnout.apps.discovery.desktop import Desktop
from turnout.apps.discovery.launchers import WINE, base_name, is_launcher
from turnout.apps.discovery.scan import Scan, can_read_as
from turnout.apps.discovery.users_posix import absolute, home_of, program_folders, search_path
from turnout.apps.model import NONE, App, Signs, joined, rule_for
from turnout.apps.process_linux import DELETED, pids, read_text, scopes_of, variables_of

__all__ = ["installed", "other_users", "program_folders", "running"]

_NAMELESS = ("/dev/fd/", "/dev/stdin", "/proc/", "/memfd:")

SESSIONS = "/run/user"

_PACKAGED = (
    "/var/lib/flatpak/exports/share",
    "/var/lib/snapd/desktop",
    "/run/current-system/sw/share",
)
_STEAM = (
    ".local/share/Steam",
    ".steam/steam",
    ".var/app/com.valvesoftware.Steam/.local/share/Steam",
    "snap/steam/common/.local/share/Steam",
)


def running() -> list[Signs]:
    found = (_signs(f"/proc/{pid}") for pid in pids())
    return list(dict.fromkeys(signs for signs in found if signs != NONE))


def _signs(process: str) -> Signs:
    if not (line := read_text(f"{process}/cmdline")):
        return NONE  # a kernel thread, or a process that has ended
    environment, (flatpak, snap) = variables_of(process), scopes_of(process)
    program = _program(process, line.split("\0"))
    if environment.get("APPIMAGE") and program.startswith(environment.get("APPDIR") or "\0"):
        program = environment["APPIMAGE"]
    is_path = program.startswith("/")
    return Signs(
        paths=(program,) if is_path and not flatpak else (),  # a sandbox's paths are its own
        names=(program,) if program and not is_path else (),
        flatpak=flatpak,
        snap=snap,
        steam=environment.get("SteamAppId"),
    )


def _program(process: str, argv: list[str]) -> str:
    """A path, a bare name, or nothing if only a launcher shows."""
    # Another user's process shows only what it calls itself.
    program = _link(f"{process}/exe") or argv[0].partition(" ")[0].strip("-:")
    if WINE.fullmatch(base_name(program)) and argv[0].lower().endswith(".exe"):
        program = base_name(argv[0])
    elif is_launcher(program):
        target = target_of([program, *filter(None, argv[1:])], Context())
        if target is None or target.kind not in ("script", "module"):
            return ""
        program = target.value
        if target.kind == "script":
            program = os.path.normpath(os.path.join(_link(f"{process}/cwd"), program))
    if is_launcher(program) or program.startswith(_NAMELESS):
        return ""
    return program if program.startswith("/") else base_name(program)


def _link(path: str) -> str:
    try:
        return os.readlink(path).removesuffix(DELETED)
    except OSError:
        return ""


def other_users(uids: Collection[int]) -> list[int]:
    logged_in = []
    with suppress(OSError):
        logged_in = sorted(int(name) for name in os.listdir(SESSIONS) if name.isdecimal())
    return list(filter(can_read_as, users_posix.others(uids, logged_in)))


def installed(scan: Scan, users: list[int]) -> list[App]:
    """One user's entry adds to an application, and takes nothing from the other users."""
    found: dict[str, App] = {}
    for uid in (None, *users):
        home = home_of(uid)
        with scan.reading_as(uid) as reader:
            desktop = Desktop(scan, reader, home, search_path(uid))
            if uid is not None:
                for app in found.values():
                    used = desktop.details.last_used(app.id, app.signs)
                    found[app.id] = _merged(app, replace(app, last_used=used))
            apps = desktop.apps(data_folders(uid, home))
            shortcuts = {app.signs.steam: app.id for app in apps}
            for game in steam.games(scan, reader, [f"{home}/{root}" for root in _STEAM]):
                apps.append(replace(game, id=shortcuts.get(game.signs.steam, game.id)))
        for app in apps:
            found[app.id] = _merged(found[app.id], app) if app.id in found else app
    return list(found.values())


def data_folders(uid: int | None, home: str) -> list[str]:
    chosen = absolute([os.environ.get("XDG_DATA_HOME", "")]) if uid is None else []
    data_home = chosen[0] if chosen else f"{home}/.local/share"
    personal = [data_home, f"{data_home}/flatpak/exports/share", f"{home}/.nix-profile/share"]
    if uid is not None:
        return absolute(personal)
    shared = os.environ.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share"
    return absolute([*personal, *shared.split(":"), *_PACKAGED])


def _merged(first: App, second: App) -> App:
    signs = joined(first.signs, second.signs)
    return replace(
        first,
        signs=signs,
        rule=first.rule or rule_for(first.id, signs),
        version=first.version or second.version,
        last_used=max(first.last_used or 0, second.last_used or 0) or None,
        hidden=first.hidden and second.hidden,
    )
