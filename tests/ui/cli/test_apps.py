import pytest

from tests.apps.discovery.files import entry, write


@pytest.fixture(autouse=True)
def installed(cli):
    share = cli.folder / "share"
    cli.env |= {"XDG_DATA_DIRS": str(share), "XDG_DATA_HOME": str(cli.folder / "mine")}
    entry(share, "org.x.Surf", "/srv/surf", "Categories=WebBrowser;", "Name=Surf\x1b[2J")
    entry(share, "org.x.Agent", "/srv/agent", "NoDisplay=true")
    write(share / "applications/bad.desktop", "nonsense")


def test_listing(cli):
    cli.configure("app:surf -> block")
    shown = cli("apps", "ORG.X")
    assert "app:surf -> block" in shown.stdout
    assert "Agent" not in shown.stdout
    assert "bad.desktop:1" in shown.stderr
    assert len(cli.json("apps", "org.x", "--all", "--refresh")) == 2
    (app,) = cli.json("apps", "org.x", "--all", "--category", "browser")
    assert {"id", "name", "category", "icon", "version", "last_used", "running"} <= app.keys()
    assert app["current_rule"]["action"] == "block"
    assert cli.json("apps", "org.x", "--running") == []
    assert "browser" in cli("apps", "--category", "toys", status=2).stderr


def test_rules_for_gone_apps_are_flagged_and_pruned(cli):
    kept = ["app:org.x.Surf", "bank.example", "not app:org.x.Gone -> block"]
    cli.configure("app:org.x.Gone udp", *kept)
    assert "config.yaml:4: rule 1: app:org.x.Gone is not installed" in cli("check").stderr
    assert "apps prune" in cli("st", "list").stderr
    assert "not installed" in cli("st", "add", "process:/srv/gone", "--before", "1").stderr
    assert cli("apps", "prune", "--dry-run").stdout.count("Would remove") == 2
    assert len(cli.rules()) == 5
    cli("apps", "prune")
    assert cli.rules() == kept
