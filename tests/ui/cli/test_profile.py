import shlex
import sys

import pytest

NODES = "nodes: {home: 'socks5://me:hunter2@127.0.0.1:9'}\n"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="desktop entries")


@pytest.fixture
def installed(cli):
    folder = cli.folder / "share" / "applications"
    folder.mkdir(parents=True)
    for name, categories in (("fox", "Network;WebBrowser"), ("chess", "Game"), ("go", "Game")):
        program = cli.folder / f"{name}-bin"
        program.touch(0o755)
        (folder / f"org.{name}.desktop").write_text(
            f"[Desktop Entry]\nType=Application\nName={name}\nExec={program}\n"
            f"Categories={categories};\n"
        )
    cli.env |= dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_DATA_DIRS"), str(folder.parent))


def ours(rules):
    """The machine may have apps of its own."""
    return [rule for rule in rules if rule.startswith(("app:org.fox", "app:org.ch", "app:org.go"))]


def test_profiles_are_saved_switched_and_shared_through_a_daemon(cli):
    cli.configure("a.example -> home", more=NODES)
    with cli.daemon() as daemon:
        cli("profile", "save", "trip")
        assert "in effect now" in cli("profile", "use", "trip").stdout
        cli("st", "add", "b.example")
        assert cli("st", "add", "b.example").stdout.startswith("No change to")
        assert (daemon.config.profile, len(daemon.config.active.rules)) == ("trip", 2)
        listed = [(p["name"], p["active"], p["rules"]) for p in cli.json("profile", "list")]
        assert listed == [("default", False, 1), ("trip", True, 2)]
        plain = cli("profile", "export").stdout
        assert "hunter2" not in plain
        cli("profile", "import", "-", "--as", "copy", "--map", "home=block", stdin=plain)
        assert daemon.config.profiles["copy"].rules[0].text == "a.example -> block"
        assert "--force" in cli("profile", "import", "-", "--as=copy", stdin=plain, status=2).stderr
        cli("profile", "save", "default", "--force")
        cli("profile", "use", "default")
        cli("profile", "delete", "trip")
    assert (cli.rules(), list(cli.load().profiles)) == (
        ["a.example -> home", "b.example"],
        ["copy"],
    )


def test_secrets_travel_only_when_asked_and_in_a_private_file(cli):
    cli.configure("a.example -> home", more=NODES)
    cli("profile", "export", "--with-nodes", "-o", "one.yaml")
    cli("profile", "export", "-o", "one.yaml", status=2)
    cli.shell("profile export --with-nodes > two.yaml")
    for file in (cli.folder / "one.yaml", cli.folder / "two.yaml"):
        assert ("hunter2" in file.read_text(), file.stat().st_mode & 0o777) == (True, 0o600)
    cli.configure()
    assert "one.yaml:7" in cli("profile", "import", "one.yaml", "--as", "x", status=2).stderr
    cli("profile", "import", "one.yaml", "--as", "x", "--with-nodes")
    assert (list(cli.load().nodes), cli.load().profile) == (["home"], None)


@linux_only
def test_categories_and_presets_route_installed_apps(cli, installed):
    cli.configure(more=NODES)
    cli("st", "add", "--category", "game", "--via", "direct")
    assert ours(cli.rules()) == ["app:org.chess -> direct", "app:org.go -> direct"]
    cli("st", "add", "--category", "Games", "--via", "home")
    assert ours(cli.rules()) == [f"app:org.{name} not private -> home" for name in ("chess", "go")]
    cli("profile", "preset", "Privacy")
    assert (cli.load().profile, cli.load().active.mode) == ("privacy", "inclusive")
    assert ours(cli.rules()) == ["app:org.fox not private -> tunnel"]
    cli("profile", "save-preset", "fun", "game,browser")
    cli("profile", "preset", "fun")
    assert len(ours(cli.rules())) == 3
    assert "did you mean 'game'" in cli("st", "add", "--category", "gmae", status=2).stderr


@linux_only
def test_suggestions_wait_to_be_asked_and_keep_their_numbers(cli, installed):
    before = cli.config.read_text()
    found = {each["rule"]: each for each in cli.json("suggest")}
    chess, go = found["app:org.chess -> direct"], found["app:org.go -> direct"]
    assert cli.config.read_text() == before
    cli(*shlex.split(chess["command"])[1:])
    assert "no longer" in cli("suggest", "--apply", str(chess["number"]), status=2).stderr
    cli("suggest", "--apply", str(go["number"]))
    assert cli.rules() == [chess["rule"], go["rule"]]
    cli("history", "wipe")
    assert not (cli.folder / "state" / "suggested.json").exists()


def test_a_temporary_rule_shows_its_time_and_bad_words_are_named(cli):
    cli("st", "add", "a.example", "--for", "2d12h30m")
    assert "a.example  2d12h left" in cli("st", "list").stdout
    assert "not a length of time" in cli("st", "add", "a.example", "--for", "5", status=2).stderr
    assert cli("st", "mode", "bogus", status=2).stderr.startswith("error: 'bogus' is not a mode")
