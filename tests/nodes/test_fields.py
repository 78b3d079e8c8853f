"""A field is honoured, harmless, reported or refused; and no password is taken for a server."""

import base64
import json

import pytest
import yaml

from turnout.engines import xray
from turnout.nodes.clash import node_from_clash
from turnout.nodes.links import LinkError, format_link, parse_link
from turnout.nodes.sing_box import node_from_sing_box
from turnout.nodes.subscription import is_subscription_url

ID = "5783a3e7-e373-51cd-8642-c83782b807c5"
KEY = "A" * 43
VLESS = f"vless://{ID}@a.test:443"
HOST_KEY = f"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI{KEY}"


def b64(text):
    return base64.b64encode(text.encode()).decode()


def clash(fields):
    return node_from_clash(yaml.safe_load(f"{{name: n, server: a.test, port: 443, {fields}}}"))


def sing_box(fields):
    written = f"{{tag: n, server: a.test, server_port: 443, {fields}}}"
    return node_from_sing_box(yaml.safe_load(written))


VMESS = {"v": "2", "ps": "n", "add": "a.test", "port": "443", "id": ID, "aid": "0", "scy": "auto"}
VMESS |= {"net": "ws", "type": "ws", "host": "h", "path": "/", "tls": "", "sni": "h", "fp": "qq"}


@pytest.mark.parametrize(
    ("read", "written", "ignored"),
    [
        (parse_link, "vmess://" + b64(json.dumps(VMESS)), ""),
        (parse_link, f"{VLESS}?mode=multi&security=&encryption=none&type=tcp&flow=&tfo=1", ""),
        (parse_link, f"{VLESS}?pbk={KEY}&sni=b.test&servername=b.test&spx=/&alpn=h2&mux=0", ""),
        (parse_link, f"{VLESS}?security=tls&cs=X&heartbeatPeriod=5", "cs heartbeatPeriod"),
        (parse_link, f"{VLESS}?type=kcp&mtu=9", "mtu"),
        (parse_link, f"{VLESS}?packetEncoding=packetaddr&s3cr3t=1", "packetEncoding unnamed"),
        (
            parse_link,
            'hy2://p@a.test?security=tls&fm={"quicParams":{"debug":1}}',
            "quicParams.debug",
        ),
        (parse_link, f"wg://{KEY}@a.test?publickey={KEY}&ip=10.0.0.2&wnoise=quic", "wnoise"),
        (clash, "type: trojan, password: p, udp: true, tfo: true, smux: {enabled: false}", ""),
        (clash, "type: trojan, password: p, smux: {enabled: true}, novel: 1", "smux novel"),
        (
            clash,
            "type: trojan, password: p, network: ws, ws-opts: {headers: {Host: h, Cookie: c}}",
            "ws-opts.headers.Cookie",
        ),
        (clash, "type: hysteria2, password: p, up: 30, hop-interval: 5", "up hop-interval"),
        (sing_box, "type: trojan, password: p, tls: {enabled: true, ech: {enabled: false}}", ""),
        (
            sing_box,
            "type: trojan, password: p, multiplex: {enabled: true},"
            " tls: {enabled: true, fragment: true, disable_sni: true}",
            "multiplex tls.fragment disable_sni",
        ),
    ],
)
def test_what_is_not_applied_is_named(read, written, ignored):
    node = read(written)
    assert node.ignored == parse_link(format_link(node)).ignored == tuple(ignored.split())
    assert ("ignores " + ", ".join(ignored.split()) in node.describe()) == bool(ignored)


@pytest.mark.parametrize(
    ("read", "written", "reason"),
    [
        (parse_link, "ssh://me:secret@a.test", "host key"),
        (parse_link, "ssh://me:secret@a.test?hk=SHA256:secret", "whole key"),
        (parse_link, f"ssh://me:secret@a.test?hk={HOST_KEY[:-8]}", "whole key"),
        (parse_link, "ssh://me@a.test?insecure=1", "a password or a private key"),
        (parse_link, "socks5://me:secret@a.test?tls=1", "over TLS"),
        (parse_link, "https://me:secret@a.test?security=none", "must be tls"),
        (parse_link, "anytls://secret@a.test?type=ws", "directly over tcp"),
        (parse_link, "hysteria://a.test:1?auth=secret&protocol=faketcp", "must be udp"),
        (parse_link, "hysteria://a.test:1?upmbps=secret", "a speed"),
        (parse_link, 'hy2://secret@a.test?fm={"udp":[{"type":"realm"}]}', "not realm"),
        (clash, "type: ssh, username: me, password: secret", "host-key"),
        (
            clash,
            f"type: ssh, username: me, private-key: /secret, host-key: [{HOST_KEY}]",
            "own text",
        ),
        (clash, "type: trojan, password: secret, interface-name: eth1", "interface-name"),
        (
            clash,
            f"type: vless, uuid: {ID}, network: xhttp, xhttp-opts: {{download-settings: {{a: 1}}}}",
            "download-settings",
        ),
        (sing_box, "type: ssh, private_key_path: /secret", "private_key_path"),
        (sing_box, "type: trojan, password: secret, detour: other", "detour"),
        (sing_box, "type: anytls, tls: {enabled: true, certificate: secret}", "certificate"),
    ],
)
def test_refusals_name_the_field_and_no_secret(read, written, reason):
    with pytest.raises(LinkError, match=reason) as caught:
        read(written)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "scheme", ["trojan", "hy2", "anytls", "socks5", "http", "https", "hysteria"]
)
@pytest.mark.parametrize(
    "rest",
    [
        "secret#x@a.test:443",
        "secret#x@a.test",
        "secret#x@server",
        "me:123#secret@a.test:443#remark",
        "john.doe:123#secret@a.test",
        "se@cret#x@a.test?sni=b.test",
        "se@b.test:1#secret@[2001:db8::1]:443/",
        "se@b.test#cr#et@a.test:443",
        "secret?a=b@a.test:443",
        "secret?a=b#c@a.test:443",
    ],
)
def test_a_raw_hash_in_a_password_is_never_another_server(scheme, rest):
    with pytest.raises(LinkError, match="%23") as caught:
        parse_link(f"{scheme}://{rest}")
    assert "cret" not in str(caught.value)


@pytest.mark.parametrize(
    "link",
    [
        "trojan://p@a.test:443#@channel",
        "trojan://p@a.test:443#me@mail.test",
        "trojan://p@a.test:443#me@a.test:443",
        "trojan://p@a.test:443?sni=b.test#me@b.test:443",
        "hy2://p@a.test#@channel",
        "socks5://a.test:1080#by @channel",
        f"ss://{b64('aes-128-gcm:p@a.test:443')}#me@b.test:443",
        f"ss://{b64('aes-128-gcm:p')}@a.test:443#me@b.test:443",
        f"{VLESS}#me@b.test:443",
    ],
)
def test_a_remark_may_hold_an_at_sign(link):
    assert parse_link(link).host == "a.test"


@pytest.mark.parametrize(
    ("url", "is_proxy"),
    [
        ("https://me:secret@a.test", True),
        ("https://a.test:8443#remark", True),
        ("https://a.test?sni=b.test", True),
        ("http://bWU6cA==@a.test:443?security=tls&allowInsecure=0", True),
        ("https://secret#x@a.test:443", True),
        ("https://a.test", False),
        ("https://a.test:8443/", False),
        ("https://a.test:8443?token=secret", False),
        ("https://a.test:8443?secret", False),
        ("https://me:secret@a.test:8443/sub", False),
        ("https://a.test/sub?user=me@b.test", False),
        ("https://a.test/me@b.test", False),
    ],
)
def test_a_proxy_is_told_from_a_subscription(url, is_proxy):
    assert is_subscription_url(url) != is_proxy


def test_mkcp_is_bare_only_where_the_link_shows_a_newer_server():
    def masks(query):
        written = xray.outbound(parse_link(f"{VLESS}?type=kcp&{query}"), "t")
        return written["streamSettings"]["finalmask"]["udp"]

    assert masks("mtu=1350&tti=20") == masks('fm={"udp":[]}') == []
    assert masks("headerType=none") and masks("mtu=1350&seed=s")
