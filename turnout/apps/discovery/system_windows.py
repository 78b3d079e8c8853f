"""Discovery on Windows: the registry, the Start menu, Store packages and the process list."""

import ctypes
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress

from turnout.apps.discovery import shortcuts, steam
from turnout.apps.discovery.scan import Broken, Reader, Scan
from turnout.apps.discovery.windows_records import (
    Values,
    from_app_path,
    from_package,
    from_shortcut,
    from_uninstall_key,
    merged,
)
from turnout.apps.model import App, Signs, of_programs

assert sys.platform == "win32"

import winreg  # noqa: E402
from ctypes import wintypes  # noqa: E402

MAX_KEYS = 20_000
MAX_PROCESSES = 16_384

_CURRENT = r"Microsoft\Windows\CurrentVersion"
_PACKAGES = rf"Software\Classes\Local Settings\Software\{_CURRENT}\AppModel\Repository\Packages"
_START_MENU = r"Microsoft\Windows\Start Menu\Programs"
_QUERY_LIMITED_INFORMATION = 0x1000


def other_users(uids: Collection[int]) -> list[int]:
    return []  # `installed` reads the hive of each signed-in user that it may


def program_folders(users: list[int]) -> list[str]:
    return os.get_exec_path()


def installed(scan: Scan, users: list[int]) -> list[App]:
    with scan.reading_as(None) as reader:
        return merged(_records(scan, reader))


def running() -> list[Signs]:
    kernel = ctypes.WinDLL("kernel32")
    kernel.OpenProcess.restype = wintypes.HANDLE
    pids, used = (wintypes.DWORD * MAX_PROCESSES)(), wintypes.DWORD()
    if not kernel.K32EnumProcesses(pids, ctypes.sizeof(pids), ctypes.byref(used)):
        raise ctypes.WinError()
    paths, path = [], ctypes.create_unicode_buffer(32_768)
    for pid in pids[: used.value // ctypes.sizeof(wintypes.DWORD)]:
        if process := wintypes.HANDLE(kernel.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid)):
            size = wintypes.DWORD(len(path))
            if kernel.QueryFullProcessImageNameW(process, 0, path, ctypes.byref(size)):
                paths.append(path.value)
            kernel.CloseHandle(process)
    return of_programs(paths)


def _records(scan: Scan, reader: Reader) -> Iterator[App | None]:
    machine, users = winreg.HKEY_LOCAL_MACHINE, winreg.HKEY_USERS
    sids = [sid for sid in _subkeys(users, "") if not sid.endswith("_Classes")]
    software = [(machine, "Software"), (machine, r"Software\WOW6432Node")]
    software += [(users, rf"{sid}\Software") for sid in sids]
    # A change to the registry goes unnoticed, but an installer also touches these folders.
    for variable in ("ProgramFiles", "ProgramFiles(x86)"):
        reader.stat(os.environ.get(variable, ""))
    for hive, path in software:
        for key, values in _children(hive, rf"{path}\{_CURRENT}\Uninstall"):
            if not key.startswith("Steam App "):
                yield from_uninstall_key(key, values)
        if isinstance(root := _values(hive, rf"{path}\Valve\Steam").get("SteamPath"), str):
            yield from steam.games(scan, reader, [root])
    menus = [_values(users, rf"{sid}\Volatile Environment").get("APPDATA") for sid in sids]
    for folder in filter(None, [os.environ.get("PROGRAMDATA"), *menus]):
        for link in reader.find(rf"{folder}\{_START_MENU}", ".lnk"):
            try:
                yield from_shortcut(link, shortcuts.parse(reader.read(link)))
            except Broken as error:
                scan.skip(link, error)
    for hive, path in software:
        for key, values in _children(hive, rf"{path}\{_CURRENT}\App Paths"):
            yield from_app_path(key, values)
    for sid in sids:
        for key, values in _children(users, rf"{sid}\{_PACKAGES}"):
            manifest = rf"{values.get('PackageRootFolder')}\AppxManifest.xml"
            try:
                yield from_package(key, values, reader.read(manifest))
            except Broken as error:
                scan.skip(manifest, error)


def _children(hive: int, path: str) -> Iterator[tuple[str, Values]]:
    return ((name, _values(hive, rf"{path}\{name}")) for name in _subkeys(hive, path))


def _subkeys(hive: int, path: str) -> list[str]:
    names = []
    with suppress(OSError), winreg.OpenKey(hive, path) as key:  # an error also marks the end
        for index in range(MAX_KEYS):
            names.append(winreg.EnumKey(key, index))
    return names


def _values(hive: int, path: str) -> Values:
    values = {}
    with suppress(OSError), winreg.OpenKey(hive, path) as key:
        for index in range(MAX_KEYS):
            name, value, kind = winreg.EnumValue(key, index)
            expands = kind == winreg.REG_EXPAND_SZ
            values[name] = winreg.ExpandEnvironmentStrings(value) if expands else value
    return values
