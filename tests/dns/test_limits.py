"""At each limit, new work is refused at once and everyone else goes on."""

import asyncio
import socket

import dns.asyncquery
import dns.message
import pytest
from dns.rcode import SERVFAIL

from tests.dns.mocks import values
from tests.dns.test_server import QUERY, listening
from turnout.dns import cache, digest, resolver, server

NOISY, QUIET = "127.0.0.2", "127.0.0.3"


@pytest.mark.parametrize("pattern", ["n{}.corp.example", "same.corp.example"])
async def test_a_hung_server_holds_up_only_its_own_names(world, monkeypatch, pattern):
    monkeypatch.setattr(resolver, "MAX_IN_FLIGHT", 9)
    monkeypatch.setattr(resolver, "MAX_JOINED", 7)
    hung = await world.upstream("192.0.2.3")
    world.configure(names={"corp.example": (hung.server(),)})
    world.rules["far.example"] = "home"
    await world.ask("cached.corp.example")
    hung.silent = True
    flood = [asyncio.create_task(world.ask(pattern.format(n), source=NOISY)) for n in range(30)]
    await asyncio.sleep(0.05)
    assert [task.result().rcode() for task in flood if task.done()] == [SERVFAIL] * 24
    for name in ("cached.corp.example", "near.example", "far.example"):
        assert values(await world.ask(name, source=NOISY))
    hung.silent = False
    assert values(await world.ask("other.corp.example", source=QUIET))
    for task in flood:
        task.cancel()


async def test_one_host_cannot_take_every_udp_query(world, monkeypatch):
    monkeypatch.setattr(server, "MAX_UDP_QUERIES", 6)
    world.direct.delays["TXT"] = 0.3
    slow = dns.message.make_query("a.example", "TXT")
    async with listening(world) as port:

        def ask(query, source):
            return asyncio.create_task(dns.asyncquery.udp(query, "127.0.0.1", 5, port, source))

        flood = [ask(slow, NOISY) for _ in range(10)]
        await asyncio.wait(flood, return_when=asyncio.FIRST_COMPLETED)
        assert values(await ask(QUERY, QUIET))
        assert [reply.rcode() for reply in await asyncio.gather(*flood)].count(SERVFAIL) == 6
        assert values(await ask(QUERY, NOISY))


async def test_one_host_cannot_take_every_connection(world, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 3)
    async with listening(world) as port:
        held = [
            await asyncio.open_connection("127.0.0.1", port, local_addr=(NOISY, 0)) for _ in "ab"
        ]
        with pytest.raises((EOFError, ConnectionError)):
            await dns.asyncquery.tcp(QUERY, "127.0.0.1", 5, port, NOISY)
        assert values(await dns.asyncquery.tcp(QUERY, "127.0.0.1", 5, port, QUIET))
        for _, writer in held:
            writer.close()


async def test_an_oversize_query_ends_its_connection_unread(world):
    async with listening(world) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(QUERY.to_wire(prepend_length=True) + (server.MAX_QUERY_SIZE + 1).to_bytes(2))
        assert values(dns.message.from_wire((await asyncio.wait_for(reader.read(), 5))[2:]))
        writer.close()


async def test_a_stalled_reader_is_not_buffered_for(world, monkeypatch):
    texts = [f"a.example. 60 TXT {n:0250}" for n in range(200)]
    world.direct.answers["a.example", "TXT"] = texts
    await world.ask("a.example", "TXT")
    unsent, write = [], asyncio.StreamWriter.write

    def watched(writer, data):
        write(writer, data)
        unsent.append(writer.transport.get_write_buffer_size())

    monkeypatch.setattr(asyncio.StreamWriter, "write", watched)
    async with listening(world) as port:
        with socket.create_connection(("127.0.0.1", port)) as stalled:
            query = dns.message.make_query("a.example", "TXT")
            stalled.sendall(query.to_wire(prepend_length=True) * 200)
            assert values(await dns.asyncquery.tcp(QUERY, "127.0.0.1", 5, port))
    assert 0 < max(unsent) <= server.MAX_UNSENT + 65537


async def test_an_answer_has_a_limit_of_records_and_of_hints(world, monkeypatch):
    monkeypatch.setattr(digest, "MAX_RECORDS", 8)
    for count, is_served in ((7, True), (9, False)):
        name, addresses = f"n{count}.example", [f"192.0.2.{n}" for n in range(count)]
        world.direct.answers[name, "A"] = [f"{name}. 60 A {each}" for each in addresses]
        hints = ",".join(addresses)
        world.direct.answers[name, "HTTPS"] = [f"{name}. 60 HTTPS 1 . ipv4hint={hints}"]
        for kind in ("A", "HTTPS"):
            assert bool((await world.ask(name, kind)).answer) == is_served


async def test_the_cache_counts_what_it_keeps_beside_the_message(world, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 12_000)
    for name in ("a.example", "b.example"):
        world.direct.answers[name, "A"] = [f"{name}. 60 A 192.0.2.{n}" for n in range(60)]
    for label in "aaba":
        await world.ask(f"{label}.example")
    assert [name[0] for name in world.direct.names] == list("aba")
