"""A device is listed, and its rules hold for all its addresses, its queries and its open flows."""

import json
import socket
import threading

import dns.message
import dns.rrset

from tests.lab.clients import REFUSED, Client, route_of
from tests.lab.neighbours import add_device, bound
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
