"""What holds with no setting beyond the gateway."""

import contextlib
import os
import shutil
import socket
import sys

import dns.message
import pytest

from tests.lab.clients import Client, addresses_in, read_exactly
from tests.lab.machine import need
from tests.lab.plan import DIRECT_RESOLVER, HOST, Port, Seen
from tests.lab.probe import knock
from tests.waiting import eventually
from turnout.tun.crafting import datagram

OFFLOAD = {"offload": True}


def leaks(lab):
    site = lab.site()
    knock(lab.host, *site.addresses)
    return bool(lab.wire.to(*site.addresses))


@pytest.mark.parametrize(("settings", "opens"), [({}, False), ({"kill_switch": "off"}, True)])
def test_a_crash_opens_the_network_only_if_that_was_chosen(turnout, lab, settings, opens):
    turnout.serve("gateway", nodes=["socks"], gateway=OFFLOAD, **settings)
    turnout.kill()
    assert leaks(lab) == opens


def test_the_kill_switch_follows_the_gateway_until_it_is_set(turnout, lab):
    before = lab.host.state()
    turnout.serve("gateway", nodes=["socks"], gateway=OFFLOAD)
    assert turnout.status()["kill_switch"] == "on"
    turnout("gateway", "off")
    assert (turnout.status()["kill_switch"], lab.host.state()) == ("off", before)
    turnout("gateway", "on", "--revert-after", "1h")
    assert turnout.status()["kernel"]["guard"]


def test_the_boot_guard_follows_the_gateway_too(turnout, lab):
    for enabled, opens in (("false", True), ("true", False)):
        turnout.config.write_text(f"gateway: {{enabled: {enabled}}}\n")
        turnout("service", "guard")
        assert leaks(lab) == opens


def ask_from(lab, port, name):
    with lab.host.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
        client.bind((HOST.v4, port))
        client.sendto(dns.message.make_query(name, "A").to_wire(), (DIRECT_RESOLVER, 53))
        return addresses_in(dns.message.from_wire(client.recv(512)))


def test_a_query_from_a_port_that_the_daemon_has_just_used_is_captured(turnout, lab):
    bank, news = lab.site("bank.example"), lab.site("news.example")
    turnout.serve("gateway", bank.name, nodes=["socks"], gateway=OFFLOAD)
    assert Client(lab.host).resolve(bank.name) == [bank.v4]
    (asked,) = (each for each in lab.dns.questions if each.name == bank.name)
    assert ask_from(lab, asked.seen.source_port, news.name) == [news.v4]
    assert lab.dns.routes(news.name) == {"socks"}


def test_the_daemon_can_ask_from_a_port_that_a_program_has_just_used(turnout, lab):
    bank = lab.site("bank.example")
    turnout.serve("gateway", bank.name, "ads.example -> block", nodes=["socks"], gateway=OFFLOAD)
    for port in range(40000, 40016):
        assert ask_from(lab, port, "ads.example") == []
    lab.host.sysctl("net/ipv4/ip_local_port_range", "40000 40015")
    assert ask_from(lab, 41000, bank.name) == [bank.v4]


def test_a_datagram_on_port_53_that_is_not_dns_follows_the_rules(turnout, lab):
    direct, tunnelled = lab.site(), lab.site()
    gateway = OFFLOAD | {"lan": ["lan0"]}
    turnout.serve("gateway", *direct.addresses, nodes=["socks"], gateway=gateway)
    for machine in (lab.host, lab.lan):
        greeting = b"\1\0\0\0 of another protocol, from " + machine.name.encode()
        for address in (*tunnelled.addresses, *direct.addresses):
            Client(machine).datagrams().send(address, greeting, 53)

        def sent_to(greeting=greeting):
            return {each.destination for each in lab.wire.packets() if greeting in each.data}

        expected = {*direct.addresses, lab.socks.address}
        eventually(lambda expected=expected: sent_to() == expected, "each has taken its route")


def test_a_stream_on_port_53_that_is_not_dns_follows_the_rules(turnout, lab):
    lab.internet.ip("route add local 203.0.114.0/24 dev lo")
    gateway = OFFLOAD | {"lan": ["lan0"]}
    turnout.serve("gateway", "203.0.114.1", "203.0.114.2 -> block", nodes=[], gateway=gateway)
    lab.internet.run(
        need("nft"),
        "add table ip t { chain c { type nat hook prerouting priority 0; "
        "ip daddr 203.0.114.0/24 tcp dport 53 dnat to :9000; }; }",
    )
    server = lab.internet.socket(socket.AF_INET)
    server.bind(("0.0.0.0", 9000))
    server.listen()
    for client in (Client(lab.host), Client(lab.lan)):
        for greeting in (b"SSH-2.0-x\r\n", b"\0\x0e\x38 openvpn hello", bytes(range(1, 256)) * 20):
            connection = client.dial("203.0.114.1", 53)
            connection.sendall(greeting)
            with server.accept()[0] as accepted:
                assert read_exactly(accepted, len(greeting)) == greeting
                accepted.sendall(b"!")
            assert connection.recv(1) == b"!"
        connection = client.dial("203.0.114.2", 53)
        connection.sendall(b"SSH-2.0-x\r\n")
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
        client.resolver = "203.0.114.1", 53
        assert client.query("bank.example", tcp=True).question


SEND_FROM_PORT = """
import socket, sys
with socket.socket(type=socket.SOCK_DGRAM) as sender:
    sender.settimeout(10)
    sender.bind(("", 25000))
    for _ in range(3):
        sender.sendto(b"?", (sys.argv[1], int(sys.argv[2])))
        print(sender.recv(999).decode().split("\\n")[0])
"""


@pytest.mark.parametrize("offload", [True, False])
def test_a_program_does_not_inherit_the_last_ones_verdict_on_its_port(turnout, lab, offload):
    site, python = lab.site(), os.path.realpath(sys.executable)
    programs = {
        route: shutil.copy(python, lab.folder / f"{route}-app")
        for route in ("direct", "socks", "wireguard", "xray")
    }
    rules = [f"process:{route}-app -> {route}" for route in programs]
    turnout.serve(
        "gateway", *rules, nodes=["xray", "socks", "wireguard"], gateway={"offload": offload}
    )
    order = "direct", "socks", "direct", "wireguard", "socks", "xray", "wireguard", "direct"
    for route in order:
        home = {"PYTHONHOME": sys.base_prefix}
        seen = lab.host.run(programs[route], "-c", SEND_FROM_PORT, site.v4, +Port.ECHO, env=home)
        assert {Seen.parse(line.encode()).route for line in seen.splitlines()} == {route}


def test_a_late_answer_does_not_keep_its_port_from_asking(turnout, lab):
    news = lab.site("news.example")
    turnout.serve("gateway", nodes=["socks"], gateway=OFFLOAD)
    late = dns.message.make_response(dns.message.make_query("old.example", "A")).to_wire()
    resolver = lab.internet.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    with lab.host.socket(socket.AF_INET, socket.SOCK_DGRAM) as witness:
        witness.bind((HOST.v4, 40001))
        resolver.sendto(datagram((DIRECT_RESOLVER, 53), (HOST.v4, 40000), late), (HOST.v4, 0))
        resolver.sendto(datagram((DIRECT_RESOLVER, 99), (HOST.v4, 40001), b"!"), (HOST.v4, 0))
        assert witness.recv(9) == b"!"
    assert ask_from(lab, 40000, news.name) == [news.v4]


def test_a_late_answer_does_not_open_its_port_for_direct_queries(turnout, lab):
    news = lab.site("news.example")
    turnout.serve("gateway", nodes=["socks"], gateway=OFFLOAD)
    resolver = lab.internet.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    with lab.host.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
        client.bind((HOST.v4, 40000))
        resolver.sendto(datagram((DIRECT_RESOLVER, 53), (HOST.v4, 40000), b"late"), (HOST.v4, 0))
        assert client.recv(9) == b"late"
        with contextlib.suppress(PermissionError):
            query = dns.message.make_query("news.example", "A").to_wire()
            client.sendto(query, (DIRECT_RESOLVER, 53))
    turnout.kill()
    turnout.start()
    assert ask_from(lab, 40000, news.name) == [news.v4]
    assert lab.dns.routes(news.name) == {"socks"}
