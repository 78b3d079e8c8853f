"""Discovery on Windows: the registry, the Start menu, Store packages and the process list."""

import ctypes
import ntpath
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from xml.etree import ElementTree

from msgspec.structs import replace

from turnout.apps.discovery import shortcuts, steam
from turnout.apps.discovery.categories import category_of
from turnout.apps.discovery.launchers import OPENERS, is_launcher
from turnout.apps.discovery.scan import Broken, Reader, Scan, label
from turnout.apps.discovery.shortcuts import Shortcut
from turnout.apps.model import NONE, App, Signs, joined, of_programs, rule_for

# FOLDED:
# Applications from what Windows records: registry values, shortcuts and package manifests.

Values = Mapping[str, object]  # of one registry key, with its variables expanded

_INSTALLER = re.compile(r"unins|setup|install|^update\.exe$", re.IGNORECASE)
_SHARED_FOLDER = re.compile(
    r"(^[a-z]:|\\(program files( \(x86\))?|programdata|common files|windows|system32|programs"
    r"|local|roaming|users(\\[^\\]+)?))$",
    re.IGNORECASE,
)


def from_uninstall_key(key: str, values: Values) -> App | None:
    name = label(values.get("DisplayName"))
    if not name or values.get("SystemComponent") == 1 or values.get("ParentKeyName"):
        return None
    icon = _path(values.get("DisplayIcon"))
    signs = _program(icon)
    folder = _path(values.get("InstallLocation")).rstrip("\\")
    if ntpath.isabs(folder) and not _SHARED_FOLDER.search(folder):
        signs = joined(signs, Signs(folders=(folder + "\\",)))
    return _app(key, name, "registry", signs, icon, label(values.get("DisplayVersion")))


def from_app_path(key: str, values: Values) -> App | None:
    path = _path(values.get(""))
    if (signs := _program(path)) == NONE:
        return None
    return _app(key, ntpath.splitext(key)[0], "registry", signs, path)


def from_shortcut(path: str, shortcut: Shortcut) -> App | None:
    name = ntpath.splitext(ntpath.basename(path))[0]
    target = ntpath.normpath(ntpath.join(ntpath.dirname(path), ntpath.expandvars(shortcut.target)))
    if started := re.search(r'--processStart[ =]"?([^"]+?\.exe)', shortcut.arguments):
        signs = Signs(names=(started[1],))  # Squirrel's updater starts the newest version
    elif OPENERS.search(target) and re.search(r"--app(-id)?=|://|-applaunch", shortcut.arguments):
        signs = NONE
    elif (signs := _program(target)) == NONE:
        return None
    return _app(name, name, "registry", signs, shortcut.icon or target)


def from_package(full_name: str, values: Values, manifest: bytes) -> App | None:
    """`full_name` is Name_Version_Architecture_Resource_Publisher."""
    try:
        package = ElementTree.fromstring(manifest)
    except ElementTree.ParseError as error:
        raise Broken("not valid XML", error.position[0]) from None
    except (ValueError, LookupError):
        raise Broken("unknown encoding") from None
    folder = _path(values.get("PackageRootFolder"))
    if not folder or package.find("{*}Applications/{*}Application") is None:
        return None  # a framework, or resources
    identity, _, rest = full_name.partition("_")
    names = (package.findtext("{*}Properties/{*}DisplayName"), values.get("DisplayName"))
    plain = (n for n in map(label, names) if n and not n.startswith(("ms-resource:", "@")))
    logo = package.findtext("{*}Properties/{*}Logo")
    signs = Signs(folders=(folder.rstrip("\\") + "\\",))
    icon = ntpath.join(folder, logo) if logo else ""
    return _app(identity, next(plain, identity), "store", signs, icon, rest.partition("_")[0])


def merged(apps: Iterable[App | None]) -> list[App]:
    """One application is often recorded in several places. The first record names it."""
    found: dict[str, App] = {}
    places: dict[str, str] = {}
    for app in filter(None, apps):
        own = [place.lower() for place in app.signs.paths + app.signs.folders]
        folders = [ntpath.dirname(path).lower() + "\\" for path in app.signs.paths]
        identity = next(filter(None, map(places.get, own + folders)), app.id)
        if first := found.get(identity):
            signs = joined(first.signs, app.signs)
            app = replace(first, signs=signs, rule=rule_for(identity, signs))
        found[identity] = app
        places.update(dict.fromkeys(own, identity))
    return list(found.values())


def _path(value: object) -> str:
    """Without the quotes, and without an icon's index."""
    return re.sub(r",\s*-?\d+$", "", value).strip('" ') if isinstance(value, str) else ""


def _program(path: str) -> Signs:
    name = ntpath.basename(path)
    usable = name.lower().endswith(".exe") and not is_launcher(name) and not _INSTALLER.search(name)
    return Signs(paths=(path,)) if usable else NONE


def _app(
    identity: str, name: str, source: str, signs: Signs, icon: str, version: str | None = None
) -> App:
    return App(
        id=identity,
        name=name,
        category=category_of((), f"{identity} {name}"),
        source=source,
        rule=rule_for(identity, signs),
        signs=signs,
        icon=icon or None,
        version=version or None,
    )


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
