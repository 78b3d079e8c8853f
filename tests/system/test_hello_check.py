"""A name that was resolved out of sight does not ride on the address of a direct name."""

import contextlib
import itertools
import socket

import pytest

from tests.hellos import client_hello, crypto_frame, handshake, quic_initial, quic_initials
from tests.lab.clients import Client, SocksClient, http_get, trusting_tls
from tests.lab.plan import Port
from tests.system.test_sniffing import fetch_in_pieces
from tests.waiting import eventually
from turnout.tun.queue_linux import MAX_QUEUED

NUMBERS = itertools.count()
HIDDEN = "news.example"
REQUEST = b"GET / HTTP/1.1\r\nHost: news.example\r\n\r\n"
SO_SNDBUFFORCE = 32
GATEWAY = {"offload": True, "lan": ["lan0"]}
# A port rule that comes first keeps every address out of the bypass tables.
CARRIERS = {"bypass table": (), "hand-off": ("port:7 -> block",)}


def learned(lab, client):
    name = f"www{next(NUMBERS)}.bank.example"
    site = lab.site(name)
    assert (client.resolve(name), client.resolve(name, "AAAA")) == ([site.v4], [site.v6])
    return site


def halves(hello):
    middle = hello.index(b".example")
    return hello[:middle], hello[middle:]


def seen_directly(lab, site, data):
    return any(data in p.data for p in lab.wire.packets() if p.destination in site.addresses)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_tunnelled_names_hello_is_not_sent_and_the_next_try_is_tunnelled(turnout, lab, carrier):
    turnout.serve("gateway", *CARRIERS[carrier], "bank.example", gateway=GATEWAY)
    for client in (Client(lab.host), Client(lab.lan)):
        for port, fetch in (
            (Port.TLS, lambda connection, name: fetch_in_pieces(connection, name, halves)),
            (Port.HTTP, http_get),
        ):
            site = learned(lab, client)
            for address in site.addresses:
                assert fetch(client.dial(address, port), site.name).route == "direct"
                with pytest.raises(ConnectionError):
                    fetch(client.dial(address, port), HIDDEN)
                assert fetch(client.dial(address, port), HIDDEN).route == "xray"
                assert fetch(client.dial(address, port), site.name).route == "direct"
            assert seen_directly(lab, site, b"bank") and not seen_directly(lab, site, b"news")


@pytest.mark.parametrize("carrier", CARRIERS)
def test_quic_is_checked_too(turnout, lab, carrier):
    turnout.serve("gateway", *CARRIERS[carrier], "bank.example", gateway=GATEWAY)
    for client in (Client(lab.host), Client(lab.lan)):
        site = learned(lab, client)
        datagrams, initials = client.datagrams(), quic_initials(site.name)
        for packet in initials:
            datagrams.send(site.v4, packet, Port.TLS)
        assert {datagrams.echo().seen.route for _ in initials} == {"direct"}

        datagrams, initials = client.datagrams(), quic_initials(HIDDEN)
        datagrams.socket.settimeout(0.3)

        def route(datagrams=datagrams, initials=initials, site=site):
            for packet in initials:
                datagrams.send(site.v4, packet, Port.TLS)
            try:
                return datagrams.echo().seen.route
            except TimeoutError:
                return None

        assert eventually(route, "the hello is answered") == "xray"
        assert not any(seen_directly(lab, site, packet[:100]) for packet in initials)


def test_a_hello_for_a_direct_names_cname_target_takes_its_own_route(turnout, lab):
    client = turnout.serve("gateway", "bank.example", gateway=GATEWAY)
    site = lab.site(HIDDEN)
    lab.dns.alias("cdn.bank.example", HIDDEN)
    assert client.resolve("cdn.bank.example") == client.resolve(HIDDEN) == [site.v4]
    assert client.https(site.v4, "cdn.bank.example").route == "direct"
    with pytest.raises(ConnectionError):
        client.https(site.v4, HIDDEN)
    assert client.https(site.v4, HIDDEN).route == "xray"


def test_a_hello_on_another_port_is_checked_and_other_protocols_need_no_daemon(turnout, lab):
    client = turnout.serve("gateway", "bank.example", gateway=GATEWAY)
    site = learned(lab, client)
    checked = trusting_tls().wrap_socket(client.dial(site.v4, Port.TLS), server_hostname=site.name)
    with checked, turnout.frozen():
        assert http_get(checked, site.name).route == client.route(site.v4) == "direct"
    for hello in (client_hello(HIDDEN), REQUEST):
        site = learned(lab, client)
        connection = client.dial(site.v4, Port.ECHO)
        connection.sendall(hello)
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
        assert not seen_directly(lab, site, b"news")


def test_a_relayed_flow_is_checked_at_once(turnout, lab):
    client = turnout.serve("gateway", "bank.example", gateway={"offload": False})
    for each in (client, SocksClient(lab.host)):
        site = learned(lab, client)
        assert each.https(site.v4, HIDDEN).route == "xray"
        assert each.https(site.v4, site.name).route == "direct"


def test_after_a_crash_a_hello_waits_and_other_bypassed_traffic_passes(turnout, lab):
    client = turnout.serve("gateway", "bank.example", gateway=GATEWAY)
    site = learned(lab, client)
    turnout.kill()
    lab.wire.forget()
    waiting = lab.host.socket(socket.AF_INET)
    waiting.setblocking(False)
    waiting.connect_ex((site.v4, Port.TLS))
    client.dial(site.v4, Port.ECHO).sendall(client_hello(HIDDEN))
    client.dial(site.v4, Port.ECHO).sendall(REQUEST)
    client.datagrams().send(site.v4, quic_initials(HIDDEN)[0], Port.TLS)
    assert client.route(site.v4) == "direct"
    assert set(lab.wire.to(site.v4)) == {(site.v4, Port.ECHO)}
    assert not seen_directly(lab, site, b"news")


def test_a_second_quic_connection_from_one_socket_is_checked_too(turnout, lab):
    turnout.serve("gateway", "bank.example", gateway=GATEWAY)
    for client in (Client(lab.host), Client(lab.lan)):
        site, datagrams = learned(lab, client), client.datagrams()
        datagrams.send(site.v4, quic_initials(site.name, parts=1)[0], Port.TLS)
        assert datagrams.echo().seen.route == "direct"
        hello = quic_initial(crypto_frame(0, handshake(HIDDEN.encode())), b"another!")
        datagrams.socket.settimeout(0.3)

        def route(datagrams=datagrams, site=site, hello=hello):
            datagrams.send(site.v4, hello, Port.TLS)
            with contextlib.suppress(TimeoutError):
                return datagrams.echo().seen.route

        assert eventually(route, "the hello is answered") == "xray"
        assert not seen_directly(lab, site, hello[:100])


def test_a_lan_hosts_hello_is_checked_when_its_first_segment_is_lost(turnout, lab):
    turnout.serve("gateway", "bank.example", gateway=GATEWAY)
    client = Client(lab.lan)
    site = learned(lab, client)
    for name in (site.name, HIDDEN):
        connection = client.dial(site.v4, Port.HTTP)
        lab.host.run(
            "nft",
            "table inet lossy { chain in { type filter hook prerouting priority -500; "
            "tcp dport 80 @th,256,24 0x474554 drop; }; }",  # GET
        )
        connection.sendall(b"GET / HTTP/1.1\r\n")
        connection.sendall(f"Host: {name}\r\n\r\n".encode())
        lab.host.run("nft", "delete table inet lossy")
        if name == HIDDEN:
            with pytest.raises(ConnectionResetError):
                connection.recv(1)
        else:
            assert connection.recv(12) == b"HTTP/1.1 200"
    assert seen_directly(lab, site, b"bank") and not seen_directly(lab, site, b"news")


def test_the_rest_of_a_hello_does_not_pass_when_the_queue_had_no_room_for_its_start(turnout, lab):
    client = turnout.serve("gateway", "bank.example", gateway=GATEWAY)
    site, crowded = learned(lab, client), learned(lab, client)
    connection, datagrams = Client(lab.lan).dial(site.v4, Port.HTTP), client.datagrams()
    datagrams.socket.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, 64 << 20)
    start, rest = halves(client_hello(HIDDEN))
    with turnout.frozen():
        for _ in range(MAX_QUEUED):
            datagrams.send(crowded.v4, b"\xe0\0\0\0\1", Port.COVER)
        connection.sendall(start)
        lab.host.run(
            "nft",
            "table inet lossy { chain in { type filter hook prerouting priority -500; "
            "tcp dport 80 @th,256,16 0x1603 drop; }; }",  # the rest overtakes a resent start
        )
    assert http_get(client.dial(site.v4, Port.HTTP), site.name).route == "direct"
    connection.sendall(rest)
    lab.host.run("nft", "delete table inet lossy")
    with pytest.raises(ConnectionResetError):
        connection.recv(1)
    assert seen_directly(lab, site, b"bank") and not seen_directly(lab, site, b"news")
    assert not seen_directly(lab, site, rest)


def test_a_connection_does_not_get_the_verdict_of_the_last_one_from_its_port(turnout, lab):
    """Linux numbers such a connection's bytes from 64 KiB after the end of the last one's."""
    client = turnout.serve("gateway", "bank.example", gateway=GATEWAY)
    site = learned(lab, client)

    def request(name):
        with lab.host.socket(socket.AF_INET) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.bind(("", 20_000))
            connection.connect((site.v4, Port.ECHO))
            for part in halves(client_hello(name)):
                connection.sendall(part)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(4096):
                pass

    request(site.name)
    with pytest.raises(OSError, match=r"reset|Broken pipe|not connected"):
        request(HIDDEN)
    assert seen_directly(lab, site, b"bank") and not seen_directly(lab, site, b"news")
