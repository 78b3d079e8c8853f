"""What is exported, refused or warned of. No engine runs here."""

import base64
import json
import random
import re
from ipaddress import ip_address, ip_network

import pytest

from tests.control.served import SAFE_DNS
from turnout.apps.model import App, Signs
from turnout.config.store import ConfigStore
from turnout.convert.exporting.export import (
    Exporting,
    Programs,
    Refused,
    UnknownPrograms,
    this_platform,
)
from turnout.core.grammar import parse_rule
from turnout.nodes.wireguard import parse_wg_quick

KEYS = [base64.b64encode(bytes([n]) * 32).decode() for n in range(1, 4)]
ENDPOINT = "203.0.113.2"


@pytest.fixture
def export(tmp_path, monkeypatch):
    """The first rule stands on line 5."""
    monkeypatch.setenv("TURNOUT_STATE", str(tmp_path / "state"))

    def run(*rules, engine="wireguard", platform="linux", mode="exclusive", more="", **node):
        node = {"allowed": "0.0.0.0/0, ::/0", "host": ENDPOINT, "interface": "", "peer": ""} | node
        (tmp_path / "office.conf").write_text(
            f"[Interface]\nPrivateKey = {KEYS[0]}\nAddress = 10.64.0.2, fd00:64::2\n"
            f"{node['interface']}\n[Peer]\nPublicKey = {KEYS[1]}\n"
            f"Endpoint = {node['host']}:51820\nAllowedIPs = {node['allowed']}\n{node['peer']}"
        )
        listed = "".join(f"    - {json.dumps(rule)}\n" for rule in rules)
        (tmp_path / "config.yaml").write_text(
            f"{SAFE_DNS}split_tunnel:\n  mode: {mode}\n  rules:\n{listed}{more}"
            "nodes: {office: office.conf, proxy: 'socks5://192.0.2.9:1080'}\n"
        )
        return Exporting(ConfigStore(tmp_path / "config.yaml").load(), engine, platform, None, list)

    return run


def allowed(exporting):
    listed = ",".join(re.findall("AllowedIPs = (.*)", exporting.render()))
    return [ip_network(each.strip()) for each in listed.split(",")]


def tunnelled(exporting, *addresses):
    networks = allowed(exporting)
    return [any(ip_address(address) in each for each in networks) for address in addresses]


def refused_lines(export, *rules, **options):
    with pytest.raises(Refused) as refusal:
        export(*rules, **options)
    found = (re.search(r"yaml:(\d+): (.+; .+)", each) for each in str(refusal.value).split("\n"))
    return {int(each[1]): each[2] for each in found}


def test_allowed_ips_keep_the_order_of_random_rules(export):
    chance = random.Random(7)
    addresses = [f"198.51.100.{last}" for last in range(256)]
    for _ in range(10):
        rules = [
            (ip_network((chance.choice(addresses), chance.randint(25, 32)), False), action)
            for action in chance.choices(["direct", "tunnel"], k=12)
        ]
        expected = [
            next((action for net, action in rules if ip_address(each) in net), "tunnel") == "tunnel"
            for each in addresses
        ]
        exporting = export(*(f"{network} -> {action}" for network, action in rules))
        assert tunnelled(exporting, *addresses) == expected


def test_private_addresses_stay_out_but_for_rules_and_the_nodes_resolver(export):
    exporting = export("10.8.0.0/16 -> office", interface="DNS = 10.64.0.1")
    assert all(tunnelled(exporting, "10.8.1.1", "10.64.0.1", "2001:db8::1", "203.0.113.3"))
    assert not any(tunnelled(exporting, "10.9.1.1", "fd00::1", "::1", "127.0.0.1", ENDPOINT))
    assert "DNS = 10.64.0.1\n" in exporting.render()


def test_a_set_of_addresses_is_flattened_and_one_with_names_is_refused(export, tmp_path):
    (tmp_path / "near.txt").write_text("198.51.100.0/24\n")
    (tmp_path / "mixed.txt").write_text("198.51.100.0/24\nbank.example\n")
    more = "lists: {near: near.txt, mixed: mixed.txt, far: {url: 'https://127.0.0.1:1/x'}}\n"
    exporting = export("list:near not 198.51.100.128/25", mode="inclusive", more=more)
    assert allowed(exporting) == [ip_network("198.51.100.0/25")]
    lines = refused_lines(export, "list:near", "list:mixed", "list:far", more=more)
    assert set(lines) == {6, 7} and "not been fetched" in lines[7]


def test_each_peer_keeps_what_its_longest_prefix_gave_it(export):
    peer = f"[Peer]\nPublicKey = {KEYS[2]}\nAllowedIPs = 10.8.128.0/17\n"
    node = parse_wg_quick(export("10.8.0.0/16", mode="inclusive", peer=peer).render())
    assert [list(map(str, p.allowed)) for p in node.peers] == [["10.8.0.0/17"], ["10.8.128.0/17"]]


def test_what_the_node_cannot_carry_is_never_sent_direct_in_silence(export):
    exporting = export(allowed="0.0.0.0/0", more="selected: office\n")
    assert {network.version for network in allowed(exporting)} == {4}
    assert any("IPv6" in each and "goes direct" in each for each in exporting.warnings())
    rules = "10.8.1.0/24 -> office", "10.0.0.0/8 -> office", "2001:db8::/32 -> office"
    assert set(refused_lines(export, *rules, mode="inclusive", allowed="10.8.0.0/16")) == {6, 7}


def test_an_endpoints_name_is_pinned_only_where_it_could_loop(export, monkeypatch):
    answer = [(2, 2, 17, "", (ENDPOINT, 0))]
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: answer)
    pinned = export(host="vpn.example")
    assert f"Endpoint = {ENDPOINT}:" in pinned.render() and tunnelled(pinned, ENDPOINT) == [False]
    assert "vpn.example:" in export(host="vpn.example", platform="ios").render()
    assert "vpn.example:" in export("10.8.0.0/16", mode="inclusive", host="vpn.example").render()


def test_every_rule_that_cannot_be_expressed_is_reported(export):
    rules = [f"bank{number}.example" for number in range(60)]
    rules += ["app:curl", "udp", "port:53", "user:0", "from:10.0.0.1", "192.0.2.1 -> block"]
    rules += ["192.0.2.2 -> proxy", "192.0.2.3 -> proxy", "192.0.2.4 -> both"]
    rules += [{"value": "192.0.2.5", "until": "2999-01-01T00:00:00Z"}]
    lines = refused_lines(
        export, *rules, "192.0.2.6", more="groups: {both: {nodes: [office, proxy]}}\n"
    )
    assert list(lines) == list(range(5, 5 + len(rules)))
    assert "temporary" in lines[4 + len(rules)] and "group" in lines[3 + len(rules)]


def test_android_takes_whole_apps_in_or_leaves_them_out(export):
    apps = "app:org.example.bank", "app:com.chat"
    text = export(*apps, "192.0.2.0/24", platform="android").render()
    assert "ExcludedApplications = org.example.bank, com.chat\n" in text and "Included" not in text
    exporting = export("private -> direct", *apps, platform="android", mode="inclusive")
    assert "IncludedApplications = org.example.bank, com.chat\n" in exporting.render()
    assert tunnelled(exporting, "198.51.100.1", "192.168.1.1") == [True, False]
    assert set(refused_lines(export, "192.0.2.1 -> tunnel", apps[0], platform="android")) == {6}
    assert set(refused_lines(export, "app:curl", "app:a.exe", platform="android")) == {5, 6}


@pytest.mark.parametrize(
    ("engine", "platform", "rule"),
    [
        ("sing-box", "ios", "app:org.example.bank"),
        ("sing-box", "android", "app:/usr/bin/curl"),
        ("sing-box", "windows", "app:/usr/bin/curl"),
        ("sing-box", "linux", "app:org.example.unknown"),
        ("sing-box", "linux", "from:02:00:00:00:00:01"),
        ("xray", "android", "app:org.example.bank"),
        ("xray", "linux", "user:0"),
    ],
)
def test_a_platform_refuses_what_would_never_match(export, engine, platform, rule):
    lines = refused_lines(export, "bank.example", rule, engine=engine, platform=platform)
    assert list(lines) == [6] and lines[6].startswith(f"{rule}: ")


def test_only_app_rules_warn_of_children(export):
    warnings = export("app:curl", "process:wget", engine="sing-box").warnings()
    assert [":5: app:curl: " in each for each in warnings if "children" in each] == [True]


def test_the_engines_own_block_and_the_switches_are_heeded(export):
    block = "  engines: {wireguard: {mode: inclusive, rules: [10.8.0.0/16]}}\n"
    assert allowed(export("bank.example", more=block)) == [ip_network("10.8.0.0/16")]
    disabled = export(
        "bank.example", "192.0.2.1", more=f"{block}  enabled: false\nkill_switch: on\n"
    )
    assert tunnelled(disabled, "192.0.2.1", "10.8.0.1") == [True, False]
    assert re.search("disabled.*kill switch is not exported", " ".join(disabled.warnings()))


def test_an_applications_id_becomes_its_programs(tmp_path):
    (tmp_path / "start").write_text("#!/bin/sh\n")
    signs = Signs(paths=(f"{tmp_path}/start", "/opt/a/main"), folders=("/opt/b/",))
    app = App(
        id="org.example.A", name="A", category="other", source="desktop", rule="", signs=signs
    )
    local = Programs(this_platform(), lambda: [app])
    variants = local.variants(parse_rule("app:org.example.A udp"))
    assert list(map(str, variants)) == ["app:/opt/a/main udp", "app:/opt/b/ udp"]
    (negated,) = local.variants(parse_rule("not app:org.example.A"))
    assert str(negated) == "not app:/opt/a/main not app:/opt/b/"
    with pytest.raises(UnknownPrograms):
        Programs("windows", lambda: [app]).variants(parse_rule("app:org.example.A"))


@pytest.mark.parametrize(
    ("rule", "platform", "version"),
    [
        ("bank.example", "linux", "26.4.25"),
        ("ads.example -> block", "linux", "26.6.1"),
        ("process:curl port:443", "linux", "26.6.22"),
        ("process:curl port:443", "macos", "26.9.9"),
    ],
)
def test_an_xray_export_demands_the_version_that_honours_it(export, rule, platform, version):
    exporting = export(rule, engine="xray", platform=platform)
    config = json.loads(exporting.render())
    assert config["version"] == {"min": version} and exporting.min_version() == version
    assert config["outbounds"][-1]["protocol"] == "block"  # unknown where `version` is unknown


def test_sing_box_has_a_version_and_tags_and_wireguard_has_none(export):
    sentence = export("bank.example", engine="sing-box").requirement()
    assert "sing-box 1.12.0 or later, built with with_gvisor, with_wireguard" in sentence
    assert export("192.0.2.0/24").requirement() is None


@pytest.mark.skipif(this_platform() != "linux", reason="the stand-in is a shell script")
@pytest.mark.parametrize(("version", "is_named"), [("25.12.8", True), ("26.6.22", False)])
def test_an_installed_xray_that_is_too_old_is_named(
    export, tmp_path, monkeypatch, version, is_named
):
    (tmp_path / "xray").write_text(f"#!/bin/sh\necho Xray {version}\n")
    (tmp_path / "xray").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    warnings = " ".join(export("process:curl", engine="xray").warnings())
    assert (f"Xray {version} on PATH is too old" in warnings) == is_named
