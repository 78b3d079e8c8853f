"""A flow judged direct belongs to the kernel, and nothing about the network is faked."""

import json
import socket
import time

import pytest

from tests.lab.clients import Client, route_of
from tests.lab.machine import need
from tests.lab.neighbours import pings
from tests.lab.plan import LAN_GATEWAY, NODES, ROUTER, VPN_ROUTER
from tests.waiting import eventually

CLOSED_PORT = 4999
# A port rule that comes first keeps every address out of the bypass tables.
LOOK_FIRST = "port:7 -> block"
BURST = 150
GATEWAY = {"offload": True, "lan": ["lan0"]}


def assert_burst_arrives(client, address):
    datagrams = client.datagrams()
    for number in range(BURST):
        datagrams.send(address, b"%d" % number)
    echoes = [datagrams.echo() for _ in range(BURST)]
    assert sorted(int(echo.payload) for echo in echoes) == list(range(BURST))
    assert len({echo.seen.source_port for echo in echoes}) == 1


def test_direct_flows_go_on_without_the_daemon_and_are_listed(turnout, lab):
    site = lab.site()
    turnout.serve("gateway", LOOK_FIRST, *site.addresses, nodes=[], gateway=GATEWAY)
    clients = Client(lab.host), Client(lab.lan)
    streams = [client.connect(address) for client in clients for address in site.addresses]
    sockets = [(client.datagrams(), address) for client in clients for address in site.addresses]
    ping = lab.host.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)

    def use_all():
        assert {route_of(each) for each in streams} == {"direct"}
        assert {each.route(address) for each, address in sockets} == {"direct"}
        ping.sendto(b"\x08\0\xf7\xfe\0\1\0\0", (site.v4, 0))
        assert ping.recv(100)[20] == 0

    use_all()
    with turnout.frozen():
        use_all()
    flows = json.loads(turnout("flows", "--json"))
    assert sorted(flow["transport"] for flow in flows) == ["icmp"] + ["tcp"] * 4 + ["udp"] * 4
    for flow in flows:
        assert (flow["carrier"], flow["action"]) == ("kernel", "direct")
        assert flow["address"] in site.addresses and flow["sent"] and flow["received"]

    for client in clients:
        for address in site.addresses:
            assert_burst_arrives(client, address)


def test_a_burst_that_waits_for_its_verdict_loses_nothing(turnout, lab):
    site = lab.site()
    rules = "from:02:00:00:00:00:07 -> block", *site.addresses
    turnout.serve("gateway", *rules, nodes=[], gateway=GATEWAY)
    for address in site.addresses:
        assert_burst_arrives(Client(lab.lan), address)


@pytest.mark.parametrize("offload", [True, False])
def test_ping_traceroute_and_refusals_are_real(turnout, lab, offload):
    direct, proxied, far = lab.site(), lab.site(), NODES["http"]
    absent = "203.0.113.99"
    rules = LOOK_FIRST, *direct.addresses, *far, absent
    turnout.serve("gateway", *rules, nodes=["socks"], gateway=GATEWAY | {"offload": offload})
    for machine in (lab.host, lab.lan):
        for address in direct.addresses:
            assert pings(machine, address)
            with pytest.raises(ConnectionRefusedError):
                Client(machine).connect(address, CLOSED_PORT)
        for address in (*proxied.addresses, absent):
            assert not pings(machine, address, wait=0.2)
        with pytest.raises(ConnectionRefusedError):
            Client(machine).connect(proxied.v4, CLOSED_PORT)
        for family, address in enumerate(far):
            for method in ("--icmp", "--udp")[: 1 + offload]:
                trace = machine.run(need("traceroute"), "-n", "-q1", "-N1", method, "-p99", address)
                *first, router, last = (row.split()[1] for row in trace.splitlines()[1:])
                assert first == ([LAN_GATEWAY[family]] if machine is lab.lan else [])
                assert router in (ROUTER[family], VPN_ROUTER[family]) and last == address
    assert not lab.wire.to(*proxied.addresses)


@pytest.mark.parametrize("offload", [True, False])
def test_datagrams_keep_one_outside_port_and_big_ones_arrive_whole(turnout, lab, offload):
    sites = {route: (lab.site(), lab.site()) for route in ("direct", "xray")}
    rules = [address for site in sites["direct"] for address in site.addresses]
    turnout.serve("gateway", LOOK_FIRST, *rules, gateway=GATEWAY | {"offload": offload})
    big = bytes(range(250)) * 16
    for machine in (lab.host, lab.lan):
        for route, (first, second) in sites.items():
            for addresses in zip(first.addresses, second.addresses, strict=True):
                datagrams, ports = Client(machine).datagrams(), set()
                for address in addresses * 2:
                    datagrams.send(address, big)
                    echo = datagrams.echo()
                    assert (echo.sender, echo.seen.route, echo.payload) == (address, route, big)
                    ports.add(echo.seen.source_port)
                assert len(ports) == 1


def test_a_half_closed_connection_outlives_conntracks_timeouts(turnout, lab):
    site, timeout = lab.site(), 2
    for state in ("close_wait", "fin_wait"):
        lab.host.sysctl(f"net/netfilter/nf_conntrack_tcp_timeout_{state}", timeout)
    turnout.serve("gateway", nodes=["socks"], gateway=GATEWAY)
    listener = lab.internet.socket(socket.AF_INET)
    listener.bind((site.v4, CLOSED_PORT))
    listener.listen()
    pairs = []
    for machine in (lab.host, lab.lan):
        client = Client(machine).connect(site.v4, CLOSED_PORT)
        client.sendall(b"?")
        pairs.append((client, lab.exits.enter_context(listener.accept()[0])))
        client.shutdown(socket.SHUT_WR)
    time.sleep(timeout + 1)
    for client, server in pairs:
        server.sendall(b"late")
        assert client.recv(4) == b"late"


def test_a_narrow_path_that_drops_icmp_still_carries_bulk(turnout, lab):
    direct, proxied = lab.site(), lab.site()
    lab.host.ip("link set eth0 mtu 1400")
    lab.internet.ip("link set isp0 mtu 1400")
    lab.lan.run(
        need("nft"),
        "add table inet deaf; add chain inet deaf input { type filter hook input priority 0; };"
        "add rule inet deaf input icmp type destination-unreachable drop;"
        "add rule inet deaf input icmpv6 type packet-too-big drop",
    )
    turnout.serve("gateway", LOOK_FIRST, *direct.addresses, gateway=GATEWAY)
    for machine in (lab.host, lab.lan):
        assert [Client(machine).bulk(each, 10 << 20) for each in direct.addresses] == ["direct"] * 2
        assert Client(machine).bulk(proxied.v4, 10 << 20) == "xray"


def test_a_resent_syn_is_not_a_new_flow(turnout, lab):
    site = lab.site()
    turnout.serve("gateway", LOOK_FIRST, site.v4, nodes=[], gateway=GATEWAY)
    dead = "type filter hook input priority 0; tcp dport 4999 drop;"
    lab.internet.run(need("nft"), f"table ip dead {{ chain input {{ {dead} }}; }}")
    caller = lab.host.socket(socket.AF_INET)
    caller.setblocking(False)
    caller.connect_ex((site.v4, CLOSED_PORT))
    eventually(lambda: len(lab.wire.to(site.v4)) >= 3, "the SYN has been sent twice more")
    assert turnout.status()["flows"]["total"] == 1
