import pytest


def test_edits_without_a_daemon(cli):
    assert str(cli.config) in cli("st", "add", "example.com", "udp", "--via", "block").stdout
    cli("split-tunnel", "add", "b.example", "->", "tunnel", "--before", "1")
    cli("st", "add", "https://C.example./page")
    cli("st", "move", "c.example", "1")
    assert cli.rules() == ["c.example", "b.example -> tunnel", "example.com udp -> block"]
    cli("st", "remove", "2")
    cli("st", "mode", "Inclusive")
    cli("st", "disable")
    listing = cli.json("st", "list")
    assert (listing["mode"], listing["enabled"]) == ("inclusive", False)
    assert [rule["action"] for rule in listing["rules"]] == ["tunnel", "block"]
    cli("st", "enable")
    cli("st", "clear")
    assert cli.load().active.enabled
    assert cli.rules() == []
    assert "# mine" in cli.config.read_text()


@pytest.mark.parametrize("rule", ["10.0.0.0/33", "list:absent", "a.example -> nowhere", "\udcff"])
def test_a_bad_rule_changes_nothing(cli, rule):
    before = cli.config.read_bytes()
    assert "error: " in cli("st", "add", rule, status=2).stderr
    assert cli.config.read_bytes() == before


@pytest.mark.parametrize("typed", ["a.example -> block", "a.example->block"])
def test_an_unquoted_arrow_is_explained(cli, typed):
    complaint = cli.shell(f"st add {typed}", status=2).stderr
    assert "'a.example -> block'" in complaint
    assert "--via block" in complaint
    assert "file `block`" in complaint
    assert cli.rules() == []


def test_an_expanded_star_is_noticed(cli):
    for name in ("a.example.com", "b.example.com"):
        (cli.folder / name).touch()
    assert "expanded a `*`" in cli.shell("st add *.example.com", status=2).stderr
    assert cli.rules() == []
    assert "also a file" in cli.shell("st add a.example.*").stderr


def test_the_daemon_makes_edits_to_its_own_file_only(cli):
    (cli.folder / "link.yaml").symlink_to(cli.config)
    with cli.daemon() as daemon:
        assert "Ended 2 flows" in cli("st", "add", "a.example", "--config", "link.yaml").stdout
        other = cli("st", "add", "b.example", "--config", "other.yaml")
    assert len(daemon.requests) == 1
    assert cli.rules() == ["a.example"]
    assert "the running daemon uses" in other.stderr
    assert "b.example" in (cli.folder / "other.yaml").read_text()
