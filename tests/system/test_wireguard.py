"""WireGuard nodes: on links that the kernel routes into, and inside Xray without privileges."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.lab import plan
from tests.lab.clients import REFUSED, Client, SocksClient, route_of
from tests.lab.machine import need
from tests.lab.program import PROGRAM
from tests.waiting import eventually

SERVER = plan.NODES["wireguard"]
HAND_OFF = {"offload": True}
CLOSED_PORT = 9
REMOVE_LEFTOVERS = "from turnout.upstream.wireguard import routes_linux as w; w.remove_leftovers()"


def variant(lab, name, **changes):
    """The lab's client file with some keys changed or added, as a (name, path) pair."""
    text = Path(lab.wireguard.link).read_text()
    for key, value in changes.items():
        text, found = re.subn(rf"{key} = .*", f"{key} = {value}", text)
        if not found:
            text = text.replace("[Peer]", f"{key} = {value}\n[Peer]")
    (lab.folder / f"{name}.conf").write_text(text)
    return name, f"{name}.conf"


def second_client(lab, name):
    """Another key with the same server, which tells it apart by its address."""
    private = lab.vpn.run("wg", "genkey").strip()
    public = lab.vpn.run("wg", "pubkey", stdin=private).strip()
    lab.vpn.run("wg", "set", f"wg-{lab.tag}", "peer", public, "allowed-ips", "10.64.0.3/32")
    return variant(lab, name, PrivateKey=private, Address="10.64.0.3/24")


def problem(turnout):
    return turnout.status()["nodes"][0]["problem"]


def links(lab):
    return re.findall(r"turnout[0-9a-f]{8}", lab.host.run("ip", "-brief", "link"))


def ping(machine, address):
    return machine.attempt(need("ping"), "-c1", "-W5", address).returncode == 0


def test_handed_off_flows_need_no_daemon_and_a_stop_leaves_nothing(turnout, lab):
    site, before = lab.site(), lab.host.state()
    client = turnout.serve("gateway", nodes=["wireguard"], gateway=HAND_OFF, kill_switch="on")
    connections = [client.connect(address) for address in site.addresses]
    datagrams = client.datagrams()
    assert [datagrams.route(address) for address in site.addresses] == ["wireguard"] * 2
    pinger = lab.host.spawn(
        *(need("ping"), "-c40", "-i0.05", site.v4),
        log=(pings := lab.folder / "ping.log"),
        ready=lambda: "ttl=" in pings.read_text(),
    )
    with turnout.frozen():
        assert list(map(route_of, connections)) == ["wireguard"] * 2
        assert [datagrams.route(address) for address in site.addresses] == ["wireguard"] * 2
        pinger.wait(10)
    assert "icmp_seq=40 ttl=" in pings.read_text()
    assert ping(lab.host, site.v6)
    for address in site.addresses:
        with pytest.raises(ConnectionRefusedError):
            client.connect(address, CLOSED_PORT)
    assert not lab.wire.to(*site.addresses)
    [link] = links(lab)
    assert link not in lab.host.run("ip", "route") + lab.host.run("ip", "-6", "route")
    assert lab.wireguard.secret not in turnout.output + turnout("status", "--json")
    assert turnout.stop() == 0
    assert lab.host.state() == before and not lab.host.pids()
    assert not Path(f"/var/run/wireguard/{link}.sock").exists()


@pytest.mark.parametrize("way", ["hand-off", "portable", "lan", "socks", "guarded socks"])
def test_bulk_and_large_datagrams_arrive_whole_with_strict_source_checks(turnout, lab, way):
    site = lab.site("www.news.example")
    # Or the first large reply would be spent on finding the MTU of the server's own link.
    lab.internet.ip(f"route add {SERVER.v6} dev vpn0 mtu 1280")
    for key in ("rp_filter", "src_valid_mark"):
        lab.host.sysctl(f"net/ipv4/conf/all/{key}", 1)
    settings = {
        "hand-off": {"gateway": HAND_OFF},
        "lan": {"gateway": HAND_OFF | {"lan": ["lan0"]}},
        "guarded socks": {"kill_switch": "on"},
    }.get(way, {})
    client = turnout.serve(
        "socks" if "socks" in way else "gateway", nodes=["wireguard"], **settings
    )
    if way == "lan":
        client = Client(lab.lan)
        # IPv6 routers do not fragment: a host learns the MTU from the error for one large packet.
        lab.lan.ip(f"route change default via {plan.LAN_GATEWAY.v6} mtu 1420")
        assert ping(lab.lan, site.v4)
    assert client.https(site.name).route == "wireguard"
    datagrams, payload = client.datagrams(), bytes(range(250)) * 16
    for address in site.addresses:
        assert client.bulk(address) == "wireguard"
        for _ in range(2):  # the flow's first datagram, and a later one
            datagrams.send(address, payload)
            assert datagrams.echo().payload == payload
    assert not lab.wire.to(*site.addresses) and not lab.wire.shows(site.name)


def test_two_nodes_keep_to_their_networks_families_and_resolvers(turnout, lab):
    inside, outside, resolver = lab.site("wiki.work.example"), lab.site(), lab.site()
    allowed = f"{inside.v4}, {resolver.v4}/32"
    office = variant(lab, "office", AllowedIPs=allowed, DNS=f"{resolver.v4}, work.example")
    stray = lab.site()
    rules = ["work.example -> office", *(f"{each} -> office" for each in stray.addresses)]
    nodes = [office, second_client(lab, "home")]
    client = turnout.serve("gateway", *rules, nodes=nodes, gateway=HAND_OFF)
    assert turnout.status()["selected"] == "home" and len(links(lab)) == 2
    for each in (client, SocksClient(lab.host)):
        assert each.route(inside.name) == each.route(outside.v4) == "wireguard"
        assert each.route(stray.v4) == each.route(stray.v6) == each.route(outside.v6) == REFUSED
    assert lab.dns.resolvers(inside.name) == {resolver.v4}
    assert client.resolve(inside.name, "AAAA") == []
    assert "outside the AllowedIPs of node office" in turnout("log")
    kept = client.connect(inside.name)
    turnout("node", "remove", "home")
    assert route_of(kept) == "wireguard" and len(links(lab)) == 1
    assert not lab.wire.to(*inside.addresses, *outside.addresses, *stray.addresses)


@pytest.mark.parametrize("narrow", ["uplink", "further on"])
def test_a_narrow_path_that_drops_icmp(turnout, lab, narrow):
    site = lab.site()
    node = variant(lab, "narrow", **({} if narrow == "uplink" else {"MTU": 1320}))
    if narrow == "uplink":
        lab.host.ip("link set eth0 mtu 1400")
    lab.internet.ip(f"link set {'isp0' if narrow == 'uplink' else 'vpn0'} mtu 1400")
    silence = """table inet silence { chain out {
        type filter hook output priority 0
        icmp type destination-unreachable drop
        icmpv6 type packet-too-big drop
    }
    }
    """
    lab.internet.run(need("nft"), "-f", "-", stdin=silence)
    client = turnout.serve("gateway", nodes=[node], gateway=HAND_OFF | {"lan": ["lan0"]})
    for each in (client, Client(lab.lan), SocksClient(lab.host)):
        assert each.bulk(site.v4, 10 << 20) == each.bulk(site.v6, 1 << 20) == "wireguard"


def test_a_killed_child_and_deleted_parts_come_back_with_no_leak(turnout, lab):
    site = lab.site()
    client = turnout.serve("gateway", nodes=["wireguard"], gateway=HAND_OFF)
    connection, datagrams, [link] = client.connect(site.v4), client.datagrams(), links(lab)
    assert datagrams.route(site.v4) == "wireguard"
    with turnout.frozen():
        for child in turnout.children():  # none with the kernel module
            os.kill(child, signal.SIGKILL)
        for _ in range(200):
            datagrams.send(site.v4)
    assert route_of(connection) == "wireguard"
    for damage in ("rule del priority 4202", f"address flush dev {link}", f"link del {link}"):
        whole = lab.host.run("ip", "rule")
        lab.host.ip(damage)
        eventually(lambda: "10.64.0.2" in lab.host.run("ip", "address"), "the address is back")
        eventually(lambda whole=whole: lab.host.run("ip", "rule") == whole, "the rules are back")
        eventually(lambda: client.route(site.v4) == "wireguard", "flows pass again")
    assert links(lab) == [link] and not lab.wire.to(site.v4)


def test_a_moved_endpoint_is_looked_up_again(turnout, lab):
    site = lab.site()
    lab.dns.set("vpn.example", "A", "203.0.113.99", ttl=3600)
    client = turnout.serve("socks", nodes=[variant(lab, "moving", Endpoint="vpn.example:51820")])
    eventually(lambda: "no handshake" in problem(turnout), "the node is down")
    assert client.route(site.v4) == REFUSED
    lab.dns.set("vpn.example", "A", SERVER.v4, ttl=3600)
    eventually(lambda: problem(turnout) is None, "the node is up")
    datagrams = client.datagrams()
    assert datagrams.route(site.v4) == "wireguard"

    moved = "203.0.113.14"
    lab.vpn.ip(f"address add {moved}/24 dev eth0")
    lab.internet.ip(
        f"rule add to {SERVER.v4} ipproto udp dport 51820 blackhole",
        f"rule add from {SERVER.v4} ipproto udp sport 51820 blackhole",  # its keepalives too
    )
    lab.dns.set("vpn.example", "A", moved, ttl=3600)
    eventually(lambda: datagrams.send(site.v4) or lab.wire.to(moved), "the new address is called")
    assert client.route(site.v4) == "wireguard" and not lab.wire.to(site.v4)


def test_leftovers_go_but_a_living_daemon_keeps_its_links(turnout, lab):
    site, before = lab.site(), lab.host.state()
    client = turnout.serve("socks", nodes=["wireguard"])
    turnout.kill()
    eventually(lambda: not lab.host.pids(), "the child has died with the daemon")
    turnout.start()
    lab.host.run(sys.executable, "-c", REMOVE_LEFTOVERS)
    assert client.route(site.v4) == "wireguard"
    [link] = links(lab)
    turnout.kill()
    turnout("down")
    assert lab.host.state() == before
    assert not Path(f"/var/run/wireguard/{link}.sock").exists()


def test_without_privileges_it_runs_inside_xray(turnout, lab):
    pytest.importorskip("xray")
    site, other, stray = lab.site("www.news.example"), lab.site(), lab.site()
    allowed = ", ".join([*site.addresses, other.v4, plan.TUNNEL_RESOLVER])
    lab.dns.set("vpn.example", "A", SERVER.v4)
    turnout.configure(
        nodes=[variant(lab, "plain", AllowedIPs=allowed, Endpoint="vpn.example:51820")]
    )
    before, log = lab.host.state(), lab.folder / "turnout.log"
    lab.host.spawn(
        *(need("setpriv"), "--bounding-set=-all", "--inh-caps=-all", PROGRAM, "run"),
        env=turnout.env,
        log=log,
        ready=lambda: "ready" in log.read_text(),
    )
    client = SocksClient(lab.host)
    # Small, since Xray's own TCP can stall for long once a burst has overrun the server's buffer.
    assert client.bulk(site.name, 64 << 10) == client.route(site.v6) == "wireguard"
    assert client.route(stray.v4) == REFUSED
    datagrams = client.datagrams()
    assert [datagrams.route(each) for each in (site.v4, other.v4, site.v6)] == ["wireguard"] * 3
    assert lab.dns.routes(site.name) == {"wireguard"}
    assert lab.host.state() == before and not lab.wire.to(*site.addresses, stray.v4)
