"""One LAN host takes all that it can, and everybody else goes on."""

import contextlib
import socket
from itertools import cycle, islice

import pytest

from tests.lab.clients import REFUSED, Client, route_of
from tests.lab.machine import need, need_tun
from tests.lab.neighbours import add_device, bound
from tests.lab.plan import LAN_HOST, Port, Seen
from tests.lab.program import PROGRAM
from tests.waiting import eventually

FLOODERS = tuple(f"192.168.50.{n}" for n in (66, 67, 68))  # one device, so one share
DESCRIPTORS = 400
FLOOD = 220  # each costs two descriptors


def flood_tcp(flooder, address, port):
    """The connections that were let in."""
    held = []
    for source in islice(cycle(FLOODERS), FLOOD):
        connection = bound(flooder, source, 0, listen=False)
        with contextlib.suppress(ConnectionError):
            connection.connect((address, port))
            held.append(connection)
    return held


def flood_udp(flooder, address):
    """The routes that its datagrams took."""
    routes = []
    for source in islice(cycle(FLOODERS), FLOOD):
        sender = bound(flooder, source, 0, socket.SOCK_DGRAM)
        sender.connect((address, Port.ECHO))
        sender.send(b"?")
        sender.settimeout(0.5)
        try:
            routes.append(Seen.parse(sender.recv(100).partition(b"\n")[0]).route)
        except (ConnectionRefusedError, TimeoutError):  # the kernel limits the rate of ICMP
            return [*routes, REFUSED]
    return routes


@pytest.mark.parametrize("offload", [True, False])
def test_a_flooding_host_is_refused_and_starves_nobody(turnout, lab, offload):
    need("nft"), need_tun()
    news, bank = lab.site("news.example"), lab.site()
    flooder = add_device(lab, FLOODERS[0])
    flooder.ip(*(f"address add {each}/24 dev second0" for each in FLOODERS[1:]))
    gateway = {"enabled": True, "lan": ["lan0"], "offload": offload}
    turnout.configure(bank.v4, "ads.example -> block", nodes=["socks"], gateway=gateway)
    log = lab.folder / "turnout.log"
    command = need("prlimit"), f"--nofile={DESCRIPTORS}", PROGRAM, "run"
    lab.host.spawn(*command, env=turnout.env, log=log, ready=lambda: "ready" in turnout.output)
    quiet, own = Client(lab.lan), Client(lab.host)
    older = quiet.connect(news.v4)

    def others_go_on():
        assert older.getsockname()[0] == LAN_HOST.v4 and route_of(older) == "socks"
        for client in (quiet, own):
            assert client.resolve(news.name) == [news.v4]
            assert client.route(news.v4) == client.datagrams().route(news.v4) == "socks"

    held = flood_tcp(flooder, news.v4, Port.ECHO)
    assert 20 < len(held) < DESCRIPTORS / 6 and {route_of(each) for each in held} == {"socks"}
    flood_tcp(flooder, news.v4, Port.TLS)  # silent, so each would wait to be sniffed
    others_go_on()
    for connection in held:
        connection.close()
    eventually(lambda: flood_udp(flooder, news.v4)[0] == "socks", "its share is free again")
    assert flood_udp(flooder, news.v4)[-1] == REFUSED
    others_go_on()

    warnings = [each for each in turnout.status()["warnings"] if "share" in each]
    assert warnings and all(each.startswith(FLOODERS) for each in warnings)
    assert {turnout.output.count(each) for each in warnings} == {1}
    assert not lab.wire.to(news.v4)
    assert quiet.route(bank.v4) == "direct" and lab.wire.to(bank.v4)
