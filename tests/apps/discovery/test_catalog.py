import os
import pwd
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.apps.discovery.files import entry, program, write
from turnout.apps.catalog import CLOCK_TICK, Catalog, load_snapshot
from turnout.apps.discovery import desktop, system_linux


def by_id(apps):
    return {app.id: app for app in apps}


def test_precedence_and_visibility(share, tmp_path):
    personal = tmp_path / "home/.local/share"
    for identity in ("overridden", "deleted", "vendor/nested"):
        entry(share, identity, "/srv/system")
    entry(personal, "overridden", "/srv/mine", "[Desktop Action x]", "Exec=/srv/action")
    write(personal / "applications/deleted.desktop", "[Desktop Entry]\nHidden=true\n")
    entry(share, "absent", "x", "TryExec=no-such-program")
    entry(share, "quiet", "x", "TryExec=sleep", "NoDisplay=true", "Version=1.0")
    (share / "applications/loop").symlink_to(".")
    catalog = Catalog()
    apps = by_id(catalog.apps())
    assert apps["overridden"].signs.paths == ("/srv/mine",)
    assert (apps["quiet"].hidden, apps["quiet"].version) == (True, None)
    assert "vendor-nested" in apps
    assert not {"deleted", "absent", "loop-quiet"} & apps.keys()
    assert not [warning for warning in catalog.warnings if str(tmp_path) in warning]


@pytest.mark.parametrize(
    ("locale", "name"),
    [("sr_RS.UTF-8@latin", "country"), ("sr_ME@latin", "modifier"), ("sr", "plain"), ("C", "it")],
)
def test_names_are_localised(share, monkeypatch, locale, name):
    entry(share, "it", "x", "Name[sr]=plain", "Name[sr@latin]=modifier", "Name[sr_RS]=country")
    monkeypatch.setenv("LC_MESSAGES", locale)
    assert by_id(Catalog().apps())["it"].name == name


def test_broken_entries_are_skipped_with_their_place(share):
    folder = entry(share, "quote", 'x "y').parent
    write(folder / "odd.desktop", "#!/bin/x\r\n[Desktop Entry]\r\nName = Odd\r\nExec[$e]=x\r\n")
    write(folder / "binary.desktop", b"\xff\0")
    write(folder / "huge.desktop", bytes(600_000))
    os.mkfifo(folder / "pipe.desktop")
    catalog = Catalog()
    assert by_id(catalog.apps())["odd"].name == "Odd"
    assert [line for line in catalog.warnings if line.startswith(str(folder))] == [
        f"{folder}/binary.desktop:1: there is no [Desktop Entry] group; skipped",
        f"{folder}/huge.desktop: larger than 524288 bytes; skipped",
        f"{folder}/pipe.desktop: not a regular file; skipped",
        f"{folder}/quote.desktop:4: a quote is not closed; skipped",
    ]


def test_the_cache_holds_until_a_change_or_its_end(share, tmp_path, monkeypatch):
    cache = tmp_path / "state/apps.cache"
    first = entry(share, "first", "x")
    time.sleep(2 * CLOCK_TICK)
    apps = Catalog(cache).apps()
    made = load_snapshot(cache).made
    assert cache.stat().st_mode & 0o777 == 0o600
    catalog = Catalog(cache)
    assert (catalog.apps(), load_snapshot(cache).made) == (apps, made)
    entry(share, "second", "x")
    assert "second" in by_id(catalog.apps())
    first.unlink()
    assert "first" not in by_id(catalog.apps())
    cache.write_bytes(b"damaged")
    assert "second" in by_id(Catalog(cache).apps())
    monkeypatch.setattr("turnout.apps.catalog.LIFETIME", 0)
    assert not load_snapshot(cache).is_current()


def test_versions_games_and_last_use(share, tmp_path, monkeypatch):
    personal = tmp_path / "home/.local/share"
    entry(personal / "flatpak/exports/share", "a.b.C", "flatpak run a.b.C")
    metainfo = personal / "flatpak/app/a.b.C/current/active/files/share/metainfo"
    write(metainfo / "a.b.C.metainfo.xml", '<releases><release date="x" version="2.1"/>')
    state = '<application id="a.b.C.desktop" score="1" last-seen="1700000000"/>'
    write(personal / "gnome-shell/application_state", state)
    monkeypatch.setattr(desktop, "SNAPS", str(tmp_path / "snap"))
    write(tmp_path / "snap/chat/current/meta/snap.yaml", "name: chat\nversion: '4.0'\n")
    entry(share, "chat_chat", "/snap/bin/chat", "Categories=Network;Chat;")
    write(personal / "Steam/steamapps/libraryfolders.vdf", f'"0" {{ "path" "{tmp_path}/disk" }}')
    for number in (7, 8):
        manifest = f'"name" "Game {number}"\n"installdir" "G{number}"\n"LastPlayed" "1600000000"'
        write(tmp_path / f"disk/steamapps/appmanifest_{number}.acf", manifest)
    entry(personal, "Eight", "steam steam://rungameid/8")
    apps = by_id(Catalog().apps())
    assert (apps["a.b.C"].version, apps["a.b.C"].last_used) == ("2.1", 1700000000)
    assert (apps["chat_chat"].version, apps["chat_chat"].category) == ("4.0", "messaging")
    assert (apps["steam_app_7"].name, apps["steam_app_7"].last_used) == ("Game 7", 1600000000)
    assert apps["Eight"].signs.folders == (f"{tmp_path}/disk/steamapps/common/G8/",)
    assert "steam_app_8" not in apps


def test_running_and_missing(share, tmp_path):
    listed, stray = program(tmp_path / "listed"), program(tmp_path / "stray-one")
    script = write(tmp_path / "waiter.sh", "read line\n")
    entry(share, "org.x.Listed", listed)
    entry(share, "org.x.Script", f"sh {script}")
    entry(share, "org.x.Idle", program(tmp_path / "idle"))
    commands = ([listed, "60"], [stray, "60"], ["sh", script])
    children = [subprocess.Popen(command, stdin=subprocess.PIPE) for command in commands]
    there = ["app:org.x.Idle", "app:idle", "process:stray-one", "app:sleep", f"app:{tmp_path}/"]
    gone = ["app:org.x.idle", f"process:{tmp_path}/gone", f"app:{tmp_path}/gone/"]
    try:
        apps = by_id(Catalog().listing())
        assert Catalog().missing([*there, *gone, "user:nobody-here"]) == gone
    finally:
        for child in children:
            child.kill()
            child.communicate()
    assert [apps[f"org.x.{n}"].running for n in ("Listed", "Script", "Idle")] == [True, True, False]
    assert (apps["stray-one"].source, apps["stray-one"].rule) == ("running", "app:stray-one")
    assert not {"listed", "sh", "dash", "kthreadd"} & apps.keys()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_sees_a_users_apps_with_that_users_rights(share, tmp_path, monkeypatch):
    uid = pwd.getpwnam("nobody").pw_uid
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        home.chmod(0o755)
        monkeypatch.setattr(system_linux, "home_of", lambda user: folder if user else str(tmp_path))
        mine = entry(home / ".local/share", "mine", "x")
        os.chown(mine, uid, -1)
        mine.chmod(0o600)
        entry(share, "common", "/srv/common")
        entry(home / ".local/share", "common", "x", "Hidden=true")
        for_group = entry(home / "group", "secret", "x")
        for_group.chmod(0o640)
        behind_door = entry(home / "closed", "secret", "x")
        (home / "closed").chmod(0o700)
        (mine.parent / "one.desktop").symlink_to(for_group)
        (mine.parent / "two.desktop").symlink_to(behind_door)
        assert "mine" not in by_id(Catalog().apps())
        assert "mine" in by_id(Catalog().apps([uid]))
        monkeypatch.setenv("SUDO_UID", str(uid))
        assert by_id(Catalog().apps()).keys() & {"mine", "common", "one", "two"} == {
            "mine",
            "common",
        }
        assert "secret" in behind_door.read_text()  # root has its own rights back
