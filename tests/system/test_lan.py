"""Hosts behind the machine follow its rules with no set-up of their own."""

import socket
import sys

import pytest

from tests.lab.clients import REFUSED, Client, family_of, route_of
from tests.lab.neighbours import bound, call, converse, move_beside_host, pings
from tests.lab.plan import HOST, LAN_GATEWAY, LAN_HOST, ROUTER, Pair, Port
from tests.waiting import eventually

MAC = "02:00:00:00:50:02"


def udp_timeouts(machine):
    """How long a silent host keeps its outside port."""
    listing = machine.run("sh", "-c", "cat /proc/sys/net/netfilter/nf_conntrack_udp_timeout*")
    return [int(seconds) for seconds in listing.split()]


@pytest.mark.parametrize("offload", [True, False])
def test_hosts_get_the_rules_and_the_resolver_and_settings_come_back(turnout, lab, offload):
    bank, news, ads = (lab.site(f"{name}.example") for name in ("bank", "news", "ads"))
    by_mac, by_address = lab.site(), lab.site()
    lab.lan.ip(f"link set eth0 address {MAC}")
    for setting in ("all/rp_filter", "all/src_valid_mark"):
        lab.host.sysctl(f"net/ipv4/conf/{setting}", 1)
    lab.host.sysctl("net/ipv6/conf/lan0/forwarding", 1)
    before, timeouts = lab.host.state(), udp_timeouts(lab.host)
    own = turnout.serve(
        "gateway",
        *(f"from:{MAC} {address}" for address in by_mac.addresses),
        *(f"from:{a} {b}" for a, b in zip(LAN_HOST, by_address.addresses, strict=True)),
        "bank.example",
        "ads.example -> block",
        nodes=["socks"],
        gateway={"lan": ["lan0"], "offload": offload},
    )
    guest = Client(lab.lan)
    for address in by_mac.addresses:
        lab.host.ip("neighbour flush dev lan0")
        assert guest.datagrams().route(address) == "direct"
    for address in (*by_mac.addresses, *by_address.addresses):
        assert (guest.route(address), own.route(address)) == ("direct", "socks")

    for resolver in (*ROUTER, *LAN_GATEWAY):
        guest.resolver = resolver, 53
        assert guest.resolve(news.name) == [news.v4]
        assert guest.query(news.name, "AAAA", tcp=True).answer[0][0].address == news.v6
    assert guest.resolve(bank.name) + guest.resolve(bank.name, "AAAA") == list(bank.addresses)
    for route, site in (("direct", bank), ("socks", news)):
        for address in site.addresses:
            assert guest.bulk(address, 1 << 20) == guest.datagrams().route(address) == route
    assert guest.route(ads.name) == REFUSED
    assert not lab.wire.to(*news.addresses) and lab.dns.routes(news.name) == {"socks"}
    assert min(udp_timeouts(lab.host)) > 120

    assert turnout.stop() == 0
    assert (lab.host.state(), udp_timeouts(lab.host)) == (before, timeouts)


def test_a_box_with_one_interface_keeps_its_hosts_coming_through_it(turnout, lab):
    judged, bypassed, proxied = lab.site(), lab.site(), lab.site()
    move_beside_host(lab, Pair("192.0.2.50", "2001:db8:a::50"))
    lab.lan.ip(*(f"route add default via {address}" for address in HOST))
    before = lab.host.state()
    rules = *bypassed.addresses, "port:7 -> block", *judged.addresses
    turnout.serve("gateway", *rules, nodes=["socks"], gateway={"lan": ["eth0"], "offload": True})
    guest = Client(lab.lan)
    direct = [*judged.addresses, *bypassed.addresses]
    streams = [guest.connect(address) for address in direct]
    with turnout.frozen():
        assert {route_of(each) for each in streams} == {"direct"}
    assert {guest.datagrams().route(address) for address in direct} == {"direct"}
    assert [guest.route(address) for address in proxied.addresses] == ["socks", "socks"]
    for address in direct:  # no redirect has shown it a way round
        assert lab.lan.run("ip", "route", "get", address).split("via ")[1].split()[0] in HOST
    assert turnout.stop() == 0
    assert lab.host.state() == before


def test_a_host_beside_a_box_with_one_interface_answers_a_forwarded_port(turnout, lab):
    visitor, server = lab.site(), Pair("192.0.2.50", "2001:db8:a::50")
    move_beside_host(lab, server)
    lab.lan.ip(*(f"route add default via {address}" for address in HOST))
    turnout.serve("gateway", nodes=["socks"], gateway={"lan": ["eth0"], "offload": True})
    for outside, inside in zip(visitor.addresses, server, strict=True):
        listener = bound(lab.lan, inside, 9000)
        caller = bound(lab.internet, outside, 0, listen=False)
        converse(*reversed(call(lab, caller, (inside, 9000), listener)))
        assert Client(lab.lan).route(outside) == "socks"


def test_a_direct_host_beside_such_a_box_answers_from_its_forwarded_udp_port(turnout, lab):
    visitor, server = lab.site(), Pair("192.0.2.50", "2001:db8:a::50")
    move_beside_host(lab, server)
    lab.lan.ip(*(f"route add default via {address}" for address in HOST))
    rules = (f"from:{address}" for address in server)
    turnout.serve("gateway", *rules, nodes=["socks"], gateway={"lan": ["eth0"], "offload": True})
    for outside, inside in zip(visitor.addresses, server, strict=True):
        for port in (9000, 51820):
            listener = bound(lab.lan, inside, port, socket.SOCK_DGRAM)
            caller = bound(lab.internet, outside, 0, socket.SOCK_DGRAM)
            for _ in range(2):
                caller.sendto(b"?", (inside, port))
                listener.sendto(b"!", listener.recvfrom(9)[1])
                assert caller.recvfrom(9)[1][:2] == (inside, port)


def test_such_a_box_masquerades_every_port_of_a_network_that_only_it_serves(turnout, lab):
    box, guest = Pair("10.77.0.1", "fd77::1"), Pair("10.77.0.2", "fd77::2")
    move_beside_host(lab, guest)
    lab.host.ip(f"address add {box.v4}/24 dev eth0", f"address add {box.v6}/64 dev eth0 nodad")
    lab.lan.ip(*(f"route add default via {address}" for address in box))
    gateway = {"lan": ["eth0"], "offload": True}
    turnout.serve("gateway", mode="inclusive", nodes=["socks"], gateway=gateway)
    for inside, outside in zip(guest, lab.site().addresses, strict=True):
        sender = bound(lab.lan, inside, 123, socket.SOCK_DGRAM)
        sender.sendto(b"?", (outside, Port.ECHO))
        assert sender.recv(999).split()[0].decode() in HOST


@pytest.mark.parametrize("offload", [True, False])
def test_discovery_dhcp_and_routed_subnets_keep_working(turnout, lab, offload):
    next_vlan = "10.9.0.1"
    lab.internet.ip(f"address add {next_vlan}/32 dev lo")
    gateway = {"lan": ["lan0"], "offload": offload}
    client = turnout.serve("gateway", nodes=[], gateway=gateway, kill_switch="on")
    assert client.route(next_vlan) == Client(lab.lan).route(next_vlan) == "direct"
    for asker, answerer, links in (
        (lab.host, lab.lan, ("lan0", "eth0")),
        (lab.lan, lab.host, ("eth0", "lan0")),
    ):
        for group, source_port, port in (
            ("224.0.0.251", 0, 5353),
            ("ff02::fb", 0, 5353),
            ("239.255.255.250", 0, 1900),
            ("255.255.255.255", 68, 67),
            ("ff02::1:2", 546, 547),
        ):
            anywhere = "::" if ":" in group else "0.0.0.0"
            with (
                bound(asker, anywhere, source_port, socket.SOCK_DGRAM) as question,
                bound(answerer, anywhere, port, socket.SOCK_DGRAM) as answer,
            ):
                question.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                question.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, links[0].encode())
                with answerer.entered():
                    join(answer, group, socket.if_nametoindex(links[1]))
                question.sendto(b"who?", (group, port))
                answer.sendto(b"me", answer.recvfrom(9)[1])
                assert question.recv(9) == b"me"
    lab.host.ip("neighbour flush all")
    assert pings(lab.host, LAN_HOST.v6) and pings(lab.host, "fe80::1%eth0")


def join(member, group, link):
    index = link.to_bytes(4, sys.byteorder)
    if ":" in group:
        request = socket.inet_pton(socket.AF_INET6, group) + index
        member.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)
    elif group != "255.255.255.255":
        request = socket.inet_aton(group) + bytes(4) + index
        member.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)


@pytest.fixture
def strangers(lab):
    """Returns a function that gives the LAN host's addresses which the uplink can connect to."""
    lab.internet.ip(
        *(f"route add {inside} via {via}" for inside, via in zip(LAN_HOST, HOST, strict=True))
    )
    server = lab.lan.socket(socket.AF_INET6)
    server.bind(("::", 2222))
    server.listen()

    def connects(address):
        stranger = lab.internet.socket(family_of(address))
        stranger.settimeout(1.5)
        return stranger.connect_ex((address, 2222)) == 0

    return lambda: list(filter(connects, LAN_HOST))


def test_forwarding_for_the_lan_lets_no_stranger_in(turnout, lab, strangers):
    before = lab.host.state()
    turnout.serve("gateway", nodes=["socks"], gateway={"lan": ["lan0"]}, kill_switch="on")
    turnout("reload")  # by now forwarding is on
    assert not strangers()
    turnout.kill()
    turnout.env["TURNOUT_STATE"] = str(lab.folder / "another state")
    turnout.start()
    turnout.kill()
    assert not strangers()
    turnout.env["TURNOUT_STATE"] = str(lab.folder / "a third")
    turnout("down")
    assert lab.host.state() == before


def test_a_machine_that_was_a_router_already_still_lets_them_in(turnout, lab, strangers):
    for setting in ("ipv4/ip_forward", "ipv6/conf/all/forwarding"):
        lab.host.sysctl(f"net/{setting}", 1)
    turnout.serve("gateway", nodes=["socks"], gateway={"lan": ["lan0"]}, kill_switch="on")
    assert eventually(lambda: strangers() == list(LAN_HOST), "the LAN host was shut off")
