import plistlib

import pytest

from tests.apps.discovery.files import shortcut, write
from turnout.apps.discovery import shortcuts, windows_records
from turnout.apps.discovery.scan import Broken, Reader, Scan
from turnout.apps.discovery.system_darwin import bundles
from turnout.apps.model import Signs


@pytest.mark.parametrize("form", [plistlib.FMT_XML, plistlib.FMT_BINARY])
def test_bundles(tmp_path, form):
    keys = {
        "CFBundleIdentifier": "org.x.Chess",
        "CFBundleName": "Chess",
        "CFBundleExecutable": "chess",
        "CFBundleShortVersionString": "3.1",
        "LSApplicationCategoryType": "public.app-category.board-games",
    }
    bundle = tmp_path / "Games/Chess.app"
    write(bundle / "Contents/Info.plist", plistlib.dumps(keys, fmt=form))
    strings = '"CFBundleName" = "Schach";'.encode("utf-16")
    write(bundle / "Contents/Resources/de.lproj/InfoPlist.strings", strings)
    write(tmp_path / "Bad.app/Contents/Info.plist", plistlib.dumps(keys, fmt=form)[:-20])
    scan = Scan()
    (app,) = bundles(scan, Reader(), str(tmp_path), ["de_DE", "de"])
    assert (app.rule, app.name, app.version) == ("app:org.x.Chess", "Schach", "3.1")
    assert (app.category, app.signs.folders) == ("game", (f"{bundle}/",))
    assert ["Bad.app" in warning for warning in scan.warnings] == [True]


def test_a_shortcut_cut_anywhere_is_refused():
    data = shortcut(r"C:\Ü\x.exe", "--fast")
    assert shortcuts.parse(data) == shortcuts.Shortcut(r"C:\Ü\x.exe", "--fast", "")
    for size in range(len(data)):
        with pytest.raises(Broken):
            shortcuts.parse(data[:size])


def test_windows_records_of_one_application_are_merged():
    def link(name, *contents):
        parsed = shortcuts.parse(shortcut(*contents))
        return windows_records.from_shortcut(rf"C:\Menu\{name}.lnk", parsed)

    home = r"C:\Program Files\Surf"
    values = {
        "DisplayName": "Surf",
        "DisplayVersion": "9",
        "DisplayIcon": rf'"{home}\unins000.exe",0',
        "InstallLocation": home,
    }
    wide = {"DisplayName": "Wide", "InstallLocation": "C:\\Program Files\\"}
    surf, broad, mail, chat = windows_records.merged(
        [
            windows_records.from_uninstall_key("Surf_is1", values),
            windows_records.from_uninstall_key("Part", values | {"SystemComponent": 1}),
            windows_records.from_uninstall_key("Wide", wide),
            windows_records.from_app_path("surf.exe", {"": rf"{home}\surf.exe"}),
            link("Surf", rf"{home}\surf.exe"),
            link("Prompt", r"C:\Windows\cmd.exe"),
            link("Mail", r"C:\G\chrome.exe", "--app-id=abc"),
            link("Chat", r"C:\C\Update.exe", "--processStart Chat.exe"),
        ]
    )
    assert surf.signs == Signs(paths=(rf"{home}\surf.exe",), folders=(home + "\\",))
    assert (surf.rule, surf.version, broad.rule, mail.rule) == ("app:Surf_is1", "9", None, None)
    assert chat.signs.names == ("Chat.exe",)


def test_store_packages():
    name, values = "X.Notes_1.2.0.0_x64__abc", {"PackageRootFolder": r"C:\Apps\Notes"}
    manifest = (
        b'<Package xmlns="urn:x"><Properties><DisplayName>Notes</DisplayName></Properties>'
        b"<Applications><Application/></Applications></Package>"
    )
    app = windows_records.from_package(name, values, manifest)
    assert (app.id, app.name, app.version) == ("X.Notes", "Notes", "1.2.0.0")
    assert windows_records.from_package(name, values, b"<Package/>") is None
    with pytest.raises(Broken):
        windows_records.from_package(name, values, manifest[:-3])
