"""Every ingress carries every kind of flow, whole, on the route that the rules name."""

import socket

import pytest

from tests.lab.clients import INGRESSES, REFUSED, Client, http_get, read_seen, route_of
from tests.lab.plan import Port

NODE_KINDS = ["xray", "socks", "http"]


def address_rules(sites):
    return [
        f"{address} -> {action}" for action, site in sites.items() for address in site.addresses
    ]


@pytest.mark.parametrize("ingress", INGRESSES)
def test_tcp_takes_its_route_in_both_families_and_arrives_whole(turnout, lab, ingress):
    sites = {action: lab.site() for action in ("direct", *NODE_KINDS, "block")}
    client = turnout.serve(ingress, *address_rules(sites), nodes=NODE_KINDS)
    blocked = sites.pop("block")
    for route, site in sites.items():
        assert [client.bulk(address) for address in site.addresses] == [route, route]
        assert bool(lab.wire.to(*site.addresses)) == (route == "direct")
    assert [client.route(address) for address in blocked.addresses] == [REFUSED, REFUSED]
    assert not lab.wire.to(*blocked.addresses)


@pytest.mark.parametrize("ingress", INGRESSES)
def test_half_closed_and_silent_connections_live_on(turnout, lab, ingress):
    sites = {action: lab.site() for action in ("direct", *NODE_KINDS)}
    client = turnout.serve(ingress, *address_rules(sites), nodes=NODE_KINDS)
    silent, half_closed = [], []
    for route, site in sites.items():
        for address in site.addresses:
            silent.append((route, client.connect(address)))
            half_closed.append((route, client.connect(address, Port.SLOW)))
            half_closed[-1][1].sendall(b"answer later\n")
            if route != "xray":  # Xray never tells the server that the client has finished
                half_closed.append((route, client.connect(address)))
    for _, connection in half_closed:
        connection.shutdown(socket.SHUT_WR)
    for route, connection in half_closed:
        assert read_seen(connection).route == route
    for route, connection in half_closed:
        assert route == "xray" or connection.recv(1) == b""
    for route, connection in silent:
        assert route_of(connection) == route


@pytest.mark.parametrize("ingress", ["socks", "gateway"])
def test_one_udp_socket_gets_a_verdict_for_each_destination(turnout, lab, ingress):
    sites = {action: lab.site() for action in ("block", "direct", "xray", "socks")}
    named = lab.site("www.news.example")
    client = turnout.serve(ingress, *address_rules(sites), nodes=["xray", "socks"])
    blocked, datagrams = sites.pop("block"), client.datagrams()
    for address in blocked.addresses:
        datagrams.send(address)
    for route, site in sites.items():
        for address in site.addresses:
            assert datagrams.route(address) == route
            datagrams.send(address, bytes(range(250)) * 5)
            assert datagrams.echo().payload == bytes(range(250)) * 5
        assert bool(lab.wire.to(*site.addresses)) == (route == "direct")

    resolver = sites["xray"].v4
    assert datagrams.resolve(named.name, resolver) == [named.v4]
    assert lab.dns.routes(named.name) == {"xray"}
    assert datagrams.route(sites["direct"].v4) == "direct"
    assert not lab.wire.to(*blocked.addresses)


def test_each_request_on_a_kept_http_connection_is_judged_by_its_own_host(turnout, lab):
    bank, news, ads = (lab.site(f"{name}.example") for name in ("bank", "news", "ads"))
    turnout.serve("connect", "bank.example", "ads.example -> block")
    connection = Client(lab.host).dial("127.0.0.1", 8080)
    for site, route in ((bank, "direct"), (news, "xray"), (bank, "direct")):
        seen = http_get(connection, site.name, f"http://{site.name}/")
        assert seen.route == route and seen.destination in site.addresses
    with pytest.raises(ConnectionRefusedError):
        http_get(connection, ads.name, f"http://{ads.name}/")
    assert not lab.wire.to(*news.addresses, *ads.addresses)
