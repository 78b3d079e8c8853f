"""`protocol:` and `source-port:` rules at every way in."""

import json
import socket

import pytest

from tests.first_bytes import DHT, HANDSHAKE, STUN, utp
from tests.hellos import quic_initials
from tests.lab.clients import (
    REFUSED,
    Client,
    ConnectClient,
    SocksClient,
    http_get,
    read_seen,
    route_of,
)
from tests.lab.plan import Port
from tests.lists.test_operators import OPERATORS
from tests.waiting import eventually

RULES = (
    "protocol:bittorrent,quic -> tunnel",
    "protocol:ssh -> block",
    "bank.example protocol:http -> tunnel",
)


def stream_route(client, host, data):
    with client.connect(host) as connection:
        connection.sendall(data + b"\n")
        try:
            return read_seen(connection).route
        except ConnectionError:
            return REFUSED


def datagram_route(client, address, *payloads):
    datagrams = client.datagrams()
    for payload in payloads:
        datagrams.send(address, payload)
    return datagrams.echo().seen.route


@pytest.mark.parametrize("offload", [True, False])
def test_the_first_bytes_decide_on_any_port(turnout, lab, offload):
    gateway = {"offload": offload, "lan": ["lan0"]}
    own = turnout.serve("gateway", *RULES, mode="inclusive", nodes=["socks"], gateway=gateway)
    socks, connect = SocksClient(lab.host), ConnectClient(lab.host)
    peer, other = lab.site(), lab.site("other.example")
    bank = lab.site("bank.example")
    own.resolve("other.example")  # it must not enter a bypass table
    for client in (own, Client(lab.lan), socks, connect):
        for host in (*peer.addresses, "other.example"):
            assert stream_route(client, host, HANDSHAKE) == "socks"
            assert stream_route(client, host, b"SSH-2.0-secret") == REFUSED
        for host in (other.v4, "other.example"):
            assert stream_route(client, host, b"in the open") == "direct"
            assert read_seen(client.connect(host, Port.BANNER)).route == "direct"
        assert http_get(client.connect(bank.v4, Port.HTTP), "bank.example").route == "socks"
        assert client.https("bank.example").route == "direct"
        if client is not connect:
            for first in ([DHT], [utp(4)], quic_initials("a.example")):
                assert datagram_route(client, peer.v4, *first) == "socks"
            assert datagram_route(client, other.v4, STUN) == "direct"
    plain = lab.host.socket(socket.AF_INET)
    plain.connect(("127.0.0.1", 8080))
    assert http_get(plain, "bank.example", "http://bank.example/").route == "socks"
    # The lab's node does not encrypt, so only what went straight to a site counts.
    sites = (*peer.addresses, *other.addresses)
    direct = b"".join(each.data for each in lab.wire.packets() if each.destination in sites)
    assert b"in the open" in direct
    assert b"BitTorrent" not in direct and b"secret" not in direct and DHT not in direct

    # A client that is slow to begin is still judged by what it sends.
    for client in (own, socks):
        late = lab.site()
        connection = client.connect(late.v4)
        eventually(lambda late=late: lab.wire.to(late.v4))
        connection.sendall(HANDSHAKE + b"\n")
        assert read_seen(connection).route == "socks"


def test_an_operators_addresses_take_its_route(turnout, lab, tmp_path):
    (tmp_path / "asn.mmdb").write_bytes(OPERATORS)  # AS64497 has the sites' IPv4 addresses
    settings = {"asn": str(tmp_path / "asn.mmdb"), "gateway": {"offload": True}}
    own = turnout.serve("gateway", "asn:64497", mode="inclusive", nodes=["socks"], **settings)
    site = lab.site()
    for client in (own, SocksClient(lab.host)):
        for address, route in ((site.v4, "socks"), (site.v6, "direct")):
            assert stream_route(client, address, b"hello") == route
            assert datagram_route(client, address, b"hello") == route


def test_source_ports_and_explain(turnout, lab):
    rules = (
        "source-port:5000-5100 -> tunnel",
        "port:9 not protocol:tls -> block",
        "not protocol:bittorrent -> direct",
        "protocol:bittorrent -> tunnel",
    )
    gateway = {"offload": True}
    turnout.serve("gateway", *rules, mode="inclusive", nodes=["socks"], gateway=gateway)
    site = lab.site()
    for port, route in ((5000, "socks"), (5101, "direct")):
        connection = lab.host.socket(socket.AF_INET)
        connection.bind(("", port))
        connection.connect((site.v4, Port.ECHO))
        assert route_of(connection) == route
        datagrams = Client(lab.host).datagrams()
        datagrams.socket.bind(("::", port))
        assert datagrams.route(site.v4) == route

    # `not protocol:` is judged by the bytes too, even if they come one at a time.
    own = Client(lab.host)
    assert stream_route(own, site.v4, b"in the open") == "direct"
    connection = own.connect(site.v4)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in HANDSHAKE + b"\n":
        connection.sendall(bytes([byte]))
    assert read_seen(connection).route == "socks"

    def explain(*flags):
        return json.loads(turnout("explain", f"{site.v4}:9", "--json", *flags))

    assert explain("--source-port", "5050")["rule"] == 1
    assert explain("--protocol", "tls")["action"] == "direct"
    unasked = explain()
    assert unasked["action"] == "block" and "--protocol" in " ".join(unasked["notes"])


def test_the_hello_check_knows_the_protocol_and_the_source_port(turnout, lab):
    rules = (
        "bank.example",
        "news.example protocol:http -> block",
        "ads.example source-port:5000 -> block",
    )
    rules += ("news.example", "ads.example")
    client = turnout.serve("gateway", *rules, nodes=["socks"], gateway={"offload": True})
    site = lab.site("bank.example")
    client.resolve("bank.example")
    assert client.https(site.v4, "news.example").route == "direct"
    assert http_get(client.connect(site.v4, Port.HTTP), "ads.example").route == "direct"
    bound = lab.host.socket(socket.AF_INET)
    bound.bind(("", 5000))
    bound.connect((site.v4, Port.HTTP))
    unbound = client.connect(site.v4, Port.HTTP)
    lab.wire.forget()
    for connection, name in ((bound, "ads.example"), (unbound, "news.example")):
        with pytest.raises(ConnectionError):
            http_get(connection, name)
        assert not lab.wire.shows(name)


def test_a_quic_flow_keeps_its_tunnel_through_a_reload_and_a_crash(turnout, lab):
    settings = {"mode": "inclusive", "nodes": ["socks", "wireguard"], "gateway": {"offload": True}}
    client = turnout.serve("gateway", "protocol:quic", **settings)
    site, datagrams = lab.site(), client.datagrams()
    datagrams.send(site.v4, quic_initials("a.example", parts=1)[0])
    assert datagrams.echo().seen.route == "socks"
    turnout("node", "use", "wireguard")
    assert datagrams.route(site.v4) == "wireguard"
    turnout("node", "use", "socks")
    assert datagrams.route(site.v4) == "socks"
    turnout.kill()
    datagrams.send(site.v4)
    turnout.start()
    datagrams.send(site.v4)
    control = lab.site()
    assert client.datagrams().route(control.v4) == "direct"
    assert lab.wire.to(control.v4) and not lab.wire.to(site.v4)
