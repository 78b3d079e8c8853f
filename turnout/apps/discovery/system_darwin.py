"""Finds applications on macOS: from bundles, Steam and `ps`."""

import os
import plistlib
import re
import subprocess
from collections.abc import Collection, Iterator
from typing import Any

from turnout.apps.discovery import steam, users_posix
from turnout.apps.discovery.categories import category_of
from turnout.apps.discovery.desktop_entry import locales
from turnout.apps.discovery.scan import Broken, Reader, Scan, label, status_of
from turnout.apps.discovery.users_posix import home_of, program_folders
from turnout.apps.model import App, Signs, of_programs, rule_for
from turnout.core.errors import Failure
from turnout.core.text import decode_text

__all__ = ["installed", "other_users", "program_folders", "running"]

MAX_DEPTH = 2  # of plain folders, such as Utilities

_STRING = re.compile(r'^\s*"?(CFBundle\w*Name)"?\s*=\s*"([^"\n]*)"', re.MULTILINE)

_SHARED = ("/Applications", "/System/Applications")


def bundles(
    scan: Scan, reader: Reader, folder: str, locales: list[str], depth: int = 0
) -> Iterator[App]:
    for name in sorted(reader.names(folder)):
        path = os.path.join(folder, name)
        if name.endswith(".app"):
            info = os.path.join(path, "Contents", "Info.plist")
            try:
                keys = parse_plist(reader.read(info))
                yield app_of(os.path.realpath(path), keys | _translated(reader, path, locales))
            except Broken as error:
                scan.skip(info, error)
        elif depth < MAX_DEPTH and os.path.isdir(path) and not os.path.islink(path):
            yield from bundles(scan, reader, path, locales, depth + 1)


def parse_plist(data: bytes) -> dict[str, Any]:
    try:
        keys = plistlib.loads(data)
    except Exception as error:  # plistlib lets many kinds through
        raise Broken("not a property list", getattr(error, "lineno", None)) from None
    if not isinstance(keys, dict):
        raise Broken("the property list is not a dictionary")
    return keys


def app_of(bundle: str, keys: dict[str, Any]) -> App:
    def first(*names: str) -> str | None:
        return next(filter(None, (label(keys.get(name)) for name in names)), None)

    stem = os.path.basename(bundle).removesuffix(".app")
    identity = first("CFBundleIdentifier") or stem
    program = os.path.basename(first("CFBundleExecutable") or stem)
    signs = Signs(paths=(f"{bundle}/Contents/MacOS/{program}",), folders=(f"{bundle}/",))
    declared = (first("LSApplicationCategoryType") or "").rpartition(".")[2]
    if icon := first("CFBundleIconFile"):
        icon = f"{bundle}/Contents/Resources/{icon}" + ("" if "." in icon else ".icns")
    return App(
        id=identity,
        name=first("CFBundleDisplayName", "CFBundleName") or stem,
        category=category_of(["games" if declared.endswith("games") else declared], identity),
        source="bundle",
        rule=rule_for(identity, signs),
        signs=signs,
        icon=icon,
        version=first("CFBundleShortVersionString", "CFBundleVersion"),
        hidden=keys.get("LSBackgroundOnly") in (True, "1"),
    )


def _translated(reader: Reader, bundle: str, locales: list[str]) -> dict[str, Any]:
    for locale in locales:
        try:
            data = reader.read(f"{bundle}/Contents/Resources/{locale}.lproj/InfoPlist.strings")
            if data.startswith((b"bplist", b"<?xml")):
                keys = parse_plist(data)
            else:
                keys = dict(_STRING.findall(decode_text(data, "replace")))
        except Broken:
            continue
        if name := keys.get("CFBundleDisplayName") or keys.get("CFBundleName"):
            return {"CFBundleDisplayName": name}
    return {}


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
