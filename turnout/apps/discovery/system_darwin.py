"""Discovery on macOS: bundles, Steam and `ps`."""

import os
import subprocess
from collections.abc import Collection

from turnout.apps.discovery import steam, users_posix
from turnout.apps.discovery.bundles import bundles
from turnout.apps.discovery.desktop_entry import locales
from turnout.apps.discovery.scan import Scan, status_of
from turnout.apps.discovery.signs import of_programs
from turnout.apps.discovery.users_posix import home_of, program_folders
from turnout.apps.model import App, Signs
from turnout.core.errors import Failure

__all__ = ["installed", "other_users", "program_folders", "running"]

_SHARED = ("/Applications", "/System/Applications")


def other_users(uids: Collection[int]) -> list[int]:
    console = status_of("/dev/console")  # belongs to whoever sits at the screen
    return users_posix.others(uids, [console.st_uid] if console else [])


def installed(scan: Scan, users: list[int]) -> list[App]:
    found: dict[str, App] = {}
    for uid in (None, *users):
        home = home_of(uid)
        with scan.reading_as(uid) as reader:
            for folder in (*(_SHARED if uid is None else ()), f"{home}/Applications"):
                for app in bundles(scan, reader, folder, locales(os.environ)):
                    found.setdefault(app.id, app)
            for game in steam.games(scan, reader, [f"{home}/Library/Application Support/Steam"]):
                found.setdefault(game.id, game)
    return list(found.values())


def running() -> list[Signs]:
    try:
        listed = subprocess.check_output(["/bin/ps", "-axww", "-o", "comm="], timeout=10)
    except subprocess.SubprocessError as error:
        raise Failure(f"cannot list the running programs: {error}") from None
    return of_programs(line for line in os.fsdecode(listed).splitlines() if line.startswith("/"))
