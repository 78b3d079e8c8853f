"""A device is listed, and its rules hold for all its addresses, its queries and its open flows."""

import json
import socket
import sys
import threading

import dns.message
import dns.rrset

from tests.lab.clients import REFUSED, Client, route_of
from tests.lab.neighbours import add_device, add_machine, bound, wait_for_link
from tests.lab.plan import LAN_HOST
from tests.waiting import eventually

MAC = "b8:27:eb:00:50:02"
OTHER = "192.168.50.77"


def announce(listener, label):
    """Answers one mDNS question for the host's name."""
    wire, asker = listener.recvfrom(512)
    reply = dns.message.make_response(query := dns.message.from_wire(wire))
    reply.answer.append(dns.rrset.from_text(query.question[0].name, 10, "IN", "PTR", label))
    listener.sendto(reply.to_wire(), asker)


def test_a_device_is_listed_named_routed_blocked_and_scheduled(turnout, lab):
    bypassed, news, ads = lab.site(), lab.site("news.example"), lab.site("ads.example")
    lab.lan.ip(f"link set eth0 address {MAC}")
    second = add_device(lab, OTHER)
    rules = "ads.example -> block", *bypassed.addresses
    turnout.serve("gateway", *rules, nodes=["socks"], gateway={"lan": ["lan0"], "offload": True})
    tablet, other = Client(lab.lan), Client(second)

    def listed():
        return {each["name"]: each for each in json.loads(turnout("devices", "--json"))}

    def routes(site):
        return {tablet.route(address) for address in site.addresses}

    assert routes(news) == {"socks"} == {other.route(news.v4)}
    listener = bound(second, OTHER, 5353, socket.SOCK_DGRAM)
    responder = threading.Thread(target=announce, args=(listener, "Kitchen\\027TV.local."))
    responder.start()
    eventually(lambda: any(name.startswith("Kitchen") for name in listed()), "it gives its name")
    responder.join()
    found = listed()
    own, (name, announced) = found.pop(LAN_HOST.v4), found.popitem()
    assert not found and name.isprintable() and announced["is_random_mac"]
    assert (own["mac"], own["vendor"], own["state"]) == (MAC, "Raspberry Pi Foundation", "vpn")
    assert own["addresses"][:2] == list(LAN_HOST) and own["is_present"]
    assert own["bytes"] == own["tunnel_bytes"] > 0

    turnout("devices", "name", LAN_HOST.v6, "Ann's tablet")
    turnout("devices", "route", "Ann's tablet", "direct")
    assert routes(news) == {"direct"} and other.route(news.v4) == "socks"
    assert tablet.resolve(news.name) == [news.v4] and lab.dns.routes(news.name) == {"direct"}
    assert tablet.route(ads.name) == REFUSED
    assert listed()["Ann's tablet"]["state"] == "direct"
    for sender in (LAN_HOST.v6, "Ann's tablet"):
        assert json.loads(turnout("explain", news.v4, "--from", sender, "--json"))["rule"] == 2

    held, untouched = (
        [tablet.connect(each) for each in bypassed.addresses],
        other.connect(bypassed.v4),
    )
    assert {route_of(each) for each in (*held, untouched)} == {"direct"}
    turnout("devices", "block", MAC)
    assert set(map(route_of, held)) == {REFUSED} and route_of(untouched) == "direct"
    assert routes(bypassed) == routes(news) == {REFUSED} and not tablet.resolve(news.name)
    assert other.resolve(news.name) == [news.v4]
    assert listed()["Ann's tablet"]["state"] == "blocked"
    assert not [each for each in turnout.status()["warnings"] if "shadowed" in each]

    turnout("devices", "name", "Ann's tablet", "tablet")
    turnout("devices", "unblock", "tablet")
    assert routes(news) == {"direct"}
    turnout("devices", "schedule", "tablet", "00:00-12:00,12:00-24:00")
    assert routes(news) == {REFUSED} and listed()["tablet"]["state"] == "blocked"
    turnout("devices", "schedule", "tablet", "off")
    assert routes(news) == {"direct"} and "Raspberry Pi" in turnout("devices")


def test_blocking_a_mac_spares_the_hosts_behind_a_router(turnout, lab):
    site, far = lab.site(), add_machine(lab, "far")
    lab.lan.ip(
        f"link set eth0 address {MAC}",
        f"link add down0 type veth peer name eth0 netns {far.name}",
        "link set down0 up",
        "address add 10.60.0.1/24 dev down0",
        "address add fd00:60::1/64 dev down0 nodad",
    )
    for setting in ("net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding"):
        lab.lan.sysctl(setting, 1)
    far.ip(
        "link set eth0 up",
        "address add 10.60.0.2/24 dev eth0",
        "address add fd00:60::2/64 dev eth0 nodad",
        "route add default via 10.60.0.1",
        "route add default via fd00:60::1",
    )
    wait_for_link(far, "eth0")
    lab.host.ip(
        f"route add 10.60.0.0/24 via {LAN_HOST.v4}", f"route add fd00:60::/64 via {LAN_HOST.v6}"
    )
    gateway = {"lan": ["lan0"], "offload": True}
    turnout.serve("gateway", f"from:{MAC} -> block", nodes=["socks"], gateway=gateway)
    eventually(lambda: Client(far).route(site.v6) == "socks", "IPv6 is forwarded")
    assert Client(far).route(site.v4) == Client(far).datagrams().route(site.v4) == "socks"
    assert {Client(lab.lan).route(address) for address in site.addresses} == {REFUSED}


def test_only_a_route_or_a_handshake_shows_that_a_host_has_no_mac(lab):
    lab.host.ip("tuntap add vpn0 mode tun", "address add 10.8.0.1/24 dev vpn0", "link set vpn0 up")
    script = """
import asyncio, sys
from turnout.router.neighbours import Neighbours, UNKNOWN
for address in sys.argv[1:]:
    found = [asyncio.run(Neighbours().mac_of(address, answered)) for answered in (False, True)]
    print(*("unknown" if each is UNKNOWN else each for each in found))
"""
    guest, stale, silent = "10.8.0.2", "10.77.0.2", "192.168.50.99"
    said = lab.host.run(sys.executable, "-c", script, guest, stale, silent)
    assert said.splitlines() == ["None None", "unknown None", "unknown unknown"]
