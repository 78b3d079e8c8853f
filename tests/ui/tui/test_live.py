"""The terminal UI in front of the real daemon, with real traffic in the lab."""

import shutil
import time

from msgspec.structs import replace

from tests.apps.discovery.files import entry
from tests.lab.clients import REFUSED, route_of
from tests.lab.machine import need
from tests.lab.plan import Seen
from tests.ui.tui.driving import opened, piloted
from turnout.control.messages import FlowInfo, Notice
from turnout.ui.tui.app import Heard

HOSTILE = "[red]x[/]\x1b[2J\x9b"


@piloted
async def test_ticking_an_app_changes_the_route_of_its_traffic(turnout, lab):
    site, game = lab.site(), shutil.copy(need("curl"), lab.folder / "zz-game")
    entry(lab.folder / "share", "zz-game", game)
    turnout.env["XDG_DATA_DIRS"] = str(lab.folder / "share")
    turnout.serve("gateway", mode="inclusive")

    def route(program):
        return Seen.parse(lab.host.run(program, "-sfm5", f"http://{site.v4}/").encode()).route

    assert route(game) == "direct"
    async with opened(turnout.config, turnout.state) as user:
        await user.press("4")
        await user.sees("Only ticked apps use the VPN")
        await user.press("/", *"zz-game")
        await user.press("enter")
        await user.press("space")
        await user.sees("[x] zz-game", "unsaved")
        assert route(game) == "direct"
        await user.press("s")
        await user.sees("✓")
        assert (route(game), route("curl")) == ("xray", "direct")
        await user.press("1")
        await user.sees("Apps via VPN (1)", "zz-game")

        await user.press("4", "space", "s")
        await user.sees("✓", "[ ] zz-game")
        assert route(game) == "direct"


@piloted
async def test_one_key_turns_a_flow_into_a_rule(turnout, lab):
    bank, news = lab.site("www.bank.example"), lab.site("www.news.example")
    client = turnout.serve("socks", "other.example", "keyword:bank -> tunnel")
    banking = client.connect(bank.name)
    async with opened(turnout.config, turnout.state) as user:
        await user.press("2")
        await user.sees(bank.name, "rule 2: keyword:bank -> tunnel")
        reading = client.connect(news.name)
        await user.sees(news.name)
        assert bank.name in user.cursor

        await user.press("d")
        await user.sees("Added rule 2", "ended")
        assert (route_of(banking), route_of(reading)) == (REFUSED, "xray")
        assert client.route(bank.name) == "direct" and bank.name in user.cursor
        await user.press("u")
        await user.sees("Removed rule 2")
        assert client.route(bank.name) == "xray"

        await user.press("/", *"news")
        await user.press("enter")
        await user.press("x")
        await user.sees("Closed the flow")
        assert route_of(reading) == REFUSED
        await user.press("r")
        await user.sees("Only www.news.example", "esc cancel")
        await user.press("down", "tab")
        await user.sees("✓ full:www.news.example -> block")
        await user.press("enter")
        await user.sees("Added rule 3")
        assert client.route(news.name) == REFUSED


@piloted
async def test_it_follows_the_daemon_as_it_starts_hangs_and_stops(turnout, lab, tmp_path):
    turnout.configure("a.example", nodes=[])
    async with opened(turnout.config, turnout.state) as user:
        await user.press("3")
        await user.sees("stopped", "a.example")
        turnout.start()
        await user.sees("● running")

        await user.press("m")
        turnout.configure("a.example", "by-hand.example", nodes=[])
        await user.press("y")
        await user.sees("changed elsewhere", "by-hand.example", "exclusive mode")

        # A save that can overwrite nothing of a hand edit goes through the first time.
        turnout.configure("a.example", "by-hand.example", "more.example", nodes=[])
        await user.press("a")
        await user.sees("esc cancel")
        await user.type("typed.example")
        await user.press("enter")
        await user.sees("Added rule 4", "more.example")
        turnout.config.write_text(f"# mine\n{turnout.config.read_text()}")
        await user.press("K")
        await user.sees("Moved")
        assert "# mine" in turnout.config.read_text()

        with turnout.frozen():
            await user.press("e", "y", "?")
            await user.sees("Keys of the Rules page")
            await user.press("escape")
        await user.sees("The rules are off")
        assert not turnout.status()["enabled"]

        other = tmp_path / "other.yaml"
        shutil.copy(turnout.config, other)
        turnout.stop()
        await user.sees("stopped")
        await user.press("e")
        await user.sees("next `turnout run`")
    turnout.start()
    async with opened(other, turnout.state) as user:
        await user.press("3")
        await user.sees("other file", "The rules are off")
        await user.press("m", "y")
        await user.sees("inclusive mode")
    assert (turnout.status()["enabled"], turnout.status()["mode"]) == (True, "exclusive")


@piloted
async def test_the_cursor_keeps_its_flow_among_ten_thousand_with_hostile_names(home, monkeypatch):
    first = FlowInfo(
        id=0, started=time.time(), ingress="socks", transport="tcp", client="127.0.0.1:1",
        name=None, address=None, port=443, action="tunnel", node=HOSTILE, rule=1,
        carrier="relay", sent=0, received=0, app=HOSTILE, rule_text=HOSTILE,
    )  # fmt: skip
    flows = [replace(first, id=n, name=f"n{n}.{HOSTILE}") for n in range(12_000)]
    async with home.open() as user:
        backend, open_now = user.app.session.backend, flows[:10_000]
        monkeypatch.setattr(type(backend), "is_live", property(bool, lambda *_: None), False)
        monkeypatch.setattr(backend, "read", lambda *_: list(open_now))
        await user.press("2")
        await user.sees("1 of 10,000")
        await user.press("down", "down")
        assert "n9997.[red]x[/]" in user.cursor
        open_now = flows[2000:]
        await user.sees("2,003 of 10,000")
        assert "n9997." in user.cursor

        notice = Notice(
            id=1, time=0, kind="node_down", level="error", message=HOSTILE, setting="nodes"
        )
        user.app.frame.post_message(Heard(notice))
        await user.until(lambda: str(user.app.session.message.content).startswith("[red]x[/]"))
        await user.press()
        assert user.screen.replace("\n", "").isprintable()
