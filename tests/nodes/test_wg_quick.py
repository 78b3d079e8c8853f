import base64
from ipaddress import ip_network
from urllib.parse import quote

import pytest

from turnout.nodes.links import LinkError, parse_link
from turnout.nodes.wireguard import WgQuickError, parse_wg_quick, split_lines

PRIVATE, PUBLIC, OTHER = (base64.b64encode(bytes([n]) * 32).decode() for n in (0xFB, 2, 3))
FILE = f"""[Interface]
PrivateKey = {PRIVATE}
Address = 10.2.0.2/24, fd00::2/64
DNS = 10.2.0.1, corp.example
[Peer]
PublicKey = {PUBLIC}
AllowedIPs = 0.0.0.0/0, ::/0
Endpoint = vpn.example:51820
"""


def test_a_file_is_read_and_shows_no_key():
    node = parse_wg_quick(FILE)
    assert (node.addresses, node.dns_servers) == (("10.2.0.2", "fd00::2"), ("10.2.0.1",))
    assert node.describe() == "wireguard vpn.example:51820"
    assert node.carries(4) and node.carries(6) and node.is_full_tunnel()
    assert node.private_key == PRIVATE and PRIVATE not in repr(node)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", "  # note\n\n\t"),
        (" = ", "="),
        ("[Interface]", "\ufeff; note\n[interface]\nTable=off\nFwMark=1\nListenPort=51820"),
        ("AllowedIPs", "allowedips"),
        ("/24, ", "\nAddress = "),
        ("0.0.0.0/0, ::/0", "1.2.3.4/0,::/0,"),
        ("vpn.example", "VPN.example."),
        ("[Peer]", "[Peer]\nPersistentKeepalive = off\nPresharedKey ="),
    ],
)
def test_other_spellings_mean_the_same(old, new):
    assert parse_wg_quick(FILE.replace(old, new)) == parse_wg_quick(FILE)


def test_a_peer_may_call_us_and_the_last_peer_owns_a_network():
    text = FILE.replace("DNS", "ListenPort = 7\nDNS")
    node = parse_wg_quick(f"{text}[Peer]\nPublicKey = {OTHER}\nAllowedIPs = ::/0\n")
    assert node.listen_port == 7
    assert [peer.allowed for peer in node.peers] == [
        (ip_network("0.0.0.0/0"),),
        (ip_network("::/0"),),
    ]


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        *(("DNS", f"{key} = id\nDNS", 4, "never runs") for key in ("PostUp", "predown")),
        ("DNS", "Jc = 4\nDNS", 4, "AmneziaWG"),
        ("DNS", "MTU = 1200\nDNS", 6, "at least 1280"),
        ("DNS", "Adress", 4, "unknown key Adress"),
        ("PrivateKey = ", "", 2, "unknown key;"),
        (PRIVATE, PRIVATE[4:], 2, "32 bytes"),
        ("10.2.0.1", "10.2.0.256", 4, "DNS must"),
        ("::/0", PRIVATE, 7, "item 2 of AllowedIPs"),
        (":51820", "", 8, "HOST:PORT"),
        ("Endpoint", "#", 5, "no peer has an Endpoint"),
        ("AllowedIPs", "#", 5, "AllowedIPs holds no"),
        ("Address", "#", 1, "needs an Address"),
        ("[Peer]\n", "", 5, "belongs under [Peer]"),
    ],
)
def test_errors_name_the_line_and_no_key(old, new, line, cause):
    with pytest.raises(WgQuickError) as caught:
        parse_wg_quick(FILE.replace(old, new))
    assert caught.value.line == line and cause in str(caught.value)
    assert PRIVATE[4:20] not in str(caught.value)


@pytest.mark.parametrize("key", [PRIVATE, quote(PRIVATE, safe="")])
@pytest.mark.parametrize(
    "start", ["wireguard://{}@vpn.example:51820?address", "wg://{}@vpn.example/?ip"]
)
def test_a_link_is_the_same_node(start, key):
    link = f"{start.format(key)}=10.2.0.2/32,fd00::2&publicKey={PUBLIC}&dns=10.2.0.1&reserved=0,0,0"
    assert parse_link(f"{link}#home") == parse_wg_quick(FILE)
    assert parse_link(link.replace("0,0,0", "1%2C2%2C3")).reserved == b"\1\2\3"
    with pytest.raises(LinkError, match="publickey"):
        parse_link(link.replace("publicKey", "x"))


def test_a_long_run_of_carriage_returns_is_read_in_one_pass():
    assert split_lines("a\r\r\nb\rc\n") == ["a", "b", "c", ""]
    assert len(split_lines("\r" * 2_000_000 + "a")) == 2_000_001  # half an hour, if quadratic
    assert parse_wg_quick("\r" * 500_000 + FILE) == parse_wg_quick(FILE)
