import base64
import json

import pytest
import yaml

from turnout.nodes.account import Account, read_account
from turnout.nodes.clash import node_from_clash
from turnout.nodes.links import parse_link
from turnout.nodes.subscription import (
    MAX_NODES,
    is_subscription_url,
    name_entries,
    read_subscription,
)

ID = "b831381d-6324-4d53-ad4f-8cda48b30811"
KEY = base64.b64encode(bytes(range(220, 252))).decode()
LINKS = "trojan://pw@a.test:443#Tokyo%201 ???>>>\r\nsocks5://b.test:1080#香港\r\n"


def read(data):
    return read_subscription(data if isinstance(data, bytes) else data.encode(), yaml.safe_load)


def named(text, before=None):
    return name_entries(read(text).entries, before or {})


@pytest.mark.parametrize(
    "data",
    [
        LINKS.encode("utf-8-sig"),
        LINKS.encode("utf-16"),
        base64.encodebytes(LINKS.encode()),
        base64.urlsafe_b64encode(LINKS.encode()).rstrip(b"="),
        "proxies:\n- {name: Tokyo 1, type: trojan, server: a.test, port: 443, password: pw}\n"
        "- {name: 香港, type: socks5, server: b.test, port: '1080'}\nexternal-ui: /etc\n",
    ],
)
def test_every_wrapping_gives_the_same_nodes(data):
    assert {slug: entry.node for slug, entry in named(data).items()} == {
        "tokyo-1": parse_link("trojan://pw@a.test:443"),
        "香港": parse_link("socks5://b.test:1080"),
    }


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("\n<!DOCTYPE html><p>socks5://a.test:1", "HTML page"),
        ('{"outbounds": [{"type": "direct"}]}', "empty"),
        ('{"outbounds": [', "not a valid sing-box or Xray config"),
        ("interface:eth0", "a link of this machine"),
        ('{"error": "expired"}', "JSON, not"),
        (" \n", "empty"),
        ("proxies: []", "lists no proxies"),
        ("vless://secret\n", "no usable node: skipped 1 entry"),
        ("x y\n" * 6000, "more than 5000 entries"),
    ],
    ids=lambda value: value[:12],
)
def test_what_is_no_subscription_is_named(data, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        read(data)
    assert "secret" not in str(caught.value)


def test_bad_and_surplus_entries_are_counted_and_the_rest_kept():
    good = "".join(f"socks5://a.test:{port}\n" for port in range(1, MAX_NODES + 3))
    contents = read(f"# title\nssr://abc\n{good}")
    assert len(contents.entries) == MAX_NODES
    assert "skipped 3 entries" in contents.skipped
    assert "line 2: ssr://" in contents.skipped


def test_names_are_safe_and_follow_their_nodes():
    vmess = json.dumps({"ps": "../\x1b[2J", "add": "v.test", "port": 1, "id": ID}).encode()
    first = named(
        "socks5://a.test:1#HK\nsocks5://b.test:1#HK\nsocks5://c.test:1#🇺🇸 01\n"
        f"vmess://{base64.b64encode(vmess).decode()}"
    )
    assert list(first) == ["hk", "hk-2", "us-01", "2j"]
    text = "socks5://b.test:1#HK\nsocks5://new.test:1#🇺🇸 01\nsocks5://a.test:1#Renamed\n"
    second = named(text + "socks5://stranger.test:1#2J", first)
    assert {slug: entry.node.host for slug, entry in second.items()} == {
        "hk-2": "b.test",
        "us-01": "new.test",
        "hk": "a.test",
        "2j-2": "stranger.test",
    }


def test_a_bare_http_link_stays_a_proxy():
    proxies = ["http://a.test:3128", "http://u:p@a.test:3128/#name", "socks5://a.test/x"]
    urls = ["https://a.test", "http://a.test/sub", "http://a.test?token=1", "http://a.test/s?u=a@b"]
    assert [each for each in proxies + urls if is_subscription_url(each)] == urls


@pytest.mark.parametrize(
    ("proxy", "link"),
    [
        (
            f"type: vless, uuid: {ID}, tls: true, servername: s.test, network: ws,"
            " ws-opts: {path: /a&b, headers: {Host: h.test}}",
            f"vless://{ID}@[2001:db8::1]:443?security=tls&sni=s.test&type=ws&path=/a%26b&host=h.test",
        ),
        (
            "type: ss, cipher: aes-128-gcm, password: 'p@:#%41'",
            "ss://aes-128-gcm:p%40%3A%23%2541@[2001:db8::1]:443",
        ),
        ("type: hysteria2, password: 'u:p', sni: s.test", "hy2://u:p@[2001:db8::1]?sni=s.test"),
        (f"type: tuic, uuid: {ID}, password: 123", f"tuic://{ID}:123@[2001:db8::1]:443?alpn=h3"),
        (
            f"type: wireguard, private-key: '{KEY}', public-key: '{KEY}', ip: 10.0.0.2",
            f"wg://{KEY}@[2001:db8::1]:443?publickey={KEY}&ip=10.0.0.2",
        ),
    ],
)
def test_clash_proxies_equal_their_links(proxy, link):
    written = yaml.safe_load(f"{{server: '2001:db8::1', port: 443, {proxy}}}")
    assert node_from_clash(written) == parse_link(link)


@pytest.mark.parametrize(
    "proxy",
    [
        {"type": "ss", "cipher": "aes-128-gcm", "password": "x", "plugin": "/bin/sh"},
        {"type": "trojan", "password": "x", "ca": "/etc/passwd"},
        {"type": "socks5", "dialer-proxy": "other"},
    ],
)
def test_a_clash_proxy_names_no_program_file_or_detour(proxy):
    with pytest.raises(ValueError, match=r"not supported|only Shadowsocks plugins"):
        node_from_clash({"server": "a.test", "port": 1, **proxy})


REAL = "trojan://pw@a.test:443"
NO_ID = "00000000-0000-0000-0000-000000000000"


@pytest.mark.parametrize(
    ("link", "text"),
    [
        (f"vless://{NO_ID}@0.0.0.0:1", "Contact support"),
        ("socks://127.0.0.1:1080", "alice"),
        ("trojan://x@127.0.0.1:0", "Contact support"),
        ("trojan://x@localhost:443", "Contact support"),
        (REAL, "剩余流量\uff1a12.5 GB"),
        (REAL, "[trojan]套餐到期\uff1a长期有效"),
        (REAL, "过滤掉3条线路"),
        (REAL, "9 days to go"),
        ("trojan://x@b.test:443", "Your subscription has expired"),
        ("trojan://x@b.test:443", "套餐已过期"),
        ("trojan://x@b.test:1", "Renew at b.test"),
        (f"vless://{NO_ID}@b.test:443", "0 GB left"),
        ("trojan://x@b.test:443", "Expire: 2031-01-01"),
    ],
)
def test_a_notice_is_no_node(link, text):
    contents = read(f"{link}#{text}\n{REAL}#Tokyo")
    assert [entry.remark for entry in contents.entries] == ["Tokyo"]
    assert (contents.notices, contents.skipped) == ((text,), "")


def test_a_node_may_mention_the_quota_or_be_a_local_program():
    contents = read(f"{REAL}#DE-12.5GB📊-9D⏳\nsocks5://127.0.0.1:9050#Tor")
    assert (len(contents.entries), contents.notices) == (2, ())
    assert len(read(f"{REAL}#Traffic: NL").entries) == 1


def test_a_files_own_servers_are_nodes_whatever_their_remarks():
    links = ("socks5://127.0.0.1:9050#Old subscription", "socks5://10.0.0.2:1080#expires in May")
    text = "\n".join([*links, "socks://127.0.0.1:1080#12.5GB left"])
    contents = read_subscription(text.encode(), yaml.safe_load, "file")
    assert [entry.node for entry in contents.entries] == [parse_link(link) for link in links]
    assert contents.notices == ("12.5GB left",)


def test_json_configs_give_their_servers_only():
    sing_box = [
        {"type": "selector", "tag": "proxy", "outbounds": ["Tokyo"]},
        {"type": "trojan", "tag": "Tokyo", "server": "a.test", "server_port": 443}
        | {"password": "pw", "tls": {"enabled": True, "server_name": "s.test"}},
        {"type": "direct", "tag": "direct"},
    ]
    xray = [
        {
            "protocol": "trojan",
            "tag": "proxy",
            "settings": {"servers": [{"address": "a.test", "port": 443, "password": "pw"}]},
            "streamSettings": {"security": "tls", "tlsSettings": {"serverName": "s.test"}},
        },
        {"protocol": "freedom"},
    ]
    for document in ({"outbounds": sing_box}, [{"remarks": "Tokyo", "outbounds": xray}]):
        contents = read(json.dumps(document))
        assert [(entry.remark, entry.node) for entry in contents.entries] == [
            ("Tokyo", parse_link(f"{REAL}?sni=s.test"))
        ]
        assert not contents.skipped


@pytest.mark.parametrize(
    ("info", "hours", "account"),
    [
        ("upload=1; download=2; total=9; expire=1900000000", "12", Account(3, 9, 19e8, 43_200)),
        ("upload=0; download=5; total=0; expire=", "0", Account(used=5)),
        ("Download=1.5e3;total=2000.0;expire=1900000000000", "1e-9", Account(1500, 2000, 19e8)),
        (f"upload=-1; total=nan; expire={'9' * 400}", "0.0001", Account(every=60)),
    ],
    ids=["whole", "unlimited", "floats", "nonsense"],
)
def test_an_account_is_read_from_headers(info, hours, account):
    headers = {"subscription-userinfo": info, "profile-update-interval": hours}
    assert read_account(headers) == account
