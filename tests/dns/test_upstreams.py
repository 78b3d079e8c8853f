import asyncio
import socket

import dns.message
import pytest
from dns.rcode import REFUSED, SERVFAIL

from tests.dns.mocks import record, server_tls, values
from turnout.core.protocols import Stream
from turnout.dns import plain_client, stream_client, upstreams

SECURE = [("tls", None), ("https", "h2"), ("https", "http/1.1")]


async def ask_many(world, count=20):
    replies = await asyncio.gather(*(world.ask(f"n{n}.example") for n in range(count)))
    return {tuple(values(reply)) for reply in replies}


@pytest.mark.parametrize(("scheme", "alpn"), SECURE)
async def test_encrypted_connection_is_reused_and_renewed(
    world, tmp_path, monkeypatch, scheme, alpn
):
    secure = await world.upstream("192.0.2.5", server_tls(tmp_path, alpn))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    world.system.address = "127.0.0.1"
    world.configure(direct=(secure.server(scheme, "dns.example"),))
    for name in ("a.example", "b.example"):
        assert values(await world.ask(name)) == ["192.0.2.5"]
    assert secure.protocols == [alpn]
    assert set(world.system.names) == {"dns.example"}
    secure.writers[0].transport.abort()
    assert await ask_many(world) == {("192.0.2.5",)}


@pytest.mark.parametrize(("trusted", "tls_name"), [(False, ""), (True, "other.example")])
async def test_bad_certificate_is_refused(world, tmp_path, monkeypatch, caplog, trusted, tls_name):
    secure = await world.upstream("192.0.2.5", server_tls(tmp_path))
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    world.configure(direct=(secure.server("tls", tls_name=tls_name),))
    assert (await world.ask("a.example")).rcode() == SERVFAIL
    assert "bad certificate" in caplog.text
    assert not secure.queries


async def test_node_shares_a_link_and_direct_queries_do_not(world):
    for world.default in ("direct", "home"):
        await ask_many(world)
    assert (world.dialers["direct"].links, world.dialers["home"].links) == (20, 1)
    assert len({query.id for query in world.tunnel.queries}) > 10


async def test_node_without_udp_is_asked_over_tcp(world):
    world.default, world.dialers["home"].udp = "home", False
    assert await ask_many(world) == {("192.0.2.2",)}
    assert (world.dialers["home"].connections, world.dialers["direct"].connections) == (1, 0)


async def test_dialer_may_give_a_unix_socket(world):
    async def connect(hosts, port):
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        served.append(asyncio.create_task(serve(theirs)))
        return Stream(ours)

    async def serve(theirs):
        await world.tunnel.stream(*await asyncio.open_unix_connection(sock=theirs))

    served = []
    world.default, world.dialers["home"].udp = "home", False
    world.dialers["home"].connect = connect
    assert values(await world.ask("a.example")) == ["192.0.2.2"]


async def test_server_that_answers_once_per_connection(world):
    world.direct.hangs_up = True
    world.configure(direct=(world.direct.server("tcp"),))
    assert await ask_many(world) == {("192.0.2.1",)}


async def test_connection_that_went_silent_is_replaced(world, monkeypatch):
    monkeypatch.setattr(stream_client, "STALE_SECONDS", 0.1)
    world.configure(direct=(world.direct.server("tcp"),))
    await world.ask("a.example")
    world.direct.writers[0].write = lambda _: None
    assert values(await world.ask("b.example")) == ["192.0.2.1"]


async def test_silent_server_is_passed_over_and_remembered(world):
    world.system.silent = True
    world.configure(direct=(world.system.server(), world.direct.server()))
    for name in ("a.example", "b.example"):
        assert values(await world.ask(name)) == ["192.0.2.1"]
    assert "b.example" not in world.system.names


@pytest.mark.parametrize("rcode", [SERVFAIL, REFUSED])
async def test_failing_server_hands_over_to_the_next(world, rcode):
    world.system.rcode = rcode
    world.configure(direct=(world.system.server(), world.direct.server()))
    assert values(await world.ask("a.example")) == ["192.0.2.1"]


async def test_lost_query_is_repeated_and_then_given_up(world, monkeypatch):
    monkeypatch.setattr(plain_client, "RESEND_SECONDS", 0.05)
    monkeypatch.setattr(upstreams, "TIMEOUT_SECONDS", 0.5)
    world.default, world.tunnel.silent = "home", True
    assert (await world.ask("a.example")).rcode() == SERVFAIL
    assert len(world.tunnel.queries) > 1
    assert world.dialers["home"].suspicions == 1


async def test_server_without_edns(world):
    world.direct.old = True
    assert values(await world.ask("a.example")) == ["192.0.2.1"]


async def test_reply_with_another_id_question_or_sender_is_ignored(world):
    def forge(wire, peer):
        reply = dns.message.make_response(dns.message.from_wire(wire))
        reply.answer = [record("a.example. 60 A 192.0.2.66")]
        forged = reply.to_wire()
        world.system.send(forged, peer)
        world.direct.send(bytes([forged[0] ^ 1]) + forged[1:], peer)
        world.direct.send(forged.replace(b"\x01a\x07", b"\x01b\x07"), peer)

    world.direct.forge, world.direct.delays["A"] = forge, 0.05
    assert values(await world.ask("a.example")) == ["192.0.2.1"]
