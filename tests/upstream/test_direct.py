import asyncio
import socket

import pytest

from tests.upstream.peers import (
    LOCAL,
    closed_port,
    datagrams,
    exchange,
    open_descriptors,
    refusal_of,
    silent_port,
    tcp_server,
    udp_server,
)
from tests.waiting import until
from turnout.core.protocols import Refusal, Refused
from turnout.upstream import sockets
from turnout.upstream.direct import DirectDialer

direct = DirectDialer(None)


def test_a_refusing_or_silent_address_gives_way_to_the_next(run):
    async def scenario():
        async with tcp_server() as port:
            with silent_port("127.0.0.3", port):
                stream = await direct.connect(["127.0.0.2", "127.0.0.3", LOCAL], port)
            with stream.socket as sock:
                assert sock.getpeername() == (LOCAL, port)
                assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
                assert await exchange(sock) == b"hello"

    run(scenario())


def test_failures_have_their_own_refusals_and_leak_nothing(run):
    async def scenario():
        with closed_port() as closed, silent_port() as silent:
            before = open_descriptors()
            for hosts, expected in [
                ([LOCAL], Refusal.CONNECTION_REFUSED),
                (["localhost"], Refusal.UNSUPPORTED),
                (["fe80::1%no-such-link"], Refusal.NETWORK_UNREACHABLE),
                ([], Refusal.NO_SUCH_NAME),
            ]:
                assert (await refusal_of(direct.connect(hosts, closed))).refusal is expected
            slow = await refusal_of(sockets.connect_tcp([LOCAL], silent, None, timeout=0.05))
            assert slow.refusal is Refusal.TIMED_OUT
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(direct.connect([LOCAL, LOCAL], silent), 0.3)
            assert open_descriptors() == before

    run(scenario())


def test_a_socket_that_cannot_be_marked_is_not_used(monkeypatch):
    def forbid(sock, mark):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(sockets, "set_mark", forbid)
    for attempt in (DirectDialer(1).connect([LOCAL], 9), DirectDialer(1).open_datagrams(print)):
        assert "cannot mark" in str(asyncio.run(refusal_of(attempt)))


def test_a_zone_becomes_the_scope():
    index, name = socket.if_nameindex()[0]
    assert sockets.socket_address(f"fe80::1%{name}", 80) == ("fe80::1", 80, 0, index)


@pytest.mark.parametrize("host", [LOCAL, "::1"])
def test_datagrams_come_back_with_canonical_senders(run, host):
    async def scenario():
        with udp_server(host=host) as port:
            async with datagrams(direct) as (link, ask):
                assert await ask(b"", host, port) == (b"", host, port)
                with pytest.raises(Refused):
                    link.send(bytes(70000), host, port)

    run(scenario())


def test_any_peer_may_answer(run):
    async def scenario():
        replies = []
        link = await direct.open_datagrams(lambda *reply: replies.append(reply))
        with (
            socket.socket(type=socket.SOCK_DGRAM) as asked,
            socket.socket(type=socket.SOCK_DGRAM) as other,
        ):
            asked.bind((LOCAL, 0))
            link.send(b"?", *asked.getsockname())
            other.sendto(b"!", asked.recvfrom(9)[1])
            await until(lambda: replies)
            assert replies == [(b"!", LOCAL, other.getsockname()[1])]
        link.close()

    run(scenario())
