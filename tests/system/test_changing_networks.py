"""The gateway mends what others undo, and follows the machine from network to network."""

import socket
import time

import pytest

from tests.lab.clients import REFUSED, Client
from tests.lab.neighbours import wait_for_link
from tests.lab.plan import HOST, ROUTER
from tests.lab.wire import Wire
from tests.waiting import eventually

DAMAGE = [
    "ip rule delete priority 4200",
    "ip -6 rule delete priority 4200",
    "ip route flush table 7420",
    "ip route flush dev turnout0",
    "ip address flush dev turnout0 scope global",
    "ip link set turnout0 down",
    "nft flush ruleset",
    "ip link delete turnout0",
]


def steering(machine):
    listing = (
        "ip rule; ip -6 rule; nft list tables | sort; for family in -4 -6; do "
        "ip $family route show table all dev turnout0 | grep -v -e fe80 -e ff00 | cut -d' ' -f1-3; "
        "done"
    )
    return sorted(machine.attempt("sh", "-c", listing).stdout.splitlines())


@pytest.mark.parametrize("offload", [True, False])
def test_what_is_deleted_from_outside_comes_back_once(turnout, lab, offload):
    bank, news = lab.site("bank.example"), lab.site()
    gateway = {"offload": offload, "lan": ["lan0"]}
    own = turnout.serve("gateway", bank.name, nodes=["socks"], gateway=gateway, kill_switch="on")
    assert own.route(bank.name) == "direct"
    whole = steering(lab.host)
    for damage in DAMAGE:
        logged = turnout.output.count("from outside")
        lab.host.run(*damage.split())
        own.datagrams().send(news.v4)
        eventually(lambda n=logged: turnout.output.count("from outside") > n, f"{damage} is logged")
        eventually(lambda: steering(lab.host) == whole, f"{damage} is undone")
        for client in (own, Client(lab.lan)):
            assert [client.route(address) for address in news.addresses] == ["socks", "socks"]
    assert bank.v4 in lab.host.run("nft", "list", "set", "inet", "turnout_guard", "bypass4")
    assert not lab.wire.to(*news.addresses)
    assert not turnout.status()["warnings"]
    logged = turnout.output
    changes = lab.host.attempt("timeout", "1.2", "sh", "-c", "nft monitor & ip monitor route rule")
    assert "turnout" not in changes.stdout and turnout.output == logged


def test_flows_follow_a_new_default_route(turnout, lab):
    bank, news = lab.site("bank.example"), lab.site("news.example")
    gateway = {"offload": True, "lan": ["lan0"]}
    client = turnout.serve("gateway", bank.name, nodes=["socks"], gateway=gateway)
    assert client.route(news.name) == "socks"
    lab.host.ip(
        "link set eth0 down",
        f"link add wlan0 type veth peer name isp1 netns {lab.internet.name}",
        "link set wlan0 up",
        "address add 10.5.0.2/24 dev wlan0",
    )
    lab.internet.ip("link set isp1 up", "address add 10.5.0.1/24 dev isp1")
    wait_for_link(lab.host, "wlan0")
    wait_for_link(lab.internet, "isp1")
    wire = Wire(lab.internet, "isp1")
    assert client.route(news.v4) == REFUSED
    lab.host.ip("route add default via 10.5.0.1")
    eventually(lambda: client.route(news.v4) == "socks", "the tunnel works again")
    fresh = lab.site("fresh.example")
    for each in (client, Client(lab.lan)):
        assert (each.route(bank.name), each.route(fresh.name)) == ("10.5.0.2", "socks")
    assert not wire.to(*news.addresses, *fresh.addresses) and lab.dns.routes(fresh.name) == {
        "socks"
    }


@pytest.mark.parametrize("offload", [True, False])
def test_with_no_ipv6_route_the_tunnel_carries_it_and_direct_is_refused(turnout, lab, offload):
    bank, news = lab.site(), lab.site()
    lab.host.ip(f"route delete default via {ROUTER.v6}")
    gateway = {"offload": offload, "lan": ["lan0"]}
    own = turnout.serve("gateway", *bank.addresses, nodes=["socks"], gateway=gateway)
    for client in (own, Client(lab.lan)):
        assert client.route(news.v6) == client.datagrams().route(news.v6) == "socks"
        assert [client.route(address) for address in bank.addresses] == ["direct", REFUSED]


def test_ipv6_may_be_disabled_and_come_and_go(turnout, lab):
    news = lab.site("news.example")
    lab.host.sysctl("net/ipv6/conf/all/disable_ipv6", 1)
    client = turnout.serve("gateway", nodes=["socks"], gateway={"offload": True})
    assert (client.route(news.name), client.route(news.v6)) == ("socks", REFUSED)
    lab.host.sysctl("net/ipv6/conf/all/disable_ipv6", 0)
    eventually(lambda: client.route(news.v6) == "socks", "IPv6 is carried")
    lab.host.sysctl("net/ipv6/conf/all/disable_ipv6", 1)
    turnout("reload")
    assert (client.route(news.name), client.route(news.v6)) == ("socks", REFUSED)
    assert not turnout.status()["warnings"]


def test_the_tun_comes_back_though_it_is_deleted_during_its_repair(turnout, lab):
    news = lab.site()
    client = turnout.serve("gateway", nodes=["socks"])
    for step in range(20):
        lab.host.attempt("ip", "link", "delete", "turnout0")
        time.sleep(0.05 + step * 0.005)
    eventually(lambda: "turnout0" in lab.host.run("ip", "-4", "address"), "the link is back")
    eventually(lambda: not turnout.status()["warnings"], "the repair is complete")
    eventually(lambda: client.route(news.v4) == "socks", "traffic flows")
    assert not lab.wire.to(news.v4)


@pytest.mark.parametrize("offload", [True, False])
@pytest.mark.parametrize("node", ["socks", "wireguard"])
def test_a_tunnelled_flow_from_a_lost_address_is_ended(turnout, lab, node, offload):
    bank, news = lab.site(), lab.site()
    client = turnout.serve("gateway", bank.v4, nodes=[node], gateway={"offload": offload})
    with client.connect(news.v4) as tunnelled, client.connect(bank.v4) as direct:
        tunnelled.sendall(b"?\n")
        assert tunnelled.recv(999)
        lab.internet.ip("address add 10.5.0.1/24 dev isp0")
        lab.host.ip(
            f"address delete {HOST.v4}/24 dev eth0",
            "address add 10.5.0.2/24 dev eth0",
            "route replace default via 10.5.0.1",
        )
        with pytest.raises(ConnectionError):
            while tunnelled.recv(999):
                pass
        assert direct.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0
