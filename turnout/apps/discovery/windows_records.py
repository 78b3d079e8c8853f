"""Applications from what Windows records: registry values, shortcuts and package manifests.

It calls nothing of Windows, so it can be imported and tested on any system.
"""

import ntpath
import re
from collections.abc import Iterable, Mapping
from xml.etree import ElementTree

from msgspec.structs import replace

from turnout.apps.discovery.categories import category_of
from turnout.apps.discovery.launchers import OPENERS, is_launcher
from turnout.apps.discovery.scan import Broken, label
from turnout.apps.discovery.shortcuts import Shortcut
from turnout.apps.model import NONE, App, Signs, joined, rule_for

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
