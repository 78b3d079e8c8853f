"""The terminal UI with no daemon."""

import os
import subprocess
import sys

from tests.apps.discovery.files import entry, program
from tests.ui.tui.driving import piloted
from turnout.ui.tui.widgets import listed

SECRET = "hunter2hunter2"
LINK = f"socks5://me:{SECRET}@127.0.0.1:9"
HOSTILE = "[bold red]x[/][@click=app.quit]\x1b]0;owned\x07\x9b2J\u202e"


def install(home, name, *more):
    entry(home.folder / "share", name, program(home.folder / "bin" / name), *more)


@piloted
async def test_rules_are_added_reordered_and_removed(home):
    home.configure("example.com", "www.example.com -> block")
    async with home.open() as user:
        await user.press("3")
        await user.sees("not running", "www.example.com", "! warning")

        await user.press("a", *"10.0.0.0/99")
        await user.sees("✕", "/99")
        await user.press("backspace", "backspace", "8", "tab")
        await user.sees("✓ 10.0.0.0/8 -> block")
        await user.press("enter")
        await user.sees("Added rule 3", "In effect at the next `turnout run`")

        await user.press("K", "K", "down")
        await user.sees("Moved rule 2 to 1")
        assert home.rules() == ["10.0.0.0/8 -> block", "example.com", "www.example.com -> block"]

        await user.press("w", *"10.1.2.3")
        await user.press("enter")
        await user.sees("10.1.2.3 → ✕ block", "rule 1: 10.0.0.0/8")
        await user.press("escape")

        await user.press("end", "x", "y")
        await user.sees("Removed rule 3")
        await user.press("m", "y")
        await user.sees("inclusive mode")
        await user.press("e", "y")
        await user.sees("The rules are off")
    profile = home.load().active
    assert home.rules() == ["10.0.0.0/8 -> block", "example.com"]
    assert (profile.mode, profile.enabled) == ("inclusive", False)
    assert "# mine" in home.config.read_text()


@piloted
async def test_a_stale_write_is_refused_and_a_broken_file_is_named(home):
    home.configure("a.example", "b.example")
    async with home.open() as user:
        await user.press("3")
        await user.sees("b.example")
        await user.press("x")
        home.configure("new.example", "a.example", "b.example")
        await user.press("y")
        await user.sees("changed elsewhere", "new.example")
        assert len(home.rules()) == 3

        home.configure("a.example", "port:http")
        await user.sees("config.yaml:5:")
        await user.press("x", "K", "e", "a")
        home.configure("mended.example")
        await user.sees("mended.example")


@piloted
async def test_nodes_and_profiles_and_no_secret_is_shown(home):
    home.configure("a.example")
    async with home.open() as user:
        await user.press("5", "a")
        await user.paste(f"nonsense://{SECRET}@127.0.0.1")
        await user.press("enter")
        await user.type("spare")
        await user.press("enter")
        await user.sees("not a share link")
        assert SECRET not in user.screen
        await user.press("escape")

        for name in ("home", "spare"):
            await user.press("a")
            await user.paste(LINK)
            await user.press("enter")
            await user.type(name)
            assert SECRET not in user.screen
            await user.press("enter")
            await user.sees(f"Added node {name}")
            assert SECRET not in user.screen
        await user.press("enter")
        await user.until(lambda: "selected" in user.cursor)
        await user.press("t")
        await user.sees("0 working", "failed")
        await user.press("up", "x", "y")
        await user.sees("Removed node home")

        await user.press("6")
        await user.sees("default")
        await user.press("s", *"work")
        await user.press("enter")
        await user.sees("Saved profile work")
        await user.press("enter")
        await user.sees("Using profile work")
        await user.press("x", "y")
        await user.sees("profile work is in use")
        await user.press("up", "enter", "down", "x", "y")
        await user.sees("Deleted profile work")
    config = home.load()
    assert (list(config.nodes), config.selected, config.profiles) == (["spare"], "spare", {})


@piloted
async def test_the_picker_saves_only_when_told_and_leaves_blocks_alone(home):
    for name in ("zz-alpha", "zz-beta"):
        install(home, name, "Categories=Game;")
    install(home, "zz-blocked", "Categories=Game;")
    install(home, "zz-web", "Categories=WebBrowser;")
    home.configure("app:zz-blocked -> block")
    async with home.open() as user:
        await user.press("4")
        await user.sees("Ticked apps skip the VPN")
        await user.press("/", *"zz-")
        await user.press("enter")
        await user.press("home", "a")
        await user.sees("3 of", "Not saved yet")
        await user.press("q")
        await user.sees("Quit anyway?")
        await user.press("n")
        await user.press("n", "c", "i", "m")
        await user.sees("Only ticked apps use the VPN", "1 of", "[x] zz-web")
        assert home.rules() == ["app:zz-blocked -> block"]
        await user.press("s")
        await user.sees("✓")
        saved = home.rules()
        await user.press("space", "escape", "escape")
        await user.sees("Dropped", "1 of")
    assert home.load().active.mode == "inclusive" and home.rules() == saved
    assert saved[0] == "app:zz-blocked -> block" and len(saved) == 2 and "app:zz-web" in saved[1]


@piloted
async def test_names_stay_plain_text(home):
    install(home, "zz-evil")
    desktop = home.folder / "share/applications/zz-evil.desktop"
    desktop.write_text(desktop.read_text().replace("Name=zz-evil", f"Name={HOSTILE}"))
    home.configure(r"'regexp:[bold]x[/]'")
    async with home.open((120, 36)) as user:
        await user.press("4")
        await user.sees("[bold red]x[/][@click=app.quit]")
        assert user.screen.replace("\n", "").isprintable()
        await user.press("3")
        await user.sees("regexp:[bold]x[/]")
        await user.press("x")
        await user.sees("Remove rule 1?", "regexp:[bold]x[/]")
        await user.press("y")
        await user.sees("Removed rule 1 (regexp:[bold]x[/])")
        await user.press("a")
        await user.paste(HOSTILE)
        await user.sees("✕", r"\x1b]0;owned")
        assert user.screen.replace("\n", "").isprintable()


@piloted
async def test_every_key_is_in_sight_at_80_by_24(home):
    home.configure(*(f"host{number}.example" for number in range(100)))
    async with home.open() as user:
        for number, page in enumerate(user.app.frame.pages, 1):
            keys = [each for each in listed(page.BINDINGS) if page.check_action(each.action, ())]
            await user.press(str(number))
            await user.sees("q quit", *(f"{each.key_display} {each.description}" for each in keys))
            await user.press("?")
            await user.sees("esc close", "inactive", *(each.tooltip for each in keys))
            await user.press("escape")
        await user.press("3", "end")
        await user.sees("100 of 100")
        assert "host99.example" in user.cursor


@piloted
async def test_an_encrypted_file_is_unlocked_and_stays_encrypted(home):
    home.configure("private.example")
    command = sys.executable, "-m", "turnout", "config", "encrypt", "--passphrase"
    subprocess.run(command, env=os.environ | {"TURNOUT_PASSPHRASE": SECRET}, check=True)
    async with home.open() as user:
        await user.press("3")
        await user.sees("U unlocks it")
        await user.press("U")
        await user.sees("Passphrase")
        await user.paste(SECRET)
        await user.press("enter")
        await user.sees("private.example")
        await user.press("e", "y")
        await user.sees("The rules are off")
    assert b"private.example" not in home.config.read_bytes()
    assert not home.load().active.enabled


@piloted
async def test_a_rule_is_switched_off_edited_and_both_are_taken_back(home):
    home.configure("a.example", "b.example -> block  # why")
    before = home.config.read_text()
    async with home.open() as user:
        await user.press("3")
        await user.sees("b.example")
        await user.press("e")
        await user.sees("Ignore every rule?")
        await user.press("n", "down", "space")
        await user.sees("Switched off rule 2", "off b.example")
        assert home.rules() == ["a.example"] and home.load().active.enabled
        await user.press("space")
        await user.sees("Switched on rule 2")
        await user.press("enter")
        await user.sees("Edit rule 2")
        await user.press("home", "delete", "c", "enter")
        await user.sees("Changed rule 2")
        assert "c.example -> block  # why" in home.config.read_text()
        for change in ("Changed rule 2", "Switched on rule 2", "Switched off rule 2"):
            await user.press("z")
            await user.sees("Take back this change?", change)
            await user.press("y")
            await user.sees(f"Took back: {change}")
        await user.press("z")
        await user.sees("no change to take back")
    assert home.config.read_text() == before
