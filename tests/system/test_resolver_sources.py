"""The resolver answers only the permitted sources, by whichever way they come."""

import socket

import dns.exception
import dns.message
import dns.query
import dns.rcode
import yaml

from tests.lab.plan import DIRECT_RESOLVER, HOST, LAN_GATEWAY, LAN_HOST, ROUTER, ROUTER_LINK_LOCAL
from turnout.firewall.policy import LIVE_TABLE

QUERY = dns.message.make_query("bank.example", "A")
SETTINGS = {"mode": "inclusive", "nodes": []}
PUBLIC_LAN = "2001:db8:d::"


def answers(machine, address, port=53, source=None, time_limit=5):
    """Whether it answers over UDP, on repeats too, and over TCP. All must agree."""
    outcomes = set()
    for ask in (*[dns.query.udp] * (3 if time_limit > 1 else 1), dns.query.tcp):
        try:
            with machine.entered():
                reply = ask(QUERY, address, time_limit, port, source)
        except (dns.exception.Timeout, EOFError, ConnectionError):
            outcomes.add(False)
            continue
        outcomes.add(bool(reply.answer))
        if not reply.answer:
            assert reply.rcode() == dns.rcode.REFUSED and len(reply.wire) <= len(QUERY.to_wire())
    (outcome,) = outcomes
    return outcome


def allow(turnout, *networks):
    document = yaml.safe_load(turnout.config.read_text())
    document["dns"]["allow"] = list(networks)
    turnout.config.write_text(yaml.safe_dump(document))
    turnout("reload")


def test_a_wildcard_listener_serves_the_lan_until_a_reload_narrows_it(turnout, lab):
    lab.site("bank.example")
    for family in ("ipv4", "ipv6"):  # as on a router that runs keepalived
        lab.host.sysctl(f"net/{family}/ip_nonlocal_bind", 1)
    turnout.serve("socks", dns={"address": "::"}, **SETTINGS)
    for inside, outside in zip(LAN_GATEWAY, HOST, strict=True):
        assert answers(lab.lan, inside, 1053)
        assert answers(lab.host, outside, 1053)
        assert not answers(lab.internet, outside, 1053)

    connection = lab.lan.socket(socket.AF_INET)
    connection.connect((LAN_GATEWAY.v4, 1053))
    assert dns.query.tcp(QUERY, LAN_GATEWAY.v4, 5, sock=connection).answer
    allow(turnout, ROUTER.v4)
    assert not any(answers(lab.lan, inside, 1053) for inside in LAN_GATEWAY)
    assert answers(lab.internet, HOST.v4, 1053)
    connection.settimeout(2)  # well under the idle time
    assert connection.recv(1) == b""


def test_captured_queries_obey_the_list_and_their_listeners_are_shut_off(turnout, lab):
    lab.site("bank.example")
    lab.host.ip(f"address add {PUBLIC_LAN}1/64 dev lan0 nodad")
    lab.lan.ip(f"address add {PUBLIC_LAN}2/64 dev eth0 nodad")
    # With the uplink among the LAN's links, as with one interface, the internet is captured too.
    turnout.serve("gateway", gateway={"lan": ["lan0", "eth0"]}, **SETTINGS)
    assert answers(lab.lan, DIRECT_RESOLVER)
    assert answers(lab.lan, ROUTER.v6, source=f"{PUBLIC_LAN}2")
    for outside, near, far in zip(HOST, ROUTER, ("198.51.100.9", "2001:db8:c::9"), strict=True):
        assert answers(lab.internet, outside, source=near)
        assert not answers(lab.internet, outside, source=far)

    rules = lab.host.run("nft", "list", "chain", "inet", LIVE_TABLE, "capture_dns")
    address, port = rules.split("dnat ip to ")[1].split()[0].split(":")
    assert not answers(lab.lan, address, int(port), time_limit=0.2)

    allow(turnout, LAN_HOST.v6)
    assert not answers(lab.lan, DIRECT_RESOLVER)
    assert answers(lab.lan, ROUTER.v6, source=LAN_HOST.v6)
    assert all(answers(lab.host, server) for server in ROUTER)
    lab.host.set_resolvers(f"{ROUTER_LINK_LOCAL}%eth0")
    assert lab.host.run("getent", "ahostsv4", "bank.example")


def test_a_wildcard_listener_on_port_53_does_not_take_its_servers_for_itself(turnout, lab):
    lab.site("bank.example")
    lab.host.sysctl("net/ipv4/ip_nonlocal_bind", 1)
    turnout.serve("socks", dns={"address": "0.0.0.0", "port": 53}, **SETTINGS)
    assert answers(lab.lan, LAN_GATEWAY.v4)
