"""Share links, wg-quick files, subscriptions and their headers, by an input's first byte."""

import json
from base64 import b64encode
from pathlib import Path

from fuzz.inputs import TEXT_WORDS, YAML_WORDS, check_message, words
from turnout.config.errors import ConfigError
from turnout.config.members import _read_yaml
from turnout.config.node_files import decode_node_file, parse_node_file
from turnout.nodes.account import MAX_EVERY, MIN_EVERY, read_account
from turnout.nodes.links import LinkError, format_link, parse_link
from turnout.nodes.model import Node
from turnout.nodes.subscription import name_entries, read_subscription
from turnout.nodes.wireguard import WireGuard

MAX_LENGTH = 2048
WORDS = [
    *words("&type= ws grpc xhttp kcp httpupgrade h2 &headerType= &mode= &extra= &fm= &seed= &ed="),
    *words("&security= tls reality &pcs= &vcn= &ech= &pqv= &spx= &flow= &alpn= &fp= &sni= &host="),
    *words("&insecure=1 &mport= &plugin= &reserved= &dns= &mtu= %00 %0a %1b %ff %25 %2C %20 [::1]"),
    *words("&uot= &mtu= &tti= &hk= &pk= &auth= &upmbps= &ignored= udphop quicParams # @ ?"),
    *TEXT_WORDS,
    *YAML_WORDS,
]


def run(data: bytes) -> None:
    kind, body = data[:1], data[1:]
    if kind == b"W":
        _wg_quick(body)
    elif kind in (b"S", b"B"):
        _subscription(b64encode(body) if kind == b"B" else body)
    elif kind == b"A":
        _account(body)
    elif kind == b"E":  # what follows the scheme is encoded here, to be mutated as plain text
        scheme, separator, rest = body.partition(b"://")
        _link(scheme + separator + b64encode(rest))
    else:
        _link(body)


def _check(node: Node) -> None:
    assert node.describe().isprintable()
    if not isinstance(node, WireGuard) or (len(node.peers) == 1 and node.peers[0].host):
        assert parse_link(format_link(node)) == node


def _link(data: bytes) -> None:
    try:
        node = parse_link(data.decode(errors="surrogateescape"))
    except LinkError as error:
        check_message(error)
    else:
        _check(node)


def _wg_quick(data: bytes) -> None:
    path = Path("node.conf")
    try:
        node = parse_node_file(decode_node_file(data, path), path)
    except ConfigError as error:
        check_message(error)
    else:
        _check(node)


def _subscription(data: bytes) -> None:
    try:
        contents = read_subscription(data, _read_yaml)
    except ValueError as error:
        assert type(error) is ValueError  # and not one that escaped from a library
        check_message(error)
        return
    named = name_entries(contents.entries, {})
    assert len(named) == len(contents.entries) and name_entries(contents.entries, named) == named
    assert contents.skipped.isprintable() and "".join(contents.notices).isprintable()
    for slug, entry in named.items():
        assert slug and slug.isprintable() and (entry.remark + entry.link).encode()
        _check(entry.node)


def _account(data: bytes) -> None:
    lines = (line.partition(":") for line in data.decode("latin-1").split("\n"))
    account = read_account({name: value for name, _, value in lines})
    assert account.every is None or MIN_EVERY <= account.every <= MAX_EVERY
    assert all(0 <= each < 1 << 63 for each in (account.used or 0, account.total or 0))


_ID = "00000000-0000-4000-8000-000000000001"
_KEY, _PEER = (b64encode(bytes([byte]) * 32).decode() for byte in (8, 9))
_HOST_KEY = "ssh-ed25519%20AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43
_PEM = "-----BEGIN OPENSSH PRIVATE KEY-----%0AAAAA%0A-----END OPENSSH PRIVATE KEY-----"
_LINKS = [
    f"vless://{_ID}@a.test:443?security=reality&sni=b.test&pbk={_PEER[:-1]}&sid=ab&fp=chrome"
    "&flow=xtls-rprx-vision#one",
    f'vless://{_ID}@[2001:db8::1]:443?security=tls&type=xhttp&mode=auto&path=/p&extra={{"a":1}}',
    f"vmess://{_ID}@a.test:80?type=kcp&headerType=srtp&seed=s&encryption=auto",
    f"trojan://pass@a.test?type=grpc&serviceName=s&alpn=h2,http/1.1&pcs={'ab' * 32}",
    "ss://aes-128-gcm:pass@a.test:8388?plugin=v2ray-plugin%3Btls%3Bhost%3Db.test%3Bpath%3D/p",
    f"ss://2022-blake3-aes-256-gcm:{_KEY}@a.test:1?plugin=obfs-local%3Bobfs%3Dhttp",
    "hy2://pass@a.test:443,500-600/?obfs=salamander&obfs-password=word&sni=b.test&insecure=1",
    f"tuic://{_ID}:pass@a.test:443?congestion_control=bbr&udp_relay_mode=quic&alpn=h3",
    f"wg://{_KEY}@a.test?publickey={_PEER}&address=10.0.0.2/32,fd00::2&reserved=1,2,3&mtu=1280",
    f"anytls://pass@a.test?security=reality&pbk={_PEER[:-1]}&sid=ab&ignored=smux",
    "hysteria://a.test:443?auth=pass&upmbps=1%20Gbps&obfs=xplus&obfsParam=word&mport=500-600",
    f"ssh://user:pass@a.test?hk={_HOST_KEY}&pk={_PEM}&pkp=word",
    "https://dXNlcjpwYXNz@a.test:8443?sni=b.test&allowInsecure=1#me@b.test",
    'hy2://pass@a.test?fm={"udp":[{"type":"salamander","settings":{"password":"word","packetSize":'
    '"512-1200"}}],"quicParams":{"congestion":"bbr","udpHop":{"ports":"500-600"}}}',
    'ss://none:pass@a.test:1?uot=2&fm={"tcp":[{"type":"fragment","settings":{"length":"1-2"}}]}',
    f"vless://{_ID}@a.test:80?type=kcp&mtu=1350&tti=20",
    "interface:tun0?dns=10.8.0.1,fd00::1#work",
    "socks5://user:pass@192.0.2.1:1080",
    "http://user:pass@bücher.test:8080",
]
_VMESS = {"add": "a.test", "port": 443, "id": _ID, "net": "ws", "path": "/p?ed=2048", "tls": "tls"}
_ENCODED = [
    "vmess://" + json.dumps(_VMESS | {"ps": "name", "aid": 0, "host": "b.test", "alpn": ["h2"]}),
    "vmess://" + json.dumps(_VMESS | {"net": "xhttp", "type": "xhttp", "xPaddingBytes": "1-9"}),
    "ss://aes-256-gcm:pass@a.test:8388",
    f"vless://auto:{_ID}@a.test:443",
]
_WG_QUICK = (
    f"[Interface]\nPrivateKey = {_KEY}\nAddress = 10.0.0.2/24, fd00::2\nDNS = 10.0.0.1, corp.test\n"
    f"MTU = 1380\nListenPort = 51820\nTable = off\n[Peer] # note\nPublicKey = {_PEER}\n"
    f"PresharedKey = {_KEY}\nEndpoint = [2001:db8::1]:51820\nAllowedIPs = 0.0.0.0/0, ::/0\n"
    "PersistentKeepalive = 25\n"
)
_SECOND_PEER = f"[Peer]\nPublicKey = {'A' * 42}E=\nAllowedIPs = 10.1.0.0/16\n"
_PROXIES = [
    f"type: vmess, uuid: {_ID}, cipher: auto, tls: true, network: ws,"
    " ws-opts: {path: /p, headers: {Host: b.test}, max-early-data: 2048}",
    f"type: vless, uuid: {_ID}, servername: b.test, network: grpc,"
    f" grpc-opts: {{grpc-service-name: s}}, reality-opts: {{public-key: {_PEER[:-1]}}}",
    "type: ss, cipher: aes-128-gcm, password: p, plugin: obfs, plugin-opts: {mode: tls}",
    "type: trojan, password: p, alpn: [h2], skip-cert-verify: true",
    "type: hysteria2, password: p, ports: 500-600",
    f"type: tuic, uuid: {_ID}, password: p",
    f"type: wireguard, private-key: {_KEY}, public-key: {_PEER}, ip: 10.0.0.2, reserved: [1, 2, 3]",
    "type: anytls, password: p, smux: {enabled: true}",
    "type: hysteria, auth-str: p, up: 30 Mbps, obfs: word",
    f"type: ssh, username: u, password: p, host-key: [{_HOST_KEY.replace('%20', ' ')}]",
    "type: http, tls: true, username: u, password: p, sni: b.test",
    "type: ss, cipher: aes-128-gcm, password: p, udp-over-tcp: true, udp-over-tcp-version: 2",
    f"type: vless, uuid: {_ID}, network: xhttp,"
    " xhttp-opts: {x-padding-bytes: 1-9, headers: {A: b}, reuse-settings: {max-connections: 1}}",
    "type: socks5, username: u, password: p",
]
_SERVER = {"server": "a.test", "server_port": 443}
_TLS = {"enabled": True, "server_name": "b.test", "alpn": ["h2"], "utls": {"enabled": True}}
_OUTBOUNDS = [
    _SERVER | {"type": "vless", "uuid": _ID, "tls": _TLS, "transport": {"type": "ws", "path": "/"}},
    _SERVER | {"type": "shadowsocks", "method": "aes-128-gcm", "password": "p", "tag": "one"},
    _SERVER | {"type": "hysteria2", "password": "p", "server_ports": ["5:6"], "tls": _TLS},
    _SERVER | {"type": "tuic", "uuid": _ID, "password": "p", "tls": _TLS},
    {
        "type": "wireguard",
        "private_key": _KEY,
        "address": ["10.0.0.2/32"],
        "peers": [{"address": "a.test", "port": 1, "public_key": _PEER, "reserved": [1, 2, 3]}],
    },
    {
        "protocol": "vless",
        "settings": {"vnext": [{"address": "a.test", "port": 443, "users": [{"id": _ID}]}]},
        "streamSettings": {
            "network": "xhttp",
            "xhttpSettings": {"path": "/p", "extra": {"xPaddingBytes": "1-9"}},
            "security": "reality",
            "realitySettings": {"serverName": "b.test", "publicKey": _PEER[:-1], "shortId": "ab"},
        },
    },
    {"protocol": "trojan", "settings": {"address": "a.test", "port": 443, "password": "p"}},
]
_HEADERS = (
    "subscription-userinfo: upload=1; download=2.5e3; total=9; expire=4102444800\n"
    "profile-update-interval: 12\nannounce: base64:aGk="
)


def seeds() -> list[bytes]:
    listed = f"# note\n{_LINKS[-2]}#%F0%9F%87%A9%F0%9F%87%AA 1\n{_LINKS[-1]}#two\nssr://x\n"
    listed += "vmess://" + b64encode(json.dumps(_VMESS | {"ps": "three"}).encode()).decode()
    texts = [
        *("L" + link for link in _LINKS),
        *("E" + link for link in _ENCODED),
        *("W" + text for text in (_WG_QUICK, _WG_QUICK + _SECOND_PEER)),
        *(kind + listed for kind in "SB"),
        *(f"Sproxies:\n- {{name: n, server: a.test, port: 443, {rest}}}\n" for rest in _PROXIES),
        *("S" + json.dumps({"outbounds": [outbound]}) for outbound in _OUTBOUNDS),
        "S" + json.dumps([{"remarks": "one", "outbounds": _OUTBOUNDS[-1:]}]),
        f"S#announce: hi\nSTATUS=ok\ntrojan://p@127.0.0.1:1#Expires%202099-01-01\n{_LINKS[0]}",
        "A" + _HEADERS,
    ]
    return [text.encode() for text in texts]
