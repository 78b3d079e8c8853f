import asyncio
import os
import socket
import time

import pytest

from tests.proxy.rig import read, read_all
from tests.waiting import eventually
from turnout.config.model import ProxySettings
from turnout.core.errors import Failure
from turnout.proxy import client as gate

HELLO = b"\x05\x01\x00"


def greeted(rig):
    client = rig.connect("socks", HELLO)
    assert read(client, 2) == b"\x05\x00"
    return client


def test_listeners_change_live_and_connections_stay(rig):
    client = greeted(rig)
    socks, http = rig.endpoint("socks"), rig.endpoint("http")
    rig.apply(socks_port=http[1], http_port=socks[1])
    assert (rig.endpoint("socks"), rig.endpoint("http")) == (http, socks)
    rig.apply(socks_port=socks[1], http_port=None)
    assert rig.server.listeners == [("socks", *socks)]
    greeted(rig)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(http)
    client.sendall(b"\x05\x01\x00\x03\x06a.test" + rig.port.to_bytes(2))
    assert read(client, 2) == b"\x05\x00"


def test_a_failed_change_changes_nothing(rig):
    before = rig.server.listeners
    with pytest.raises(Failure, match=f"{rig.port} .proxy.http_port.: Address already in use"):
        rig.apply(http_port=rig.port, users={"al": "pw"})
    socks_port, http_port = (port for _, _, port in before)
    rig.keep(socket.create_server(("127.0.0.2", http_port)))
    with pytest.raises(Failure):
        rig.apply(address="127.0.0.2", socks_port=socks_port, http_port=http_port)
    assert rig.server.listeners == before
    greeted(rig)


def test_closing_ends_unfinished_handshakes(rig):
    client = greeted(rig)
    rig.run(rig.server.close())
    assert (read_all(client), rig.server.listeners) == (b"", [])


def test_a_slow_handshake_is_dropped(rig, monkeypatch):
    monkeypatch.setattr(gate, "HANDSHAKE_SECONDS", 0.1)
    assert read_all(rig.connect("socks")) == read_all(rig.connect("http", b"GET ")) == b""


def test_idle_clients_cannot_lock_others_out(rig, monkeypatch):
    monkeypatch.setattr(gate, "MAX_HANDSHAKES", 3)
    monkeypatch.setattr(gate, "HANDSHAKE_SECONDS", 60)
    oldest = greeted(rig)
    eventually(lambda: rig.server._clients)
    for _ in range(3):
        greeted(rig)
    assert read_all(oldest) == b""


def test_a_trickle_does_not_extend_a_handshake(rig, monkeypatch):
    monkeypatch.setattr(gate, "HANDSHAKE_SECONDS", 0.1)
    client = rig.connect("http", b"GET http://a.test/")
    with pytest.raises(ConnectionError):
        for _ in range(500):
            client.sendall(b"x")
            time.sleep(0.01)


def test_past_the_limit_on_connections_clients_are_turned_away_at_once(rig):
    rig.server._places.limit = 1
    first = greeted(rig)
    first.sendall(b"\x05\x03\x00\x01" + bytes(6))
    assert read(first, 10)[:2] == b"\x05\x00"
    assert read_all(rig.connect("http")).startswith(b"HTTP/1.1 503")
    first.close()
    eventually(lambda: not rig.server._clients)
    assert rig.router.table.descriptors.total == 0
    assert read_all(rig.connect("http", b"GET / HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("rig", ["fastest"], indirect=True)
def test_the_relay_stops_accepting_short_of_the_last_descriptors(rig):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    clients = [rig.keep(socket.socket()) for _ in range(200)]
    allowed = max(each.fileno() for each in clients) + 100

    async def flood_while_the_loop_is_busy():
        for client in clients:
            client.connect(rig.endpoint("socks"))
        time.sleep(0.1)
        os.close(spare := os.dup(clients[0].fileno()))
        return spare

    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, limits[1]))
    try:
        rig.apply()
        assert allowed - allowed // 8 <= rig.run(flood_while_the_loop_is_busy()) < allowed
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    clients[-1].sendall(HELLO)
    assert read(clients[-1], 2) == b"\x05\x00"


def test_one_source_evicts_only_its_own_handshakes(monkeypatch):
    monkeypatch.setattr(gate, "MAX_HANDSHAKES_PER_SOURCE", 2)
    door = gate.Gate()

    async def wait(source):
        with door.handshake(source):
            await asyncio.sleep(0.01)

    async def crowd():
        sources = ["192.0.2.2", *["192.0.2.1"] * 3]
        return await asyncio.gather(*map(wait, sources), return_exceptions=True)

    assert [result is None for result in asyncio.run(crowd())] == [True, False, True, True]


def test_allow_admits_its_networks_and_loopback(caplog):
    door = gate.Gate()
    door.configure(ProxySettings(allow=("192.0.2.0/25", "2001:db8::/64")))
    assert all(map(door.admits, ["192.0.2.7", "2001:db8::1", "127.0.0.1", "::1"]))
    assert not any(map(door.admits, ["192.0.2.128", "2001:db8:1::1"]))
    assert len(caplog.records) == 1


def test_accept_waits_out_a_shortage_of_descriptors(rig, caplog, monkeypatch):
    resource = pytest.importorskip("resource")
    attempts, accept = [], socket.socket.accept
    monkeypatch.setattr(socket.socket, "accept", lambda s: attempts.append(s) or accept(s))
    client = rig.keep(socket.socket())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.dup(client.fileno()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        client.connect(rig.endpoint("socks"))
        eventually(lambda: "cannot accept" in caplog.text)
        time.sleep(0.2)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    client.sendall(HELLO)
    assert read(client, 2) == b"\x05\x00"
    assert len(attempts) < 100


def test_the_mixed_port_speaks_both_and_asks_both_for_the_password(rig):
    rig.apply(mixed_port=0)
    connect = f"CONNECT a.test:{rig.port} HTTP/1.1\r\nHost: a.test\r\n\r\n".encode()
    request = b"\x05\x01\x00\x03\x06a.test" + rig.port.to_bytes(2)
    for opening, reply in ((HELLO + request, b"\x05\x00\x05\x00"), (connect, b"HTTP/1.1 200")):
        assert read(rig.connect("mixed", opening + b"early"), len(reply)) == reply
        assert read(rig.accept(), 5) == b"early"
    assert sorted(flow.ingress for flow in rig.flows()) == ["http", "socks"]
    rig.apply(mixed_port=0, users={"al": "pw"})
    assert read(rig.connect("mixed", HELLO), 2) == b"\x05\xff"
    assert read(rig.connect("mixed", connect), 12) == b"HTTP/1.1 407"
