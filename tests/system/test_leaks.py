"""With the kill switch on, nothing bound for the tunnel is ever seen on the uplink."""

import contextlib
import os
import signal
import socket
import threading

import pytest

from tests.hellos import quic_initials
from tests.lab.clients import REFUSED, SocksClient, family_of, http_get, route_of, trusting_tls
from tests.lab.plan import HOST, ROUTER, ROUTER_LINK_LOCAL, Port, Seen
from tests.lab.probe import RESOLVERS, Probe, ask_around, knock
from tests.waiting import eventually

GATEWAY = {"offload": True}


def open_flows(lab, client, named, sniffed):
    """Tunnelled sockets: TCP and UDP by an observed name, TLS and QUIC by a sniffed one."""

    def datagrams(address, port, packets):
        flow = lab.host.socket(family_of(address), socket.SOCK_DGRAM)
        flow.connect((address, port))
        for packet in packets:
            flow.send(packet)
        assert Seen.parse(flow.recv(4096).partition(b"\n")[0]).route == "xray"
        return flow

    for address in named.addresses:
        connection = client.connect(address)
        assert route_of(connection) == "xray"
        yield connection
        yield datagrams(address, Port.ECHO, [b"?"])
    for address in sniffed.addresses:
        connection = client.connect(address, Port.TLS)
        secured = trusting_tls().wrap_socket(connection, server_hostname="www.secret.example")
        assert http_get(secured, "www.secret.example").route == "xray"
        yield lab.exits.enter_context(secured)
        yield datagrams(address, Port.TLS, quic_initials("www.secret.example"))


@pytest.mark.parametrize("mode", ["exclusive", "inclusive"])
def test_a_continuous_probe_never_gets_out(turnout, lab, mode):
    named, numbered, sniffed = lab.site("secret.example"), lab.site(), lab.site()
    bank = lab.site("bank.example")
    rules = ["bank.example"] if mode == "exclusive" else ["secret.example", *numbered.addresses]
    client = turnout.serve("gateway", *rules, mode=mode, kill_switch="on", gateway=GATEWAY)
    assert client.resolve(named.name) + client.resolve(named.name, "AAAA") == [*named.addresses]
    flows = list(open_flows(lab, client, named, sniffed))

    def kill_the_engine():
        (engine,) = turnout.children()
        os.kill(engine, signal.SIGKILL)

    def reload():
        turnout.configure(
            *rules,
            "ads.example -> block",
            mode=mode,
            kill_switch="on",
            gateway=GATEWAY | {"enabled": True},
        )
        turnout("reload")

    def await_the_tunnel():
        eventually(lambda: client.route(named.v4) != REFUSED, "the tunnel is back")
        assert [client.route(address) for address in named.addresses] == ["xray"] * 2

    def stop_for_a_restart():
        assert turnout.stop(signal.SIGUSR1) == 0

    steps = [reload, turnout.kill, turnout.start, kill_the_engine, await_the_tunnel]
    steps += [stop_for_a_restart, turnout.start, await_the_tunnel]
    targets = (*named.addresses, *numbered.addresses)
    with Probe(lab.host, targets, "probe.secret.example", flows) as probe:
        for step in steps:
            step()
            probe.sweep()
            assert not lab.wire.to(*targets, *sniffed.addresses), step.__name__
            assert not lab.wire.shows("secret.example"), step.__name__
    assert client.route(bank.name) == "direct"


def test_the_probe_sees_every_kind_of_leak_with_the_switch_off(turnout, lab):
    site = lab.site()
    turnout.serve("gateway", nodes=["socks"], gateway=GATEWAY, kill_switch="off")
    with Probe(lab.host, site.addresses, "probe.secret.example") as probe:
        probe.sweep()
        assert not lab.wire.to(*site.addresses)
        turnout.kill()
        probe.sweep()
    packets = lab.wire.packets()
    for address, offset, ping in ((site.v4, 9, 1), (site.v6, 6, 58)):
        protocols = {each.data[offset] for each in packets if each.destination == address}
        assert protocols == {socket.IPPROTO_TCP, socket.IPPROTO_UDP, ping}
    asked = {each.destination for each in packets if b"\x06secret" in each.data}
    assert asked >= {*RESOLVERS, ROUTER_LINK_LOCAL}


def test_a_tunnelled_flow_stays_in_when_its_address_enters_a_bypass_table(turnout, lab):
    named, shared = lab.site("secret.example"), lab.site("news.example")
    client = turnout.serve(
        "gateway", "secret.example", mode="inclusive", kill_switch="on", gateway=GATEWAY
    )
    assert client.resolve(named.name) and client.resolve(named.name, "AAAA")
    flows = list(open_flows(lab, client, named, shared))
    assert client.resolve(shared.name) and client.resolve(shared.name, "AAAA")
    with Probe(lab.host, (), "probe.secret.example", flows) as probe:
        for step in (probe.sweep, turnout.kill, turnout.start):
            step()
            probe.sweep()
            assert not lab.wire.to(*shared.addresses), step.__name__


def test_a_proxy_client_cannot_outrun_the_names_that_a_new_start_reads_back(turnout, lab):
    site = lab.site("secret.example")
    client = turnout.serve(
        "gateway", site.name, mode="inclusive", nodes=["socks"], kill_switch="on", gateway=GATEWAY
    )
    assert client.resolve(site.name) == [site.v4]
    turnout.kill()
    starting = threading.Thread(target=turnout.start)
    starting.start()
    while starting.is_alive():
        with contextlib.suppress(OSError):
            SocksClient(lab.host).connect(site.v4).close()
        starting.join(0.01)
    assert SocksClient(lab.host).route(site.v4) == "socks" and not lab.wire.to(site.v4)


@pytest.mark.parametrize("switch", ["off", "on"])
def test_routes_are_no_way_round_the_tunnel(turnout, lab, switch):
    injected, bound, late, node = lab.site(), lab.site(), lab.site(), lab.xray.address
    lab.host.ip("route del ::/0", f"address del {HOST.v6}/64 dev eth0")
    client = turnout.serve("gateway", kill_switch=switch, gateway=GATEWAY)
    # The uplink's subnet is a public one, as on a network that claims a site's range as its LAN.
    targets = (*injected.addresses, *bound.addresses, late.v6, *ROUTER)

    def nothing_gets_out():
        knock(lab.host, *targets, node)
        knock(lab.host, *bound.addresses, node, link="eth0")
        ask_around(lab.host, "probe.secret.example")
        assert not lab.wire.shows("secret.example")
        assert not [each for each in lab.wire.to(node) if each[1] != 443]
        leaked = [each for each in lab.wire.packets() if each.destination in targets]
        neighbour_discovery = (b"\x87", b"\x88")
        assert not [each for each in leaked if each.data[40:41] not in neighbour_discovery]

    lab.wire.forget()
    lab.host.ip(
        f"address add {HOST.v6}/64 dev eth0 nodad",
        f"route add ::/0 via {ROUTER.v6}",
        *(f"route add {a} via {via}" for a, via in zip(injected.addresses, ROUTER, strict=True)),
    )
    nothing_gets_out()
    assert {client.route(address) for address in (*injected.addresses, late.v6)} == {"xray"}
    nothing_gets_out()
    if switch == "on":
        turnout.kill()
        eventually(lambda: not lab.host.pids(), "the engine has gone")
        lab.wire.forget()
        knock(lab.host, node)
        with lab.host.socket(socket.AF_INET) as impostor:
            impostor.setblocking(False)
            impostor.connect_ex((node, 443))
        nothing_gets_out()
        assert not lab.wire.to(node)
