import asyncio
import contextlib
import socket

import dns.asyncquery
import dns.message
import pytest
from dns.rcode import REFUSED

from tests.dns.mocks import values
from turnout.core.errors import Failure
from turnout.dns import server

QUERY = dns.message.make_query("a.example", "A")


@contextlib.asynccontextmanager
async def listening(world, address="127.0.0.1", allowed=lambda asker: asker.startswith("127.")):
    listener = await server.serve_dns(world.resolver, address, 0, allowed)
    try:
        yield listener.port
    finally:
        await listener.close()


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "::"])
async def test_reply_leaves_from_the_address_asked(world, wildcard):
    async with listening(world, wildcard) as port:
        for ask in (dns.asyncquery.udp, dns.asyncquery.tcp):
            assert values(await ask(QUERY, "127.0.0.9", 5, port)) == ["192.0.2.1"]


async def test_pipelined_queries_are_answered_after_a_half_close(world):
    world.direct.delays["TXT"] = 0.3
    queries = [dns.message.make_query("a.example", "A" if n else "TXT", id=n) for n in range(80)]
    async with listening(world) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"".join(query.to_wire(prepend_length=True) for query in queries))
        writer.write_eof()
        ids = []
        for _ in queries:
            reply = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
            ids.append(dns.message.from_wire(reply).id)
        assert await reader.read() == b""
        writer.close()
    assert sorted(ids) == list(range(80))
    assert ids[0] != 0


async def test_strangers_are_refused(world):
    async with listening(world, allowed=lambda _: False) as port:
        assert (await dns.asyncquery.udp(QUERY, "127.0.0.1", 5, port)).rcode() == REFUSED
        with pytest.raises((EOFError, ConnectionError)):
            await dns.asyncquery.tcp(QUERY, "127.0.0.1", 5, port)
    assert not world.direct.queries


async def test_connections_are_bounded_in_number_and_idle_time(world, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(server, "IDLE_SECONDS", 1)
    async with listening(world) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with pytest.raises((EOFError, ConnectionError)):
            await dns.asyncquery.tcp(QUERY, "127.0.0.1", 5, port)
        assert await reader.read() == b""
        writer.close()


async def test_taken_port_is_explained(world):
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        taken.bind(("127.0.0.1", 0))
        with pytest.raises(Failure, match=r"cannot listen for DNS on 127\.0\.0\.1:"):
            await server.serve_dns(world.resolver, *taken.getsockname(), lambda _: True)
