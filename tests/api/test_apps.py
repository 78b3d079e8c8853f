"""Listing and routing applications through a real daemon, with desktop entries on disk."""

import os
import struct
import zlib

import pytest

from tests.daemon.threaded import NO_PORTS, ThreadedDaemon
from turnout.apps.discovery import system_linux
from turnout.control import routes
from turnout.control.client import Conflict
from turnout.control.messages import AppQuery, AppRoutes, ExplainQuery, Favourite
from turnout.core.errors import BadInput, Failure

SVG = b'<svg xmlns="http://www.w3.org/2000/svg"><circle r="1"/></svg>'
HEAD = b"IHDR" + struct.pack("!IIBBBBB", 48, 48, 8, 6, 0, 0, 0)
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\r" + HEAD + zlib.crc32(HEAD).to_bytes(4)


class Desk(ThreadedDaemon):
    def install(self, name, more="", program=None):
        path = self.config.parent / "bin" / (program or f"{name}-bin")
        path.write_bytes(b"\x7fELF")
        path.chmod(0o755)
        entry = f"[Desktop Entry]\nType=Application\nName={name.title()}\nExec={path}\n{more}\n"
        (self.data / f"applications/{name}.desktop").write_text(entry)

    def begin(self, *rules, mode="inclusive"):
        listed = "".join(f"    - {rule}\n" for rule in rules)
        return self.start(f"{NO_PORTS}split_tunnel:\n  mode: {mode}\n  rules:\n{listed}")

    def entries(self):
        return {app.id: app for app in self.client.call(routes.APPS).apps}

    def route(self, chosen, mode=None, revision=None):
        self.client.call(routes.ROUTE_APPS, AppRoutes(chosen, mode, revision))
        return [rule.rule for rule in self.client.outline().rules]

    def goes(self, app, target="203.0.113.7"):
        [outcome] = self.client.explain([ExplainQuery(target, app=app, resolve=False)])
        return outcome.explanation.action


@pytest.fixture
def desk(tmp_path, monkeypatch):
    for folder in ("bin", "data/applications", "data/icons/hicolor/64x64/apps", "data/pixmaps"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("XDG_DATA_HOME", "XDG_DATA_DIRS", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / "data"))
    monkeypatch.setattr(system_linux, "running", list)
    monkeypatch.setattr(system_linux, "_PACKAGED", ())
    monkeypatch.setattr(system_linux, "other_users", lambda uids: [])
    with Desk(tmp_path, monkeypatch) as made:
        made.data = tmp_path / "data"
        made.install("surf", "Categories=WebBrowser;\nIcon=surf")
        made.install("chat")
        yield made


def test_a_ticked_app_takes_the_tunnel_after_site_rules_and_keeps_its_lan(desk):
    earlier = ["ads.example -> block", "bank.example -> direct"]
    desk.begin(*earlier)
    assert desk.goes("surf") == "direct"
    assert desk.route({"surf": "tunnel"}) == [*earlier, "app:surf not private -> tunnel"]
    targets = ("203.0.113.7", "192.168.1.9", "ads.example", "bank.example")
    assert [desk.goes("surf", each) for each in targets] == ["tunnel", "direct", "block", "direct"]
    surf, chat = map(desk.entries().get, ("surf", "chat"))
    assert (surf.action, surf.note, surf.category, chat.action) == ("tunnel", None, "browser", None)
    assert desk.route({"surf": None}) == earlier


@pytest.mark.parametrize("wide", ["not private", "0.0.0.0/0", "tcp", "app:FOLDER/", "app:twin"])
def test_its_rule_goes_ahead_of_one_that_would_swallow_it(desk, wide):
    desk.install("twin", program="surf-bin")
    wide = wide.replace("FOLDER", str(desk.config.parent / "bin"))
    desk.begin("ads.example -> block", f"{wide} -> direct", "app:surf -> direct")
    rules = desk.route({"surf": "tunnel"})
    assert rules == ["ads.example -> block", "app:surf not private -> tunnel", f"{wide} -> direct"]
    assert (desk.goes("surf"), desk.entries()["surf"].note) == ("tunnel", None)


@pytest.mark.parametrize(
    ("earlier", "note"),
    [
        (["not private -> block"], "Rule 1 (not private -> block) decides where it goes."),
        (["udp -> direct", "ads.example -> block"], "Rule 1 (udp -> direct) comes first"),
        (["{value: app:surf -> direct, until: 2999-01-01T00:00:00Z}"], "Temporary rule 1"),
    ],
)
def test_a_rule_that_it_may_not_pass_is_named(desk, earlier, note):
    assert desk.begin(*earlier).route({"surf": "tunnel"})[-1] == "app:surf not private -> tunnel"
    assert desk.entries()["surf"].note.startswith(note)


def test_rules_under_other_names_count_and_comments_stay(desk):
    desk.begin(
        "process:surf-bin -> direct", "app:chat not private  # mine", "app:wget", "a.example"
    )
    actions = {name: entry.action for name, entry in desk.entries().items()}
    assert actions == {"surf": "direct", "chat": "tunnel", "wget": "tunnel"}
    rules = desk.route({"surf": "tunnel", "chat": "block", "wget": None})
    assert rules == ["app:surf not private -> tunnel", "app:chat -> block", "a.example"]
    assert "# mine" in desk.config.read_text()


def test_a_mode_switch_keeps_what_every_other_rule_does(desk):
    temporary = "{value: t.example, until: 2999-01-01T00:00:00Z}"
    desk.begin("a.example -> block", "a.example", temporary, "b.example", "app:chat", "app:surf")
    before = desk.client.outline().rules
    desk.route({"surf": None}, "exclusive")
    after = desk.client.outline()
    assert after.mode == "exclusive" and len(after.rules) == 5
    assert abs(after.rules[2].until - before[2].until) < 30
    for at in (0, 2, 3, 4):
        assert (after.rules[at].condition, after.rules[at].action) == (
            before[at].condition,
            before[at].action,
        )


def test_a_refused_choice_changes_nothing(desk):
    text = desk.begin("a.example").config.read_text()
    for chosen in ({"ghost": "tunnel"}, {"chat": "nowhere"}, {"chat": "x -> y\n"}, {"chat": ""}):
        with pytest.raises(BadInput):
            desk.route({"surf": "tunnel"} | chosen, "exclusive")
    with pytest.raises(Conflict):
        desk.route({"surf": "tunnel"}, revision="old")
    assert desk.config.read_text() == text


def test_a_change_made_by_hand_is_kept(desk):
    revision = desk.begin("a.example").client.call(routes.APPS).revision
    desk.config.write_text(desk.config.read_text() + "    - not private -> direct\n")
    with pytest.raises(Conflict):
        desk.route({"surf": "tunnel"}, revision=revision)
    assert desk.route({"surf": "tunnel"})[1:] == [
        "app:surf not private -> tunnel",
        "not private -> direct",
    ]


def test_two_thousand_apps_are_routed_turned_and_cleared_at_once(desk):
    names = [f"app{number}" for number in range(2000)]
    for name in names:
        desk.install(name)
    desk.begin("not private -> direct")
    rules = desk.route(dict.fromkeys(names, "tunnel"))
    assert rules[:-1] == [f"app:{name} not private -> tunnel" for name in names]
    desk.route(dict.fromkeys(names, "block"), "exclusive")
    assert sum(entry.action == "block" for entry in desk.entries().values()) == 2000
    assert desk.route(dict.fromkeys(names)) == ["not private -> direct"]


def test_favourites_outlast_a_restart_and_a_newer_file_is_left_alone(desk):
    desk.begin()
    for name, is_favourite in (("surf", True), ("chat", True), ("surf", False)):
        desk.client.call(routes.FAVOURITE, Favourite(name, is_favourite))
    desk.stop()
    assert [name for name, app in desk.start().entries().items() if app.favourite] == ["chat"]
    (stored := desk.state / "favourites.json").write_text('{"version": 2}')
    assert "another version" in desk.client.call(routes.APPS).warnings[0]
    with pytest.raises(Failure, match="another version"):
        desk.client.call(routes.FAVOURITE, Favourite("surf", True))
    assert stored.read_text() == '{"version": 2}'


def test_a_refresh_finds_new_apps_and_suggestions_name_theirs(desk):
    desk.begin().install("notes")
    desk.install("helper", "NoDisplay=true")
    assert [app.id for app in desk.client.call(routes.REFRESH_APPS).apps] == [
        "chat",
        "notes",
        "surf",
    ]
    assert ("surf", "tunnel") in [
        (s.app_id, s.action) for s in desk.client.call(routes.SUGGESTIONS)
    ]


def test_icons_come_from_the_theme_the_pixmaps_or_a_path(desk):
    (desk.data / "icons/hicolor/64x64/apps/surf.png").write_bytes(PNG)
    (desk.data / "pixmaps/drawn.svg").write_bytes(SVG)
    os.mkfifo(pipe := desk.data / "pipe.png")
    icons = {"a": "drawn", "b": desk.data / "pixmaps/drawn.svg", "c": pipe, "d": desk.config}
    for name, icon in icons.items():
        desk.install(name, f"Icon={icon}")
    entries = desk.begin().entries()
    assert [entries[name].has_icon for name in ("surf", "a", "chat", "c")] == [1, 1, 0, 0]
    assert desk.client.call(routes.APP_ICON, AppQuery("surf")) == ("image/png", PNG)
    for name in "ab":
        assert desk.client.call(routes.APP_ICON, AppQuery(name)) == ("image/svg+xml", SVG)
    for name in ("c", "d", "chat", str(icons["b"])):
        with pytest.raises(BadInput, match="no icon"):
            desk.client.call(routes.APP_ICON, AppQuery(name))
