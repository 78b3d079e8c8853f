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
        "full:exact.test -> block",
        "a.test -> spare",
        "full:b.test -> spare",
        "sub:c.test -> spare",
        "192.0.2.0/24 no-resolve -> direct",
        "keyword:x not port:53,123 udp -> block",
        "user:7 not port:53,123 udp -> block",
        'process:"My Game.exe" -> tunnel',
        "2001:db8::/32 -> two",
        "10.0.0.0/8 -> direct",
        "private -> tunnel",
    ]
    assert (config.active.mode, config.selected) == ("exclusive", "auto")
    assert config.nodes["one"].password == "0123"
    assert config.groups["spare"].pick == "failover"
    assert config.groups["spare"].listed == ("two", *config.subscriptions)
    assert config.dns.names["corp.test"][0].host == "127.0.0.2"
    assert "/written" not in config.path.read_text()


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
        {"domain": "a.test", "protocol": "quic", "outbound": "d"},
        {"domain": "b.test", "wifi_ssid": "home", "invert": True, "port": 1, "outbound": "d"},
        {"domain": "c.test", "outbound": "ssh"},
    ]
    outbounds = [{"type": "direct", "tag": "d"}, {"type": "ssh", "tag": "ssh"}]
    config, found = imported(tmp_path, {"outbounds": outbounds, "route": {"rules": written}})
    assert rules(config) == [
        "not full:b.test -> direct",
        "not port:1 -> direct",
        "full:c.test -> block",
    ]
    assert {"outbounds[1] (ssh)", "route.rules[0].protocol", "route.rules[1].wifi_ssid"} < {
        remark.place for remark in found.unsupported
    }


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
