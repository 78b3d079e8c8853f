"""Fixed answers, servers by set and the IPv6 switch."""

from pathlib import Path

import pytest
from dns.rcode import NOERROR, NXDOMAIN

from tests.dns.mocks import values
from turnout.config import edits
from turnout.config.compiled import config_warnings
from turnout.config.editor import Editor
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.model import DnsServer, SetServers
from turnout.config.redaction import Redacted
from turnout.core.protocols import NameRoute, Refused
from turnout.core.sets import RuleSet

HOSTS = {
    "*.a.example": ("::1", "192.0.2.7"),
    "*.b.a.example": ("192.0.2.8",),
    "c.b.a.example": ("2001:db8::9",),
}
TUNNELLED = NameRoute("home", claimed=False)


async def test_fixed_answers_need_no_server_or_node(world):
    world.configure(hosts=HOSTS)
    world.default, world.rules["ad.a.example"] = "tunnel", "block"
    for name, kind, expected in [
        ("X.y.a.example", "A", ["192.0.2.7"]),
        ("b.a.example", "AAAA", ["::1"]),
        ("b.a.example", "ANY", ["192.0.2.7", "::1"]),
        ("x.b.a.example", "A", ["192.0.2.8"]),
        ("c.b.a.example", "A", []),
        ("b.a.example", "HTTPS", []),
        ("b.a.example", "MX", []),
    ]:
        reply = await world.ask(name, kind)
        assert (reply.rcode(), values(reply)) == (NOERROR, expected)
    assert (await world.ask("ad.a.example")).rcode() == NXDOMAIN
    assert await world.resolver.addresses("b.a.example", TUNNELLED) == ["192.0.2.7", "::1"]
    assert await world.resolver.bootstrap("x.b.a.example") == ["192.0.2.8"]
    assert not any(upstream.names for upstream in world.upstreams)
    world.default = "home"
    assert values(await world.ask("a.example")) == [world.tunnel.address]


async def test_ipv6_can_be_turned_off(world):
    world.direct.answers["d.example", "AAAA"] = ["d.example. 60 AAAA 2001:db8::1"]
    world.direct.answers["d.example", "HTTPS"] = ["d.example. 60 HTTPS 1 . ipv6hint=2001:db8::1"]
    assert values(await world.ask("d.example", "AAAA")) == ["2001:db8::1"]
    assert "ipv6hint" in values(await world.ask("d.example", "HTTPS"))[0]
    world.configure(hosts=HOSTS, ipv6=False)
    direct = NameRoute("direct", claimed=False)
    for name in ("d.example", "b.a.example", "localhost"):
        reply = await world.ask(name, "AAAA")
        assert (reply.rcode(), values(reply)) == (NOERROR, [])
        assert [":" in each for each in await world.resolver.addresses(name, direct)] == [False]
    assert values(await world.ask("d.example", "HTTPS")) == ["1 ."]
    with pytest.raises(Refused, match="has no address"):
        await world.resolver.addresses("c.b.a.example", direct)


async def test_a_suffix_comes_first_and_then_the_first_set_that_has_arrived(world):
    def udp(host):
        return (DnsServer("udp", host),)

    servers = {
        "list:late": udp("192.0.2.50"),
        "geosite:near": (DnsServer("system"), *udp("10.0.0.53")),
        "list:work": udp("10.0.0.54"),
        "geosite:all": udp("192.0.2.55"),
    }
    sets = {
        "list:late": None,
        "geosite:near": RuleSet([("suffix", "near.example")]),
        "list:work": RuleSet(
            [("suffix", "work.example")], exceptions=RuleSet([("full", "www.work.example")])
        ),
        "geosite:all": RuleSet([("suffix", "example")]),
    }
    listed = tuple(SetServers(*each) for each in servers.items())
    settings = world.settings(names={"x.work.example": udp("192.0.2.56")}, sets=listed)
    world.resolver.configure(settings, sets=sets)
    describe = world.resolver.describe
    assert describe("x.work.example", TUNNELLED).startswith("192.0.2.56 through home")
    direct = NameRoute("direct", claimed=True)
    assert describe("work.example", direct) == "10.0.0.54 directly (list:work in dns.names)"
    assert describe("work.example", NameRoute("home", True)).startswith("10.0.0.54 through home")
    for name in ("work.example", "www.work.example", "near.example"):
        assert describe(name, TUNNELLED).startswith("192.0.2.55 through home")
    assert "10.0.0.53 directly" in describe("near.example", NameRoute("direct", True))
    assert "dns.tunnel" in describe("other.org", TUNNELLED)
    world.resolver.configure(settings, sets=sets | {"list:late": sets["geosite:all"]})
    assert describe("work.example", TUNNELLED).startswith("192.0.2.50 through home")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hosts: {a.example: b.example}", "must be an IP address"),
        ("hosts: {a.example: []}", "needs from 1 to 64 addresses"),
        ("hosts: {'a*.example': 192.0.2.1}", "is not a name or"),
        ("hosts: {a.example: 192.0.2.1, A.example.: 192.0.2.2}", "twice"),
        ("names: {'geoip:cn': 192.0.2.1}", "geosite:NAME or list:NAME"),
        ("names: {'list:work': 192.0.2.1}", "no list named 'work'"),
        ("sets: []", "unknown key"),
    ],
)
def test_bad_settings_are_refused(text, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_config(f"dns: {{{text}}}", Path("config.yaml"))


def test_an_offer_fills_only_what_the_file_leaves_open(tmp_path):
    text = "lists: {work: w.txt}\ndns:\n  hosts: {A.example: 192.0.2.1}\n"
    editor = Editor(text, tmp_path / "config.yaml")
    hosts = {"a.example": ["192.0.2.2"], "*.test": ["::1"]}
    names = {"geosite:cn": ["192.0.2.53"], "list:work": ["10.0.0.53"]}
    editor.apply(edits.OfferDns(names=names, hosts=hosts, ipv6=False))
    settings = parse_config(editor.text, tmp_path / "config.yaml").dns
    assert settings.hosts == {"a.example": ("192.0.2.1",), "*.test": ("::1",)}
    assert ([each.reference for each in settings.sets], settings.ipv6) == ([*names], False)
    assert Redacted(editor.text, tmp_path / "config.yaml").text == editor.text
    with pytest.raises(ConfigError, match=r"dns\.names uses list work"):
        editor.apply(edits.RemoveList("work"))


@pytest.mark.parametrize(("rules", "warns"), [("", True), ("'list:work -> direct'", False)])
def test_a_private_server_that_is_passed_over_is_warned_of(rules, warns, tmp_path):
    (tmp_path / "w.txt").write_text("work.example\n")
    text = "lists: {work: w.txt}\ndns: {names: {'list:work': 10.0.0.53}}\n"
    text += f"split_tunnel: {{mode: exclusive, rules: [{rules}]}}\n"
    warnings = config_warnings(parse_config(text, tmp_path / "config.yaml"))
    assert any("is not asked" in each for each in warnings) == warns
