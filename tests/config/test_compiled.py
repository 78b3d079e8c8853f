import pytest

from turnout.config.compiled import build_classifier, config_warnings
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.core.facts import Facts


@pytest.fixture
def configure(tmp_path):
    # One category, ADS, that holds the domain ads.example.
    (tmp_path / "sites.dat").write_bytes(b"\n\x16\n\x03ADS\x12\x0f\x08\x02\x12\x0bads.example")

    def parse(*rules, setting="mode: inclusive"):
        items = "".join(f"  - {rule}\n" for rule in rules)
        text = f"geosite: sites.dat\nsplit_tunnel:\n  {setting}\n  rules:\n{items}"
        return parse_config(text, tmp_path / "config.yaml")

    return parse


def action(config, name):
    return build_classifier(config).decide(Facts(name=name, by_name=True)).safest.action


def test_sets_are_loaded(configure):
    config = configure("geosite:ads -> block")
    assert (action(config, "x.ads.example"), action(config, "a.example")) == ("block", "direct")


def test_a_set_that_cannot_load_is_refused_at_its_rule(configure):
    with pytest.raises(ConfigError, match=r"config\.yaml:6: .*nothing"):
        build_classifier(configure("a.example", "geosite:nothing"))


def test_disabled_rules_leave_everything_to_the_tunnel(configure):
    assert action(configure("a.example -> block", setting="enabled: no"), "a.example") == "tunnel"


def test_warnings_name_their_line(configure):
    shadowed, no_node = config_warnings(configure("a.example -> block", "x.a.example"))
    assert "config.yaml:6: " in shadowed
    assert "config.yaml:6: there is no node" in no_node
    assert (
        "config.yaml:3: there is no node"
        in config_warnings(configure(setting="mode: exclusive"))[0]
    )
    assert config_warnings(configure("a.example -> block")) == []


@pytest.mark.parametrize("entry", ["work.txt", "{path: work.txt, format: plain}"])
def test_a_list_routes_and_reports_what_it_skipped(tmp_path, entry):
    (tmp_path / "work.txt").write_text("a.example\nb.example:443\n")
    text = f"lists:\n  work: {entry}\nsplit_tunnel:\n  rules: [list:work]\n"
    config = parse_config(text, tmp_path / "config.yaml")
    assert (action(config, "x.a.example"), action(config, "b.example")) == ("direct", "tunnel")
    assert "work.txt): skipped 1 entry: line 2: 'b.example:443'" in config_warnings(config)[0]

    first = build_classifier(config)
    assert build_classifier(parse_config(text, config.path), first) is first
    (tmp_path / "work.txt").write_text("b.example\nb.example:443\n")
    assert build_classifier(config, first) is not first
    assert action(config, "b.example") == "direct"


@pytest.mark.parametrize(
    ("rule", "option", "more", "is_warned"),
    [
        ("corp.internal", "", "", True),
        ("app:mail", "&dns=10.78.0.53", "", True),
        ("corp.internal", "&dns=10.77.0.53", "", False),
        ("corp.internal", "", "dns: {names: {corp.internal: [10.77.0.53]}}", False),
        ("10.77.0.0/24", "", "", False),
    ],
)
def test_a_wireguard_node_that_cannot_resolve_is_named(tmp_path, rule, option, more, is_warned):
    key = "A" * 43 + "%3D"
    link = (
        f"wireguard://{key}@192.0.2.1:1?publickey={key}&address=10.77.0.2&allowedips=10.77.0.0/24"
    )
    text = f"nodes: {{work: '{link}{option}'}}\nsplit_tunnel:\n  mode: inclusive\n  rules:\n"
    warnings = config_warnings(parse_config(f"{text}  - {rule}\n{more}", tmp_path / "config.yaml"))
    assert any(":5: no name can be resolved through work" in each for each in warnings) == is_warned
