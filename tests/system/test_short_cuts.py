"""The gateway's fast paths carry, count and end flows just as the event loop does."""

import json
import socket

import pytest

from tests.lab.clients import Client, route_of
from tests.lab.plan import Port

# Fragments are joined on the event loop, where smaller datagrams could pass them, so they are last.
SIZES = [100] * 70 + [7, 0, 0, 100, 1200, 1200, 1, 3000, 3000]


def test_direct_udp_moves_in_order_and_is_counted_and_ended(turnout, lab):
    site = lab.site()
    turnout.serve("gateway", *site.addresses, nodes=["socks"], gateway={"lan": ["lan0"]})
    payloads = [bytes([number]) * size for number, size in enumerate(SIZES)]
    pairs = [(lab.host, site.v4), (lab.host, site.v6), (lab.lan, site.v4), (lab.lan, site.v6)]
    sockets = [(Client(machine).datagrams(), address) for machine, address in pairs]
    for datagrams, address in sockets:
        echoes = []
        for _ in range(2):  # the first burst overlaps the flow's verdict
            for payload in payloads:
                datagrams.send(address, payload)
            echoes += [datagrams.echo() for _ in payloads]
        assert [echo.payload for echo in echoes] == payloads * 2
        assert {(echo.sender, echo.seen.route) for echo in echoes} == {(address, "direct")}
        assert len({echo.seen.source_port for echo in echoes}) == 1
    flows = [each for each in json.loads(turnout("flows", "--json")) if each["transport"] == "udp"]
    assert [flow["sent"] for flow in flows] == [2 * sum(SIZES)] * len(pairs)
    assert all(flow["received"] > flow["sent"] for flow in flows)

    for address in site.addresses:
        turnout("st", "remove", address)
    lab.wire.forget()
    assert {datagrams.route(address) for datagrams, address in sockets} == {"socks"}
    assert not lab.wire.to(*site.addresses)


@pytest.mark.parametrize("offload", [True, False])
def test_tunnelled_udp_moves_in_order_and_is_counted_and_ended(turnout, lab, offload):
    site = lab.site()
    turnout.serve("gateway", nodes=["socks"], gateway={"lan": ["lan0"], "offload": offload})
    payloads = [bytes([number]) * size for number, size in enumerate(SIZES[40:], 1)]
    pairs = [(lab.host, site.v4), (lab.host, site.v6), (lab.lan, site.v4), (lab.lan, site.v6)]
    sockets = [(Client(machine).datagrams(), address) for machine, address in pairs]
    for datagrams, address in sockets:
        assert datagrams.route(address) == "socks"
        for payload in payloads:
            datagrams.send(address, payload)
        echoes = [datagrams.echo() for _ in payloads]
        assert [echo.payload for echo in echoes] == payloads
        assert {(echo.sender, echo.seen.route) for echo in echoes} == {(address, "socks")}
    flows = [each for each in json.loads(turnout("flows", "--json")) if each["transport"] == "udp"]
    assert [flow["sent"] for flow in flows] == [1 + sum(SIZES[40:])] * len(pairs)
    assert all(flow["received"] > flow["sent"] for flow in flows)
    for address in site.addresses:
        turnout("st", "add", address)
    assert {datagrams.route(address) for datagrams, address in sockets[:2]} == {"direct"}


def test_flows_that_are_dialled_natively_keep_their_names_and_end_with_their_rule(turnout, lab):
    site, settings = lab.site("news.example"), {"offload": True, "lan": ["lan0"]}
    turnout.serve("gateway", "bank.example", nodes=["xray"], gateway=settings)
    clients = [Client(machine) for machine in (lab.host, lab.lan)]
    assert [client.resolve(site.name, "AAAA") for client in clients] == [[site.v6]] * 2
    connections = [c.connect(host) for c in clients for host in (site.name, site.v6) * 3]
    assert {route_of(connection) for connection in connections} == {"xray"}
    flows = [each for each in json.loads(turnout("flows", "--json")) if each["transport"] == "tcp"]
    assert [(flow["name"], flow["action"]) for flow in flows] == [(site.name, "tunnel")] * 12
    turnout("st", "add", site.name, "--via", "block")
    for connection in connections:
        with pytest.raises(ConnectionResetError):
            connection.recv(1)


def test_sniffed_flows_keep_their_own_ends_and_the_listeners_take_nothing_else(turnout, lab):
    settings = {"offload": True, "sniff": "all"}
    turnout.serve("gateway", "bank.example", nodes=["socks"], gateway=settings)
    connections, port = {}, 0
    for address in (lab.site().v4, lab.site().v4):  # one source port, so NAT must move the second
        connection = connections[address] = lab.host.socket(socket.AF_INET)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        connection.bind(("", port))
        connection.connect((address, Port.ECHO))
        port = connection.getsockname()[1]
        assert route_of(connection) == "socks"
    flows = json.loads(turnout("flows", "--json"))
    assert sorted(flow["address"] for flow in flows) == sorted(connections)
    assert all(flow["client"].endswith(f":{port}") for flow in flows)

    tun = json.loads(lab.host.run("ip", "-j", "-4", "address", "show", "turnout0"))
    own = tun[0]["addr_info"][0]["local"]
    listening = lab.host.run("ss", "-Hltn", "src", own).splitlines()
    ports = [int(line.split()[3].rpartition(":")[2]) for line in listening]
    assert len(ports) == 3
    refusals = 0
    for each in ports:
        with pytest.raises((ConnectionError, TimeoutError)) as failure:
            stray = lab.host.socket(socket.AF_INET)
            stray.settimeout(2)
            stray.connect((own, each))
            stray.sendall(b"\xff")
            stray.recv(1)
        refusals += failure.errisinstance(ConnectionError)
    assert refusals == 2  # the third is the resolver's, which the firewall shields
