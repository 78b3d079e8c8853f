"""The version that a config needs follows from the settings in it."""

import base64
import json
from urllib.parse import quote

import pytest

from turnout.engines import sing_box, xray
from turnout.engines.common import UnknownSetting, Version, minimum, sample_config, too_old
from turnout.nodes.links import parse_link

ID = "5783a3e7-e373-51cd-8642-c83782b807c5"
VLESS = f"vless://{ID}@a.test:443"
KEY = base64.urlsafe_b64encode(bytes(32)).decode()
PQV = base64.urlsafe_b64encode(bytes(1952)).decode()
PIN = "ab" * 32
WIREGUARD = f"wg://{KEY}@a.test:1?publickey={KEY}&address=10.0.0.2&presharedkey={KEY}"
# Between them, these take every branch of both writers.
LINKS = (
    *(f"{VLESS}?security=tls&type={kind}&path=/a%3Fed%3D9" for kind in ("ws", "httpupgrade", "h2")),
    *(f"{VLESS}?security=tls&type={kind}&serviceName=s" for kind in ("grpc", "xhttp", "quic")),
    f"{VLESS}?security=tls&fp=chrome&alpn=h2&ech=AAEC&flow=xtls-rprx-vision",
    f"{VLESS}?security=tls&pcs={PIN}&vcn=b.test",
    f"{VLESS}?security=tls&allowInsecure=1",
    f"{VLESS}?pbk={KEY}&sid=ab&spx=/a&sni=b.test",
    f"{VLESS}?headerType=http&host=b.test",
    f"vmess://{ID}@a.test:1?type=kcp&seed=s&headerType=dns&host=b.test",
    f"vmess://{ID}@a.test:1?aid=1",
    "trojan://secret@a.test:443",
    "ss://aes-128-gcm:secret@a.test:1",
    "ss://aes-128-gcm:secret@a.test:1?plugin=obfs-local%3Bobfs%3Dhttp",
    "hy2://secret@a.test:443,5000-6000?obfs=gecko&obfs-password=x",
    "hy2://secret@a.test:443?obfs=salamander&obfs-password=x",
    f"tuic://{ID}:secret@a.test:1?disable_sni=1",
    "hysteria://a.test:443?auth=secret&obfs=xplus&obfsParam=x&mport=5000-6000",
    f"anytls://secret@a.test?pbk={KEY}&sid=ab",
    "https://me:secret@a.test?fp=chrome",
    f"ssh://me:secret@a.test?hk=AAAAC3NzaC1lZDI1NTE5AAAAI{'A' * 43}&pkp=x",
    "ss://aes-128-gcm:secret@a.test:1?uot=2",
    f"{VLESS}?type=kcp&mtu=1200&tti=20",
    f"{WIREGUARD}&reserved=1,2,3&keepalive=5",
)


def with_json(**parameters):
    query = "&".join(f"{key}={quote(json.dumps(value))}" for key, value in parameters.items())
    return parse_link(f"{VLESS}?security=tls&type=xhttp&{query}")


def needs_of(node):
    return xray.needs(sample_config(xray.child_config, node))


def stream_of(node):
    return xray.outbound(node, "t")["streamSettings"]


@pytest.mark.parametrize("link", LINKS)
def test_every_setting_of_a_child_has_a_version(link):
    node, found = parse_link(link), []
    for writer, table in ((xray, xray), (sing_box, sing_box)):
        if writer.objection(node) is None:
            found.append(table.needs(sample_config(writer.child_config, node)))
    assert found and all(found)


@pytest.mark.parametrize("table", [xray, sing_box])
@pytest.mark.parametrize("outbound", [{"novel": False}, {"protocol": "novel"}, {"type": "novel"}])
def test_a_setting_without_a_version_is_an_error(table, outbound):
    with pytest.raises(UnknownSetting):
        table.needs({"outbounds": [outbound]})


@pytest.mark.parametrize(
    ("link", "older", "feature", "needed"),
    [
        (VLESS, "26.5.9", "UDP", "26.6.1"),
        (f"{VLESS}?security=tls&pcs={PIN}", "26.1.13", "certificate pins", "26.6.1"),
        (f"{VLESS}?security=tls&ech=AAEC", "25.7.25", "ECH", "26.6.1"),
        (f"{VLESS}?pbk={KEY}&pqv={PQV}", "25.6.8", "ML-DSA", "26.6.1"),
        (f"{VLESS}?type=kcp&headerType=utp", "26.6.1", "order of masks", "26.6.22"),
        ("hy2://secret@a.test:443,5000-6000", "26.7.28", "port hopping", "26.9.9"),
    ],
)
def test_an_old_xray_is_told_what_it_lacks(link, older, feature, needed):
    needs = needs_of(parse_link(link))
    lack = too_old(Version.parse(older), needs)
    assert feature in lack and f"install {needed} or later" in lack
    assert too_old(Version.parse(needed), needs) is None


def test_a_pre_release_is_older_than_its_release():
    node = parse_link("hy2://secret@a.test?obfs=gecko&obfs-password=x")
    needs = sing_box.needs(sample_config(sing_box.child_config, node))
    assert "gecko" in too_old(Version.parse("1.14.0-alpha.2"), needs)
    assert too_old(Version.parse("1.14.0"), needs) is None


def test_a_links_own_json_counts_in_any_case():
    assert str(minimum(needs_of(with_json(extra={"headers": {"Any": "x"}})))) == "26.6.1"
    assert str(minimum(needs_of(with_json(extra={"SESSIONidKEY": "x"})))) == "26.6.22"
    fragment = {"type": "fragment", "settings": {"lengths": ["1-2"]}}
    assert str(minimum(needs_of(with_json(fm={"tcp": [fragment]})))) == "26.6.22"


@pytest.mark.parametrize(
    "parameters",
    [
        {"extra": {"novel": "secret"}},
        {"extra": {"xmux": {"novel": "secret"}}},
        {"fm": {"tcp": [{"type": "fragment", "settings": {"novel": "secret"}}]}},
    ],
)
def test_a_key_that_xray_would_ignore_refuses_the_node(parameters):
    reason = xray.objection(with_json(**parameters))
    assert "`novel`" in reason and "secret" not in reason


def test_former_keys_of_xhttp_get_their_new_names():
    old = {"sessionKey": "k", "scMaxConcurrentPosts": 9, "xmux": {"cMaxLifetimeMs": 0}}
    node = with_json(extra=old | {"sessionPlacement": "query", "sessionIDPlacement": "cookie"})
    assert xray.objection(node) is None
    expected = {"sessionIDKey": "k", "sessionIDPlacement": "cookie", "xmux": {}}
    assert stream_of(node)["xhttpSettings"]["extra"] == expected


def test_former_masks_of_mkcp_are_the_same_as_a_seed_and_a_header():
    old = [
        {"type": "header-dns", "settings": {"domain": "b.test"}},
        {"type": "mkcp-aes128gcm", "settings": {"password": "s"}},
    ]
    masked = parse_link(f"{VLESS}?type=kcp&fm={quote(json.dumps({'udp': old}))}")
    plain = parse_link(f"{VLESS}?type=kcp&seed=s&headerType=dns&host=b.test")
    assert stream_of(masked) == stream_of(plain)
