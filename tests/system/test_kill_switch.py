"""What passes in each state of the kill switch, with the gateway on and off."""

import signal
import socket

import pytest

from tests.lab.clients import REFUSED, Client, Datagrams, SocksClient, family_of, route_of
from tests.lab.machine import need, need_tun
from tests.lab.plan import HOST, LAN_HOST, ROUTER, ROUTER_LINK_LOCAL, Port
from tests.lab.probe import ask_around, knock

NTP = 123


@pytest.fixture(autouse=True)
def _needs():
    need("nft")
    need_tun()


def reaches(source, target, address):
    """Makes a connection from one machine to a new listener on another, and uses it both ways."""
    with target.socket(family_of(address)) as listener:
        listener.bind((address, 0))
        listener.listen()
        with Client(source).dial(address, listener.getsockname()[1]) as near:
            far, _ = listener.accept()
            with far:
                far.sendall(b"!")
                return near.recv(1) == b"!"


@pytest.mark.parametrize("gateway", [True, False], ids=["gateway", "proxy"])
@pytest.mark.parametrize("switch", ["off", "on", "lockdown"])
def test_each_state_passes_what_it_should(turnout, lab, switch, gateway):
    sites = {"listed": lab.site(), "learned": lab.site("bank.example"), "tunnelled": lab.site()}
    everything, tables = set(sites), {"listed", "learned"}
    running, crashed, stopped = {
        "off": (tables if gateway else everything, everything, everything),
        "on": (tables, tables, everything),
        "lockdown": (set(), set(), set()),
    }[switch]
    before = lab.host.state()
    rules = *sites["listed"].addresses, "bank.example"
    turnout.configure(*rules, nodes=["socks"], kill_switch=switch, gateway={"enabled": gateway})

    def passing(direct):
        lab.wire.forget()
        for site in sites.values():
            knock(lab.host, *site.addresses)
        ask_around(lab.host, "asked.example")
        for address in LAN_HOST:
            assert reaches(lab.host, lab.lan, address)
        for address in HOST:
            assert reaches(lab.vpn, lab.host, address)
        for kind, site in sites.items():
            for address in site.addresses:
                if kind in direct:
                    assert Client(lab.host).route(address) == "direct"
                assert bool(lab.wire.to(address)) == (kind in direct), (kind, address)
        asked_directly = any(
            each.port == 53 and b"\x05asked" in each.data for each in lab.wire.packets()
        )
        assert asked_directly == (direct == everything)

    turnout.start()
    for kind in ("A", "AAAA"):
        assert bool(Client(lab.host).resolve("bank.example", kind)) == (switch != "lockdown")
    passing(running)
    proxied = [SocksClient(lab.host).route(sites[kind].v4) for kind in ("tunnelled", "listed")]
    assert proxied == ["socks", REFUSED if switch == "lockdown" else "direct"]
    turnout.kill()
    passing(crashed)
    turnout.start()
    assert turnout.stop(signal.SIGUSR1) == 0
    passing(crashed)
    turnout.start()
    assert turnout.stop() == 0
    passing(stopped)
    if switch == "lockdown":
        turnout("down")
        passing(everything)
    assert lab.host.state() == before


def test_a_private_address_that_a_rule_takes_is_shut_after_a_crash(turnout, lab):
    by_network, by_name, by_port, free = "10.8.0.1", "10.9.0.1", "10.9.0.2", "10.9.0.3"
    lab.dns.set("wiki.example", "A", by_name)
    lab.dns.set("mail.example", "A", by_port)
    rules = "10.8.0.0/16 -> tunnel", "wiki.example -> tunnel", "mail.example port:4000 -> tunnel"
    client = turnout.serve("gateway", *rules, nodes=["socks"], kill_switch="on")
    assert client.resolve("wiki.example") + client.resolve("mail.example") == [by_name, by_port]
    turnout.kill()
    knock(lab.host, by_network, by_name, by_port, free)
    assert lab.wire.to(free) and not lab.wire.to(by_network, by_name, by_port)


def test_it_starts_with_every_node_down_and_a_direct_rule_sets_the_clock(turnout, lab):
    clock, other = lab.site("time.example"), lab.site()
    server = lab.internet.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((clock.v4, NTP))
    lab.xray.kill()
    nodes = ["xray", ("unnamed", "socks5://gone.example:1080")]
    client = turnout.serve(
        "gateway", "time.example", nodes=nodes, kill_switch="on", gateway={"offload": True}
    )
    (address,) = client.resolve(clock.name)
    asker = Datagrams(lab.host)
    asker.send(address, b"what time?", NTP)
    _, peer = server.recvfrom(100)
    server.sendto(b"noon", peer)
    assert peer[0] == HOST.v4 and asker.receive() == (clock.v4, NTP, b"noon")
    assert client.route(other.v4) == REFUSED and not lab.wire.to(other.v4)


def test_a_tunnelled_name_is_never_asked_on_the_uplink(turnout, lab):
    site = lab.site("secret.example")
    client = turnout.serve("gateway", kill_switch="on", gateway={"offload": True})
    assert site.v4 in lab.host.run("getent", "ahostsv4", site.name)
    for resolver in (*ROUTER, "127.0.0.53"):
        client.resolver = resolver, 53
        for tcp in (False, True):
            assert client.query(site.name, tcp=tcp).answer
    assert route_of(client.connect(site.name, Port.ECHO)) == "xray"
    assert lab.dns.routes(site.name) == {"xray"} and not lab.wire.shows(site.name)


def test_a_link_local_resolver_is_captured(turnout, lab):
    site = lab.site("secret.example")
    lab.host.set_resolvers(f"{ROUTER_LINK_LOCAL}%eth0")
    turnout.serve("gateway", kill_switch="on", gateway={"offload": True})
    found = lab.host.attempt("getent", "ahostsv6", site.name).stdout
    assert not lab.wire.shows(site.name)
    assert site.v6 in found
