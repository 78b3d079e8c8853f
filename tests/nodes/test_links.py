import base64
import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from turnout.nodes.links import LinkError, format_link, parse_link
from turnout.nodes.model import (
    Framing,
    HttpProxy,
    Hysteria2,
    Plugin,
    Shadowsocks,
    SocksProxy,
    Tls,
    Trojan,
    Tuic,
    Vless,
    Vmess,
)

ID = "5783a3e7-e373-51cd-8642-c83782b807c5"
KEY = "A" * 43
VLESS = f"vless://{ID}@a.test:443"
AT = {"host": "a.test", "port": 443}


def b64(text):
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


def vmess(**fields):
    return "vmess://" + b64(json.dumps({"add": "a.test", "port": "443", "id": ID} | fields))


GOOD = {
    f" VLESS://{ID.upper()}@A.test.:443/?security=tls&peer=b.test&type=raw#x y\n": Vless(
        **AT, uuid=ID, security=Tls(server_name="b.test")
    ),
    f"vless://{b64(f'auto:{ID}@a.test:443')}?obfs=websocket&obfsParam=h&path=/p?ed=9": Vless(
        **AT, uuid=ID, framing=Framing(kind="ws", host="h", path="/p?ed=9")
    ),
    "vless://example@[0::1]:443": Vless(
        host="::1", port=443, uuid="feb54431-301b-52bb-a6dd-e1e93e81bb9e"
    ),
    vmess(net="grpc", path="way", type="multi", tls=True, aid="0") + "#x": Vmess(
        **AT, uuid=ID, security=Tls(), framing=Framing(kind="grpc", path="way", mode="multi")
    ),
    f"vmess://{ID}@a.test:443?encryption=zero": Vmess(**AT, uuid=ID, cipher="zero"),
    "trojan://se/c+r@et%23@a.test": Trojan(**AT, password="se/c+r@et#", security=Tls()),
    f"ss://{b64('aes-128-gcm:se:cret')}@a.test:443/?plugin=#x": Shadowsocks(
        **AT, cipher="aes-128-gcm", password="se:cret"
    ),
    f"ss://{b64('chacha20-poly1305:se%20@/t@a.test:443')}#x": Shadowsocks(
        **AT, cipher="chacha20-ietf-poly1305", password="se%20@/t"
    ),
    "ss://2022-blake3-aes-128-gcm:+//7//v/+//7//v/+//7/w%3D=@a.test:443": Shadowsocks(
        **AT, cipher="2022-blake3-aes-128-gcm", password="+//7//v/+//7//v/+//7/w=="
    ),
    f"socks://{b64('me:secret')}@a.test:443": SocksProxy(**AT, username="me", password="secret"),
    "socks5h://bücher.test": SocksProxy(host="xn--bcher-kva.test", port=1080),
    "http://me:se%3Acret@a.test:443/": HttpProxy(**AT, username="me", password="se:cret"),
    "hy2://me:secret@a.test/?insecure=1&obfs=none&fp=chrome#x": Hysteria2(
        **AT, password="me:secret", security=Tls(insecure=True)
    ),
    f"hysteria2://s@a.test:443,5000-6000/?insecure=1&pinSHA256={':'.join(['AB'] * 32)}": Hysteria2(
        **AT,
        password="s",
        hop_ports=((443, 443), (5000, 6000)),
        security=Tls(pinned_certificates=("ab" * 32,)),
    ),
    "hy2://a.test:1?mport=443-450&obfs=gecko&obfs-password=se+cret": Hysteria2(
        **AT, password="", hop_ports=((443, 450),), obfs="gecko", obfs_password="se+cret"
    ),
    f"tuic://{ID}%3Asecret@a.test:443?congestion-control=new-reno&disable_sni=1": Tuic(
        **AT, uuid=ID, password="secret", congestion="new_reno", disable_sni=True
    ),
    vmess(net="kcp", type="srtp", path="secret", aid=64): Vmess(
        **AT, uuid=ID, alter_id=64, framing=Framing(kind="kcp", mode="srtp", path="secret")
    ),
    vmess(net="h2", tls="tls", host="h"): Vmess(
        **AT, uuid=ID, security=Tls(), framing=Framing(kind="h2", host="h", path="/")
    ),
    "ss://rc4-md5:secret@a.test:443/?plugin=simple-obfs;obfs=tls;obfs-host=h": Shadowsocks(
        **AT,
        cipher="rc4-md5",
        password="secret",
        plugin=Plugin(kind="obfs-local", mode="tls", host="h"),
    ),
    "ss://none:s@a.test:443?plugin=v2ray-plugin;tls;mux=0;path=/a\\;cert\\=b": Shadowsocks(
        **AT,
        cipher="none",
        password="s",
        plugin=Plugin(kind="v2ray-plugin", mode="websocket", path="/a;cert=b", tls=True, mux=False),
    ),
}


@pytest.mark.parametrize("link", GOOD)
def test_links_as_people_write_them(link):
    node = parse_link(link)
    assert node == GOOD[link]
    assert parse_link(format_link(node)) == node
    assert hash(node) == hash(GOOD[link])
    assert ID not in repr(node) + node.describe() and "cret" not in repr(node) + node.describe()


def test_a_public_key_implies_reality():
    node = parse_link(f"{VLESS}?pbk={KEY}&sid=AB&flow=xtls-rprx-vision")
    assert node.describe() == "vless a.test:443 (REALITY, Vision)"
    assert KEY not in repr(node)


@pytest.mark.parametrize(
    "link",
    [
        f'{VLESS}?pbk={KEY}&sid=ab&spx=/a&type=xhttp&extra={{"noGRPCHeader":true}}',
        f'{VLESS}?security=tls&ech=AAEC&vcn=b.test&alpn=h2,h3&fm={{"tcp":[{{"type":"fragment"}}]}}',
        f"wg://{KEY}@[::1]?publickey={KEY}&address=10.0.0.2/24&reserved=1,2,3&dns=10.0.0.1",
        "socks5://:secret@a.test",
    ],
)
def test_a_written_link_reads_back(link):
    assert parse_link(format_link(parse_link(link))) == parse_link(link)


@pytest.mark.parametrize(
    ("link", "reason"),
    [
        ("secret", "not a share link"),
        ("ssr://secret", "not supported yet"),
        ("hy2://secret@a.test?obfs=salamander", "obfs-password"),
        ("hy2://secret@a.test:1-70000", "1 to 65535"),
        ("tuic://secret@a.test", "UUID:PASSWORD"),
        (f'{VLESS}?fm={{"udp":[{{"type":"xicmp"}}]}}', "reshape"),
        ("ss://none:secret@a.test:443?plugin=v2ray-plugin;cert=/secret", "only the options"),
        (f"{VLESS}\n{VLESS}", "several links"),
        (f"vless://{ID[:-9]}@a.test:443", "UUID"),
        (f"vless://{ID}@a.test", "port is missing"),
        (f"vless://{ID}@a.test:65536", "1 to 65535"),
        (f"vless://{ID}@::1:443", "brackets"),
        (f"vless://{ID}@1.2.3:443", "valid host"),
        (f"{VLESS}?security=reality&pbk=secret", "32 bytes"),
        (f"{VLESS}?pbk={KEY}&sid=abc", "short id"),
        (f"{VLESS}?pbk={KEY}&type=ws", "REALITY works over"),
        (f"{VLESS}?security=tls&fp=secret", "fingerprint"),
        (f"{VLESS}?security=tls&ech=udp://a.test", "ech"),
        (f"{VLESS}?security=tls&type=ws&flow=xtls-rprx-vision", "directly over tcp"),
        (f'{VLESS}?type=xhttp&extra={{"DownloadSettings":{{"port":1}}}}', "downloadSettings"),
        (vmess(net="quic"), "needs security"),
        (vmess(scy="secret"), "cipher"),
        ("ss://salsa20:secret@a.test:443", "salsa20"),
        ("ss://secret:secret@a.test:443", "this cipher"),
        ("ss://aes-128-gcm:secret@a.test:443?plugin=/bin/secret", "plugins"),
        ("ss://2022-blake3-aes-256-gcm:secret@a.test:443", "32 bytes"),
        ("socks5://me:secret", "port"),
        ("http://a.test/sub?token=secret", "subscriptions"),
    ],
)
def test_refusals_give_the_reason_and_no_secret(link, reason):
    with pytest.raises(LinkError, match=reason) as caught:
        parse_link(link)
    assert "secret" not in str(caught.value) and ID[:8] not in str(caught.value)


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(st.sampled_from(list(GOOD)), st.integers(0, 120), st.integers(0, 9), st.text(max_size=4))
def test_a_damaged_link_is_read_or_refused(link, start, length, filler):
    try:
        node = parse_link(link[:start] + filler + link[start + length :])
    except LinkError as error:
        shown = str(error)
    else:
        shown = node.describe()
        assert parse_link(format_link(node)) == node
    assert shown.isprintable()


def test_a_long_run_of_line_ends_is_read_in_one_pass():
    link = "socks5://192.0.2.1:1080#" + "\n" * 32_000
    assert {parse_link(link + "a").port for _ in range(100)} == {1080}  # minutes, if quadratic
    with pytest.raises(LinkError, match="several links"):
        parse_link(link + " \tsocks5://192.0.2.2")
