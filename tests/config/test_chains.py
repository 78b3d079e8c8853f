import pytest

from tests.config.test_sharing import WG_QUICK, edit, parse
from turnout.config import edits, sharing
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.redaction import Redacted, accept_edit

HOME = "nodes:\n  home: 'socks5://a.test:1'\n"
LINK = "socks5://me:hunter2@b.test:1"


def node(name, via):
    return f"  {name}: {{link: '{LINK}', via: {via}}}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (node("a", "hom"), "did you mean 'home'"),
        (node("a", "block"), "no node or group"),
        (node("a", "a"), "a -> a"),
        (
            node("a", "g") + node("b", "a") + "groups: {g: [home, b]}",
            "a -> g -> b -> a|b -> a -> g",
        ),
        ("  a: {via: home}", "needs a `link`"),
        ("  a: {link: 'interface:tun0', via: home}", "another program"),
        ("".join(node(f"n{n}", f"n{n - 1}" if n else "home") for n in range(9)), "more than 8"),
    ],
)
def test_mistakes_are_refused(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        parse_config(HOME + text, tmp_path / "config.yaml")
    assert "hunter2" not in str(caught.value)


def test_a_chain_is_added_shared_and_removed_from_its_end(tmp_path):
    (path := tmp_path / "config.yaml").write_text(HOME)
    assert edit(path, edits.AddNode("in", wg_quick=WG_QUICK, via="home")).vias == {"in": "home"}
    [copy] = tmp_path.rglob("*.conf")
    data = sharing.export_data("trip", edits.ProfileContents(), sharing.node_secrets(path, ["in"]))
    assert parse(sharing.export_text(data), with_nodes=True).nodes == [
        edits.AddNode("in", wg_quick=WG_QUICK, via="home"),
        edits.AddNode("home", "socks5://a.test:1"),
    ]
    with pytest.raises(ConfigError, match="already a node"):
        edit(path, edits.AddNode("in", wg_quick=WG_QUICK))
    with pytest.raises(ConfigError, match="in is reached through node home"):
        edit(path, edits.RemoveNode("home"))
    assert not edit(path, edits.RemoveNode("in"), edits.RemoveNode("home")).nodes
    assert not copy.exists()


def test_an_editor_who_sees_no_secret_cannot_send_one_through_a_new_front(tmp_path):
    text, path = HOME + node("a", "home"), tmp_path / "config.yaml"
    running, shown = parse_config(text, path), Redacted(text, path).text
    assert "hunter2" not in shown and "via: home" in shown
    assert accept_edit(shown, text, running)[0] == text
    rerouted = shown.replace("via: home", "via: own") + "  own: socks5://c.test:1\n"
    with pytest.raises(ConfigError, match="could read its password"):
        accept_edit(rerouted, text, running)
    with pytest.raises(ConfigError, match="only root may name a new file"):
        accept_edit(shown + "  b: {link: other.conf, via: home}\n", text, running)


def test_a_pattern_decides_whether_a_front_group_is_a_cycle(tmp_path):
    text = HOME + node("a", "g") + "groups: {g: {nodes: [home, a], match: '%s'}}"
    assert parse_config(text % "home", tmp_path / "config.yaml").vias == {"a": "g"}
    with pytest.raises(ConfigError, match="a -> g -> a"):
        parse_config(text % "home|a", tmp_path / "config.yaml")
