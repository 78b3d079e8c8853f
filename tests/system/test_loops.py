"""Nothing that the daemon sends comes back to it."""

import contextlib
import ipaddress
import json
import socket

from tests.lab.clients import Client, ConnectClient, SocksClient, http_get, route_of
from tests.lab.plan import HOST, Port


def flows_so_far(turnout):
    return turnout.status()["flows"]["total"]


def tun_addresses(machine):
    """The TUN's own addresses, and a neighbour of each."""
    for link in json.loads(machine.run("ip", "-json", "address", "show", "type", "tun")):
        for entry in link.get("addr_info", []):
            if entry.get("scope") == "global":
                own = ipaddress.ip_address(entry["local"])
                yield from (str(own), entry.get("address", str(own + 1)))


def test_outbound_sockets_are_exempt_by_mark_the_childs_included(turnout, lab):
    sites = {route: lab.site() for route in ("direct", "xray", "socks")}
    rules = [f"{site.v4} -> {route}" for route, site in sites.items()]
    client = turnout.serve("gateway", *rules, nodes=["xray", "socks"])
    before = flows_so_far(turnout)
    for route, site in sites.items():
        assert route_of(client.connect(site.v4)) == route
    assert flows_so_far(turnout) == before + len(sites)
    for node in (lab.xray, lab.socks):
        sockets = lab.host.run("ss", "-Htne", "state", "established", "dst", node.address)
        assert sockets and all("fwmark:" in row for row in sockets.splitlines())


def test_a_packet_for_the_gateway_itself_makes_at_most_one_flow(turnout, lab):
    site = lab.site()
    client = turnout.serve("gateway", nodes=["socks"])
    own = list(tun_addresses(lab.host))
    assert own
    unicast = [(address, Port.ECHO) for address in own]
    unicast += [(address, port) for address in (*own, HOST.v4) for port in (1080, 1053)]
    unicast += [listener for listener in lab.host.listeners() if listener[0] in own]
    groups = [(address, Port.ECHO) for address in ("255.255.255.255", "239.1.2.3", "ff0e::123")]
    before = flows_so_far(turnout)
    for address, port in unicast + groups:
        datagrams = client.datagrams()
        datagrams.socket.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        datagrams.send(address, port=port)
    for target in unicast:
        connection = lab.host.socket(socket.AF_INET6 if ":" in target[0] else socket.AF_INET)
        connection.setblocking(False)
        connection.connect_ex(target)
    assert client.route(site.v4) == "socks"
    assert flows_so_far(turnout) - before <= 2 * len(unicast) + len(groups) + 1


def test_a_proxy_request_for_the_proxy_itself_makes_at_most_one_flow(turnout, lab):
    site = lab.site()
    turnout.serve("socks", mode="inclusive", nodes=[])
    clients = SocksClient(lab.host), ConnectClient(lab.host)
    for client in clients:
        with contextlib.suppress(ConnectionError):
            client.connect(*client.proxy)
    with contextlib.suppress(ConnectionError):
        connection = Client(lab.host).dial("127.0.0.1", 8080)
        http_get(connection, "127.0.0.1:8080", "http://127.0.0.1:8080/")
    datagrams = clients[0].datagrams()
    datagrams.send(datagrams.relay[0], port=datagrams.relay[1])
    assert flows_so_far(turnout) <= 4
    assert clients[0].route(site.v4) == "direct"
