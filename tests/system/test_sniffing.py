"""The gateway reads a name from a flow's first bytes, and uses it only to pick the route."""

import ssl
import time

import pytest

from tests.hellos import quic_initials
from tests.lab.clients import INGRESSES, http_get, read_seen, trusting_tls
from tests.lab.plan import Port, Seen


def as_records(hello, size):
    body = hello[5:]
    parts = (body[start : start + size] for start in range(0, len(body), size))
    return [hello[:3] + len(part).to_bytes(2) + part for part in parts]


def fetch_in_pieces(connection, name, cut):
    """Sends a real hello as the pieces `cut` makes of it. TLS fails if the relay alters a byte."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    context = trusting_tls()
    context.set_alpn_protocols([letter * 250 for letter in "abcdefgh"])  # outgrows one packet
    tls = context.wrap_bio(incoming, outgoing, server_hostname=name)
    with pytest.raises(ssl.SSLWantReadError):
        tls.do_handshake()
    for piece in cut(outgoing.read()):
        connection.sendall(piece)
        time.sleep(0.005)  # lets each piece arrive by itself

    def complete(step):
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                connection.sendall(outgoing.read())
                received = connection.recv(65536)
                assert received, "the connection ended"
                incoming.write(received)

    complete(tls.do_handshake)
    tls.write(b"GET / HTTP/1.1\r\n\r\n")
    return Seen.parse(complete(tls.read).partition(b"\r\n\r\n")[2])


def test_the_name_is_found_however_a_tls_hello_is_cut(turnout, lab):
    client = turnout.serve("gateway", "bank.example", nodes=["socks"])

    def inside_the_name(hello):
        middle = hello.index(b".example")
        return hello[:middle], hello[middle:]

    cuts = [
        inside_the_name,
        lambda hello: [*(hello[n : n + 1] for n in range(10)), hello[10:-1], hello[-1:]],
        lambda hello: as_records(hello, 130),
        lambda hello: [b"".join(as_records(hello, 61))],
    ]
    for cut in cuts:
        for name, route in (("www.bank.example", "direct"), ("www.news.example", "socks")):
            for address in lab.site().addresses:
                seen = fetch_in_pieces(client.connect(address, Port.TLS), name, cut)
                assert (seen.route, seen.destination) == (route, address)


def test_the_name_is_found_in_reordered_quic_initials_which_all_arrive(turnout, lab):
    client = turnout.serve("gateway", "bank.example")
    for version in (1, 2):
        for name, route in (("www.bank.example", "direct"), ("www.news.example", "xray")):
            site = lab.site()
            for address in site.addresses:
                datagrams = client.datagrams()
                initials = quic_initials(name, version=version, parts=3)
                for packet in reversed(initials):
                    datagrams.send(address, packet, Port.TLS)
                echoes = [datagrams.echo() for _ in initials]
                assert {(echo.seen.route, echo.sender) for echo in echoes} == {(route, address)}
                assert sorted(echo.payload for echo in echoes) == sorted(initials)
            assert bool(lab.wire.to(*site.addresses)) == (route == "direct")


@pytest.mark.parametrize("ingress", INGRESSES)
def test_a_server_that_speaks_first_is_heard_by_a_silent_client(turnout, lab, ingress):
    settled, open_to_names = lab.site(), lab.site()
    rules = *settled.addresses, "bank.example"
    client = turnout.serve(ingress, *rules, gateway={"sniff": "all"})
    for site, route in ((settled, "direct"), (open_to_names, "xray")):
        for address in site.addresses:
            assert read_seen(client.connect(address, Port.BANNER)).route == route


def test_a_slow_tls_client_keeps_its_name(turnout, lab):
    client = turnout.serve("gateway", "bank.example", nodes=["socks"], gateway={"sniff": "all"})
    connection = client.connect(lab.site().v4, Port.TLS)
    time.sleep(0.5)
    assert fetch_in_pieces(connection, "www.bank.example", lambda hello: [hello]).route == "direct"


def test_a_name_picks_the_route_and_never_the_destination(turnout, lab):
    routes = {lab.site("www.bank.example"): "direct", lab.site("www.news.example"): "xray"}
    pinned, blocked = lab.site(), lab.site()
    rules = f"{pinned.v4} -> tunnel", f"{blocked.v4} -> block", "bank.example"
    client = turnout.serve("gateway", *rules)
    for claimed, route in routes.items():
        for address in lab.site().addresses:
            over_tls = client.https(address, claimed.name)
            over_http = http_get(client.connect(address, Port.HTTP), claimed.name)
            for seen in (over_tls, over_http):
                assert (seen.route, seen.destination) == (route, address)
        assert not lab.dns.routes(claimed.name)

    # Nor does a name learned from DNS, once its record has moved on.
    earlier = lab.site("moved.news.example")
    assert client.resolve(earlier.name) == [earlier.v4]
    lab.site(earlier.name)
    assert client.https(earlier.v4, earlier.name).destination == earlier.v4

    # Any program can claim a direct name, so an earlier address rule is what pins an address.
    assert client.https(pinned.v4, "www.bank.example").route == "xray"
    with pytest.raises(ConnectionError):
        client.https(blocked.v4, "www.bank.example")
    assert not lab.wire.to(pinned.v4, blocked.v4)
