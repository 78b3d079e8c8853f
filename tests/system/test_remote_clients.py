"""A client on the LAN gets neither into the machine by its proxy ports, nor all of its room."""

import asyncio
import contextlib
import re
import socket

import pytest

from tests.lab.clients import (
    REFUSED,
    Client,
    ConnectClient,
    SocksClient,
    http_get,
    read_through,
    route_of,
)
from tests.lab.machine import need
from tests.lab.neighbours import add_device
from tests.lab.plan import HOST, LAN_GATEWAY, LAN_HOST, Port
from tests.lab.program import PROGRAM
from tests.lab.services import Services
from tests.waiting import eventually

OPEN_TO_LAN = {"address": "::", "allow": ["192.168.50.0/24", "fd00:50::/64"]}
NODE_PORT = 3128
SECONDARY, LINK_LOCAL, NEIGHBOUR = "192.168.50.7", "fe80::7", "192.168.50.3"
NAMES = {"loop.example": "127.0.0.1", "own.example": HOST.v4}
INWARD = [
    *("127.0.0.1", "127.8.9.10", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1", "::ffff:0.0.0.0"),
    *("127.1", "2130706433", "0x7f.1", "0177.0.0.1", "0", "localhost", "a.localhost."),
    *(*HOST, *LAN_GATEWAY, SECONDARY, f"::ffff:{HOST.v4}", *NAMES),
]


@pytest.fixture
def services(lab):
    """Servers on the machine itself, and names that lead to it."""
    lab.host.ip(
        f"address add {SECONDARY}/24 dev lan0", f"address add {LINK_LOCAL}/64 dev eth0 nodad"
    )
    for name, address in NAMES.items():
        lab.dns.set(name, "A", address)

    async def echo(seen, reader, writer):
        await reader.readline()
        writer.write(seen.line())

    services = lab.exits.enter_context(contextlib.closing(Services(lab.host)))
    services.tcp(Port.ECHO, echo)
    return services


def web_port(turnout):
    return int(re.search(r"http://[^/]+:(\d+)", turnout("web", "--print"))[1])


def assert_only_local_clients_get_in(turnout, lab, site):
    web = web_port(turnout)
    Client(lab.host).dial("127.0.0.1", web).close()
    for client_type in (SocksClient, ConnectClient):
        local = client_type(lab.host)
        for host in INWARD:
            assert local.route(host) != REFUSED, host
        for remote in (client_type(lab.lan, address) for address in LAN_GATEWAY):
            assert remote.route(site.name) == remote.route(site.v6) == "direct"
            for host in INWARD:
                with pytest.raises(ConnectionRefusedError, match=r"reply 2|403"):
                    remote.connect(host)
        for client in (local, remote):
            for host in ("127.0.0.1", "0", "localhost", "loop.example"):
                with pytest.raises(ConnectionRefusedError, match=r"reply 2|403"):
                    client.connect(host, web)


def test_no_spelling_leads_into_the_machine(turnout, lab, services):
    site = lab.site("site.example")
    turnout.serve("socks", mode="inclusive", nodes=[], proxy=OPEN_TO_LAN)
    assert_only_local_clients_get_in(turnout, lab, site)
    local, remote = ConnectClient(lab.host), ConnectClient(lab.lan, LAN_GATEWAY.v4)
    for client, status in ((local, b"502"), (remote, b"403")):  # the echo is no valid response
        connection = client.dial(*client.proxy)
        connection.sendall(b"GET http://127.1:%d/ HTTP/1.1\r\n\r\n" % Port.ECHO)
        assert read_through(connection, b"\n").split()[1] == status

    inbox = lab.host.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    inbox.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    inbox.bind(("::", Port.ECHO))
    local, remote = SocksClient(lab.host).datagrams(), SocksClient(lab.lan, LAN_GATEWAY.v4)
    remote = remote.datagrams()
    all_hosts = lab.host.socket(socket.AF_INET, socket.SOCK_DGRAM)
    all_hosts.bind(("224.0.0.1", Port.SLOW))
    targets = [(host, inbox) for host in (*INWARD, LINK_LOCAL, "ff02::1")]
    targets.append(("224.0.0.1", all_hosts))
    for host, receiver in targets:
        remote.send(host, b"remote", receiver.getsockname()[1])
    assert remote.route(site.v4) == "direct"
    for host, receiver in targets:
        local.send(host, host.encode(), receiver.getsockname()[1])
        assert receiver.recv(99) == host.encode()


def test_a_node_on_the_machine_is_no_way_in(turnout, lab, services):
    site = lab.site("site.example")
    table = NAMES | {site.name: site.v4, "localhost": "127.0.0.1", "a.localhost": "127.0.0.1"}
    asked = []

    async def copy(reader, writer):
        while data := await reader.read(4096):
            writer.write(data)
        writer.close()

    async def node(_, reader, writer):
        host, _, port = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().rpartition(":")
        asked.append(host)
        far = await asyncio.open_connection(table.get(host, host.strip("[]")), int(port))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with contextlib.closing(far[1]):
            await asyncio.gather(copy(reader, far[1]), copy(far[0], writer))

    services.tcp(NODE_PORT, node)
    nodes = [("near", f"http://127.0.0.1:{NODE_PORT}")]
    turnout.serve("socks", "tcp -> near", nodes=nodes, proxy=OPEN_TO_LAN)
    assert_only_local_clients_get_in(turnout, lab, site)
    assert "loop.example" in asked and site.name not in asked  # only local clients' names pass


def test_a_greedy_host_leaves_room_for_everything_else(turnout, lab):
    site, named = lab.site(), lab.site("named.example")
    device = add_device(lab, NEIGHBOUR)
    gateway = {"enabled": True, "lan": ["lan0"]}
    turnout.configure(
        "ads.example -> block", mode="inclusive", nodes=[], proxy=OPEN_TO_LAN, gateway=gateway
    )
    log = lab.folder / "turnout.log"
    turnout.process = lab.host.spawn(
        *(need("prlimit"), "--nofile=400", PROGRAM, "run"),
        env=turnout.env,
        log=log,
        ready=lambda: "ready" in turnout.output,
    )

    greedy, neighbour = SocksClient(lab.lan, LAN_GATEWAY.v4), SocksClient(device, LAN_GATEWAY.v4)
    old = greedy.connect(site.v4)

    def captured():  # the relay's threads admit these
        connection = greedy.dial(site.v4, Port.HTTP)
        with contextlib.ExitStack() as undo:
            undo.callback(connection.close)
            http_get(connection, "news.example")
            undo.pop_all()
        return connection

    def idle():
        connection = greedy.dial(*greedy.proxy)
        connection.sendall(b"\x05\x01\x00")
        read_through(connection, b"\x05\x00")
        return connection

    for hold in (captured, idle, lambda: greedy.datagrams().control):
        held = []
        with pytest.raises(ConnectionError):
            while len(held) < 150:
                held.append(hold())
        assert 20 < len(held) < 75, hold
        assert route_of(old) == neighbour.route(site.v4) == "direct"
        local = SocksClient(lab.host)
        assert (local.route(site.v4), local.resolve(named.name)) == ("direct", [named.v4])
        if hold is captured:
            assert turnout.status()
        for connection in held:
            connection.close()
        eventually(lambda: greedy.route(site.v4) == "direct", "the host has room again")
    assert f"{LAN_HOST.v4} has used its share" in turnout.output


def test_one_clients_unanswered_names_leave_room_for_the_others(turnout, lab, monkeypatch):
    answer = lab.dns._answer
    monkeypatch.setattr(
        lab.dns,
        "_answer",
        lambda seen, wire, how: b"" if b"\4hang" in wire else answer(seen, wire, how),
    )
    own = turnout.serve("socks", mode="inclusive", nodes=[], proxy=OPEN_TO_LAN)
    for number in range(300):  # each asks for both families
        name = f"n{number}.hang.example".encode()
        noisy = lab.lan.socket(socket.AF_INET)
        noisy.connect((LAN_GATEWAY.v4, SocksClient.default_port))
        noisy.sendall(b"\5\1\0\5\1\0\3" + bytes([len(name)]) + name + b"\0\x50")
    eventually(lambda: "too many DNS queries" in turnout("log"), "the share was not reached")
    assert own.route(lab.site("healthy.example").name) == "direct"
