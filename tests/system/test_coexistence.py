"""Containers, another VPN and another firewall work beside the gateway."""

import re
import socket

import pytest

from tests.lab import neighbours
from tests.lab.clients import REFUSED, Client, route_of
from tests.lab.neighbours import CONTAINER, MESH_PEER, MESH_SELF, bound, call, converse
from tests.lab.plan import HOST, ROUTER, Port
from tests.waiting import eventually


@pytest.mark.parametrize(("turnout_first", "offload"), [(True, True), (False, True), (True, False)])
def test_containers_and_a_mesh_vpn_work_in_either_order(turnout, lab, turnout_first, offload):
    bank, news = lab.site("bank.example"), lab.site("news.example")
    judged, peer = lab.site(), lab.site("peer.mesh.example")
    rules = "bank.example", "port:7 -> block", *judged.addresses

    def start():
        turnout.serve("gateway", *rules, nodes=["socks"], gateway={"offload": offload})

    if turnout_first:
        start()
    container = neighbours.add_container(lab)
    neighbours.add_mesh(lab)
    if not turnout_first:
        start()
    own, guest = Client(lab.host), Client(container)
    assert (guest.route(bank.name), guest.route(news.name)) == ("direct", "socks")
    for route, site in (("direct", judged), ("socks", news)):
        for address in site.addresses:
            assert guest.route(address) == guest.datagrams().route(address) == route
    assert not lab.wire.to(*news.addresses) and lab.dns.routes(news.name) == {"socks"}
    server = bound(container, CONTAINER.v4, neighbours.CONTAINER_PORT)
    converse(*call(lab, lab.host.socket(socket.AF_INET), server.getsockname(), server))
    published = HOST.v4, neighbours.PUBLISHED_PORT
    converse(*call(lab, lab.vpn.socket(socket.AF_INET), published, server))

    assert own.route(MESH_PEER) == own.datagrams().route(MESH_PEER) == MESH_SELF
    assert own.datagrams().resolve(peer.name, neighbours.MESH_RESOLVER) == [peer.v4]
    assert lab.dns.resolvers(peer.name) == {neighbours.MESH_RESOLVER}
    server = bound(lab.host, MESH_SELF, 22)
    converse(*call(lab, bound(lab.internet, MESH_PEER, 0, listen=False), (MESH_SELF, 22), server))


def test_other_programs_marks_keep_their_bits_and_their_routing(turnout, lab):
    """The rule is wg-quick's, which compares the whole mark to keep a VPN out of itself."""
    site, mark = lab.site(), 0xCA6C
    turnout.serve("gateway", site.v4, nodes=[], gateway={"offload": True})
    lab.host.ip(
        f"route add {site.v4} dev lan0 table 51820",
        f"rule add priority 32000 not fwmark {mark} lookup 51820",
    )
    neighbours.load_rules(
        lab.host,
        f"""table inet other {{
            chain tag {{ type filter hook output priority -160; ct mark set ct mark | 0x100; }}
            chain check {{
                type filter hook postrouting priority 300
                ip daddr {site.v4} meta mark & 0xffffff != {mark} drop
                ip daddr {site.v4} ct mark & 0xffffff != 0x100 drop
            }}
        }}
        """,
    )
    connection = lab.host.socket(socket.AF_INET)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
    connection.connect((site.v4, Port.ECHO))
    assert route_of(connection) == "direct"


def test_containers_can_be_left_alone(turnout, lab):
    news = lab.site("news.example")
    guest = Client(neighbours.add_container(lab))
    gateway = {"offload": True, "containers": False}
    own = turnout.serve("gateway", nodes=["socks"], gateway=gateway, kill_switch="on")
    assert [guest.route(host) for host in news] == ["direct"] * 3
    assert lab.dns.routes(news.name) == {"direct"}
    assert own.route(news.v4) == "socks"


@pytest.mark.parametrize("offload", [True, False])
def test_traffic_passes_a_default_deny_firewall(turnout, lab, offload):
    bank, news, ads = lab.site(), lab.site("news.example"), lab.site()
    neighbours.add_firewall(lab.host, reverse_path=offload)
    lab.host.sysctl("net/ipv4/conf/all/rp_filter", 1)
    rules = *(f"{address} -> block" for address in ads.addresses), "port:7 -> block"
    client = turnout.serve(
        "gateway", *rules, *bank.addresses, nodes=["socks"], gateway={"offload": offload}
    )
    assert client.route(news.name) == "socks"
    for route, site in (("direct", bank), ("socks", news)):
        for address in site.addresses:
            assert client.bulk(address, 1 << 20) == client.datagrams().route(address) == route
    assert [client.route(address) for address in ads.addresses] == [REFUSED, REFUSED]
    assert not turnout.status()["warnings"]


def test_a_filter_that_stops_the_portable_path_is_named_with_the_fix(turnout, lab):
    neighbours.add_firewall(lab.host, reverse_path=True)
    turnout.serve("gateway", nodes=["socks"])
    eventually(lambda: "reverse-path" in turnout.output, "the self-test has failed")
    assert 'iifname "turnout0" accept' in turnout.output
    assert any("reverse-path" in warning for warning in turnout.status()["warnings"])
    lab.host.run("nft", 'insert rule inet desktop spoofing iifname "turnout0" accept')
    eventually(lambda: not turnout.status()["warnings"], "the warning has gone")


@pytest.mark.parametrize("node", ["socks", "wireguard"])
def test_the_steering_moves_ahead_of_a_vpn_that_starts_later(turnout, lab, node):
    """Like wg-quick's, the rules have no priority, so the kernel puts them first."""
    bank, news = lab.site(), lab.site()
    before = lab.host.run("ip", "rule")
    turnout.serve("gateway", bank.v4, nodes=[node], gateway={"offload": True, "lan": ["lan0"]})
    rules = "not fwmark 51820 table 51820", "table main suppress_prefixlength 0"
    lab.host.ip(f"route add default via {ROUTER.v4} table 51820", *(f"rule add {r}" for r in rules))

    def is_ahead():
        listed = lab.host.run("ip", "rule")
        return not re.search(r"fwmark 0x(12|20)000000", listed.partition("suppress_")[2])

    eventually(is_ahead, "the steering is first")
    for client in (Client(lab.host), Client(lab.lan)):
        assert client.route(news.v4) == client.datagrams().route(news.v4) == node
        assert client.route(bank.v4) == "direct"
    assert lab.wire.to(bank.v4) and not lab.wire.to(news.v4)
    turnout.kill()
    turnout("down")
    lab.host.ip(*(f"rule delete {rule}" for rule in rules))
    assert lab.host.run("ip", "rule") == before
