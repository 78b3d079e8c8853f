import pytest

from turnout.config.errors import ConfigError
from turnout.config.feeds import subscription_feeds
from turnout.config.loader import parse_config
from turnout.config.members import members_path, save_members

URL = "https://provider.test/sub?token=secret"
HOME = "nodes: {home: 'socks5://a.test:1'}\n"
ACME = f"subscriptions: {{acme: '{URL}'}}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("TURNOUT_CONFIG", str(tmp_path / "config.yaml"))
    return lambda text: parse_config(text, tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("groups: {g: {nodes: [hom]}}", "did you mean 'home'"),
        ("groups: {g: {nodes: [g]}}", "a cycle: g -> g"),
        ("groups: {home: {nodes: [home]}}", "already names a node"),
        ("groups: {direct: {nodes: [home]}}", "reserved"),
        ("groups: {g: {nodes: [home], pick: random}}", "fastest or failover"),
        ("subscriptions: {s: 'file:///secret'}", "must start with"),
        ("subscriptions: {s: 'https://a.test:0/secret'}", "valid host and port"),
        (f"subscriptions: {{s: {{url: '{URL}', via: block}}}}", "via must be"),
    ],
)
def test_mistakes_are_refused_with_their_line(load, text, cause):
    with pytest.raises(ConfigError, match=f":2: .*{cause}") as caught:
        load(HOME + text)
    assert "secret" not in str(caught.value)


def test_members_load_offline_and_damage_leaves_the_config_valid(load):
    text = HOME + ACME + "groups: {g: {nodes: [acme.b, home, acme]}}\nselected: acme.a\n"
    save_members("acme", URL, b"socks5://a.test:2#A\nsocks5://a.test:3#B")
    with pytest.raises(ValueError, match="not valid Clash YAML: line 1"):
        save_members("acme", URL, b"proxies: [")
    assert load(text).groups["g"].nodes == ("acme.b", "home", "acme.a")
    members_path("acme", URL).write_text("{")
    config = load(text)
    assert (config.selected, config.groups["g"].nodes) == ("acme.a", ("home",))
    assert "damaged" in config.subscriptions["acme"].problem
    assert "secret" not in repr(config)


@pytest.mark.parametrize(
    ("more", "via"),
    [
        ("", "direct"),
        (HOME, None),
        (HOME + "groups: {g: {nodes: [acme]}}\nselected: g", "direct"),
        (HOME + "split_tunnel: {rules: ['tcp -> acme.a']}", "tunnel"),
    ],
)
def test_a_first_download_avoids_the_subscriptions_own_nodes(load, more, via):
    [feed] = subscription_feeds(load(ACME + more))
    assert feed.cache.remote.via == via


def test_an_update_follows_the_rules_even_if_the_tunnel_is_its_own_nodes(load):
    save_members("acme", URL, b"socks5://a.test:2#A")
    [feed] = subscription_feeds(load(ACME))
    assert feed.cache.remote.via is None and "via: direct" in feed.if_unreachable


def test_a_subscriptions_via_is_read_without_case(load):
    config = load(f"subscriptions: {{s: {{url: '{URL}', via: Direct}}}}")
    assert config.subscriptions["s"].via == "direct"
