import base64

import pytest

from tests.convert.importing.originals import imported
from turnout.config.errors import ConfigError
from turnout.nodes.links import parse_link

ID = "5783a3e7-e373-51cd-8642-c83782b807c5"
KEY = base64.b64encode(bytes(range(32))).decode()
PUBLIC = KEY.rstrip("=")
CLASH = """
mixed-port: 7890
proxies:
  - {name: "🇩🇪 one", type: trojan, server: one.test, port: 443, password: 0123}
  - {name: two, type: socks5, server: 127.0.0.1, port: 9}
proxy-providers:
  paid: {type: http, url: "http://127.0.0.1:9/token", path: /written/by/clash}
proxy-groups:
  - {name: main, type: select, proxies: [auto, two, DIRECT]}
  - {name: auto, type: url-test, proxies: ["🇩🇪 one", two]}
  - {name: spare, type: fallback, proxies: [two], use: [paid]}
  - {name: ads, type: select, proxies: [REJECT, DIRECT]}
rule-providers:
  own: {type: inline, behavior: domain, payload: [+.a.test, b.test, .c.test]}
dns: {enable: true, nameserver: ["127.0.0.1:9"], nameserver-policy: {+.corp.test: 127.0.0.2}}
rules:
  - DOMAIN,Exact.test,ads
  - RULE-SET,own,spare
  - IP-CIDR,192.0.2.1/24,DIRECT,no-resolve
  - AND,((NETWORK,UDP),(NOT,((DST-PORT,53/123))),(OR,((DOMAIN-KEYWORD,x),(UID,7)))),REJECT
  - PROCESS-NAME,My Game.exe,main
  - IP-CIDR6,2001:db8::/32,two
  - IP-CIDR,10.0.0.0/8,DIRECT,no-resolve
  - MATCH,main
  - DOMAIN,late.test,DIRECT
"""


def rules(config):
    return [rule.text for rule in config.active.rules]


def test_clash(tmp_path):
    config, found = imported(tmp_path, CLASH)
    assert not found.unsupported
    assert rules(config) == [
        "full:exact.test -> ads",
        "a.test -> spare",
        "full:b.test -> spare",
        "sub:c.test -> spare",
        "192.0.2.0/24 no-resolve -> direct",
        "keyword:x not port:53,123 udp -> block",
        "user:7 not port:53,123 udp -> block",
        'process:"My Game.exe" -> main',
        "2001:db8::/32 -> two",
        "10.0.0.0/8 -> direct",
        "private -> tunnel",
    ]
    assert (config.active.mode, config.selected) == ("exclusive", "main")
    assert config.groups["main"].listed == ("auto", "two", "direct")
    assert config.nodes["one"].password == "0123"
    assert config.groups["spare"].pick == "failover"
    assert config.groups["spare"].listed == ("two", *config.subscriptions)
    assert config.dns.names["corp.test"][0].host == "127.0.0.2"
    assert "/written" not in config.path.read_text()


GROUPS = """
proxies:
  - {name: 🇺🇸 trial, type: socks5, server: a.test, port: 1}
  - {name: exit, type: socks5, server: b.test, port: 1, dialer-proxy: all}
  - {name: old, type: snell, server: c.test, port: 1}
  - {name: corp, type: direct, interface-name: tun7}
proxy-providers:
  paid:
    {type: http, url: "https://p.test/t", interval: 3600, proxy: DIRECT, exclude-filter: expire,
     header: {User-Agent: [mihomo], X-Key: [k]}}
  spare: {type: http, url: 订阅链接}
proxy-groups:
  - {name: 🚀 Main, type: select, proxies: [DIRECT, US, old], default-selected: US}
  - {name: US, type: url-test, proxies: [DIRECT], include-all: true, filter: 🇺🇸,
     interval: 300, tolerance: 20, url: "http://c.test/204"}
  - {name: all, type: load-balance, proxies: [exit, 🇺🇸 trial]}
  - {name: hops, type: relay, proxies: [US, 🇺🇸 trial]}
  - {name: maybe, type: select, proxies: [PASS, REJECT]}
geox-url: {geosite: "https://g.test/site.dat"}
hosts: {+.lan.test: 10.0.0.7, alias.test: other.test}
dns:
  enable: true
  respect-rules: true
  nameserver: ["https://far.test/dns-query", "192.0.2.9#DIRECT"]
  nameserver-policy: {"geosite:cn,private": 192.0.2.1, "rule-set:own": [192.0.2.2, "quic://q.test"]}
rule-providers:
  own: {type: http, behavior: domain, url: "https://l.test/own", interval: 7200, proxy: US}
sub-rules:
  inner: ["DST-PORT,25,REJECT"]
rules:
  - DOMAIN,passed.test,maybe
  - PROCESS-NAME,Telegram,hops
  - SUB-RULE,(NETWORK,tcp),inner
  - IP-ASN,64496,corp
  - SRC-PORT,5000-5100,exit
  - GEOIP,telegram,US
  - MATCH,🚀 Main
"""


def test_clash_groups_chains_and_settings(tmp_path):
    config, found = imported(tmp_path, GROUPS)
    assert not found.unsupported
    assert rules(config)[:-1] == [
        "process:(?i)Telegram -> hops",
        "port:25 tcp -> block",
        "asn:64496 -> corp",
        "source-port:5000-5100 -> exit",
        "geoip:telegram -> US",
    ]
    main, region, paid = config.groups["Main"], config.groups["US"], config.subscriptions["paid"]
    assert (main.title, main.pick, main.chosen) == ("🚀 Main", "manual", "US")
    assert (region.members, region.listed) == (("trial",), ("trial", "paid"))
    assert (region.every, region.tolerance, region.url) == (300, 0.02, "http://c.test/204")
    assert (config.groups["all"].pick, config.groups["all"].listed) == ("balance", ("trial",))
    assert config.vias == {"exit": "all", config.groups["hops"].chosen: "US"}
    assert config.nodes[config.groups["corp"].chosen] == parse_link("interface:tun7")
    assert (paid.every, paid.via, paid.user_agent) == (3600, "direct", "mihomo")
    assert (paid.headers, paid.exclude) == ({"X-Key": "k"}, "(?-i:expire)")
    assert config.geosite.url == "https://g.test/site.dat"
    assert "MetaCubeX" in config.geoip.url
    ((name, own),) = config.lists.items()
    assert (own.source.every, own.source.via) == (7200, "US")
    dns = config.dns
    assert (dns.tunnel[0].host, dns.direct[0].host, dns.ipv6) == ("far.test", "192.0.2.9", False)
    assert [each.reference for each in dns.sets] == [
        "geosite:cn",
        "geosite:private",
        f"list:{name}",
    ]
    assert dns.hosts == {"*.lan.test": ("10.0.0.7",), "lan.test": ("10.0.0.7",)}
    notes = "\n".join(map(": ".join, found.notes))
    for lost in ("(old): left out", "spare: left out: its URL is a placeholder", "alias.test"):
        assert lost in notes
    assert "(US): leaves out direct" in notes


def test_thousands_of_dns_entries_join_those_that_are_there(tmp_path):
    (tmp_path / "config.yaml").write_text("dns:\n  hosts: {h0.test: 10.0.0.9}\n")
    hosts = {f"h{n}.test": "10.0.0.1" for n in range(2000)}
    dns = {"enable": True, "nameserver-policy": hosts}
    config, _ = imported(tmp_path, {"rules": [], "hosts": hosts, "dns": dns})
    assert len(config.dns.hosts) == len(config.dns.names) == 2000
    assert config.dns.hosts["h0.test"] == ("10.0.0.9",)


def test_a_lost_choice_is_never_replaced_by_direct(tmp_path):
    outbounds = [
        {"type": "selector", "tag": "pick", "outbounds": ["lost", "d"]},
        {"type": "tor", "tag": "lost"},
        {"type": "direct", "tag": "d"},
    ]
    config, found = imported(tmp_path, {"outbounds": outbounds})
    assert (config.groups["pick"].chosen, found.is_default_lost) == ("block", True)
    assert found.unsupported[0].place == "outbounds[1] (lost)"


def test_v2rayn_makes_a_rule_of_each_field(tmp_path):
    written = [
        {"outboundTag": "direct", "domain": ["#note", "domain:a.test"], "ip": ["192.0.2.0/24"]},
        {"outboundTag": "block", "port": "25", "enabled": False},
        {"outboundTag": "proxy", "protocol": ["quic"], "remarks": "x", "domain": []},
        {"outboundTag": "direct", "port": "0-65535"},
    ]
    config, found = imported(tmp_path, written)
    assert not found.unsupported
    assert config.active.mode == "inclusive"
    assert rules(config) == [
        "a.test -> direct",
        "192.0.2.0/24 no-resolve -> direct",
        "protocol:quic -> tunnel",
    ]


@pytest.mark.parametrize(("more", "is_stock"), [("", True), ("; touch x", False)])
def test_the_stock_kill_switch_of_wg_quick_becomes_ours(tmp_path, more, is_stock):
    rule = "OUTPUT ! -o %i -m mark ! --mark $(wg show %i fwmark) -m addrtype ! --dst-type LOCAL"
    config, found = imported(
        tmp_path,
        f"[Interface]\nPrivateKey={KEY}\nAddress=10.8.0.2/24\n"
        f"PostUp = iptables -I {rule} -j REJECT && ip6tables  -I {rule} -j REJECT{more}\n"
        f"[Peer]\nPublicKey={KEY}\nEndpoint=127.0.0.1:9\nAllowedIPs=0.0.0.0/0\n",
    )
    assert (config.kill_switch == "on", not found.unsupported) == (is_stock, is_stock)


def test_nodes_equal_their_links(tmp_path):
    user = {"id": ID, "flow": "xtls-rprx-vision", "encryption": "none"}
    reality = {"serverName": "s.test", "publicKey": PUBLIC, "shortId": "ab"}
    xray = {
        "protocol": "vless",
        "settings": {"vnext": [{"address": "n.test", "port": 443, "users": [user]}]},
        "streamSettings": {"security": "reality", "realitySettings": reality},
    }
    ws = {"type": "ws", "path": "/a b", "headers": {"Host": "h.test"}}
    server = {"server": "n.test", "server_port": 443, "password": "p@:/", "tls": {"enabled": True}}
    secret = "p%40%3A%2F@n.test:443"
    for number, (outbound, link) in enumerate(
        [
            (xray, f"vless://{ID}@n.test:443?pbk={PUBLIC}&sid=ab&sni=s.test&flow=xtls-rprx-vision"),
            (
                server | {"type": "trojan", "transport": ws},
                f"trojan://{secret}?type=ws&path=/a%20b&host=h.test",
            ),
            (server | {"type": "hysteria2"}, f"hy2://{secret}"),
            (server | {"type": "tuic", "uuid": ID}, f"tuic://{ID}:{secret}"),
            (
                server | {"type": "shadowsocks", "method": "aes-128-gcm"},
                f"ss://aes-128-gcm:{secret}",
            ),
        ]
    ):
        config, found = imported(tmp_path / str(number), {"outbounds": [outbound]})
        assert list(config.nodes.values()) == [parse_link(link)], found.unsupported


def test_skipping_never_widens_and_never_goes_direct(tmp_path):
    written = [
        {"domain": "a.test", "protocol": "rdp", "outbound": "d"},
        {"domain": "b.test", "wifi_ssid": "home", "invert": True, "port": 1, "outbound": "d"},
        {"domain": "c.test", "outbound": "tor"},
    ]
    outbounds = [{"type": "direct", "tag": "d"}, {"type": "tor", "tag": "tor"}]
    config, found = imported(tmp_path, {"outbounds": outbounds, "route": {"rules": written}})
    assert rules(config) == [
        "not full:b.test -> direct",
        "not port:1 -> direct",
        "full:c.test -> block",
    ]
    assert {"outbounds[1] (tor)", "route.rules[0].protocol", "route.rules[1].wifi_ssid"} < {
        remark.place for remark in found.unsupported
    }


@pytest.mark.parametrize(
    "document",
    [
        "rules: ['SRC-IP-CIDR,tv,REJECT']",
        {"route": {"rules": [{"source_ip_cidr": "tv", "action": "reject"}]}},
        {"outbounds": [{"protocol": "freedom", "tag": "d"}]}
        | {"routing": {"rules": [{"source": ["tv"], "outboundTag": "d"}]}},
    ],
    ids=["clash", "sing-box", "xray"],
)
def test_a_source_that_is_no_address_is_not_taken_for_a_device(tmp_path, document):
    config, found = imported(tmp_path, document)
    assert found.unsupported and not any("from:" in rule for rule in rules(config))


def test_a_header_that_cannot_be_sent_is_left_out_with_a_note(tmp_path):
    header = {"Accept-Encoding": ["gzip"], "a b": ["c"], "User-Agent": [""], "X-Key": ["secr\xe9t"]}
    provider = {"type": "http", "url": "https://p.test/s", "header": header | {"X-Id": ["1"]}}
    config, found = imported(tmp_path, {"proxy-providers": {"p": provider}})
    assert config.subscriptions["p"].headers == {"X-Id": "1"}
    notes = [remark.reason for remark in found.notes if remark.place.endswith("header")]
    assert len(notes) == len(header) and "secr" not in "".join(notes)


def test_an_endless_interval_spoils_only_its_own_part(tmp_path):
    provider = {
        "type": "http",
        "behavior": "domain",
        "url": "https://l.test",
        "interval": "9" * 400,
    }
    written = ["RULE-SET,far,REJECT", "DOMAIN,a.test,REJECT"]
    config, found = imported(tmp_path, {"rule-providers": {"far": provider}, "rules": written})
    assert rules(config) == ["full:a.test -> block"] and found.unsupported


def test_products_are_bounded(tmp_path):
    many = {"process": [f"p{n}" for n in range(99)], "source": [f"10.0.0.{n}" for n in range(99)]}
    routing = {"rules": [many | {"outboundTag": "d"}]}
    config, found = imported(
        tmp_path, {"outbounds": [{"protocol": "freedom", "tag": "d"}], "routing": routing}
    )
    assert not rules(config)
    assert "more than 2048" in found.unsupported[0].reason


@pytest.mark.parametrize(
    ("allowed", "mode", "expected"),
    [
        ("10.8.0.1/16, 192.0.2.0/24", "inclusive", ["10.8.0.0/16", "192.0.2.0/24"]),
        ("0.0.0.0/0, ::/0", "exclusive", []),
        ("0.0.0.0/0", "exclusive", ["::/0 no-resolve"]),
    ],
)
def test_wg_quick(tmp_path, allowed, mode, expected):
    config, found = imported(
        tmp_path,
        f"[Interface]\nPrivateKey={KEY}\nAddress=10.8.0.2/24\nPostUp=touch x\nListenPort=5\n"
        f"[Peer]\nPublicKey={KEY}\nEndpoint=127.0.0.1:9\nAllowedIPs={allowed}\n",
    )
    assert config.active.mode == mode
    assert [rule.condition_text for rule in config.active.rules] == expected
    assert [remark.place for remark in found.unsupported] == ["line 4 (PostUp)"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n/* a\nb */ "outbounds": [secret]}', "original:3: not valid JSON"),
        ("proxies:\n  - {password: 'secret\n", "not valid YAML"),
        ("<!doctype html>", "HTML page"),
        ("", "is empty"),
        ("payload: [a.test]", "rule list"),
        ("[" * 100_000, "nested"),
        ("rules: " + "[" * 1000, "nest"),
        (
            "a: &a0 [1]\n" + "".join(f"k{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "values",
        ),
        ('{"routing": 3}', "routing must be a mapping"),
    ],
    ids=range(9),
)
def test_bad_files_name_the_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        imported(tmp_path, text)
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")
