import asyncio
import logging
import socket

import pytest

from tests.upstream.peers import (
    LOCAL,
    closed_port,
    datagrams,
    echo,
    echoes,
    open_descriptors,
    refusal_of,
    silent_port,
    tcp_server,
    udp_server,
    upstreams,
)
from tests.waiting import until
from turnout.core.protocols import Refusal, Refused
from turnout.upstream import handshake, health, socks

GRANTED = b"HTTP/1.1 200 OK\r\n\r\n"


def socks_proxy(requests, code=0, bound_port=0, greeting=b""):
    async def serve(reader, writer):
        async def counted():
            return await reader.readexactly((await reader.readexactly(1))[0])

        await reader.readexactly(1)
        await counted()
        writer.write(b"\x05\x02")
        await reader.readexactly(1)
        accepted = (await counted(), await counted()) == (b"me", b"p@ss")
        writer.write(bytes([1, not accepted]))
        requests.append(await reader.read(512))
        writer.write(bytes([5, code, 0, 1, 0, 0, 0, 0]) + bound_port.to_bytes(2) + greeting)
        await echo(reader, writer)

    return serve


def http_proxy(requests, reply):
    async def serve(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(reply)
        await echo(reader, writer)

    return serve


async def connect_through(handler, scheme, host="site.test", login="me:p%40ss@"):
    async with (
        tcp_server(handler) as port,
        upstreams({"it": f"{scheme}://{login}proxy.test:{port}"}) as manager,
    ):
        stream = await manager.dialer("it").connect([host], 80)
        stream.socket.close()
        return stream.unread


def test_socks_gets_the_name_and_early_bytes_are_kept(run):
    requests = []
    assert run(connect_through(socks_proxy(requests, greeting=b"220"), "socks5")) == b"220"
    assert requests == [b"\x05\x01\x00\x03\x09site.test\x00\x50"]


def test_http_gets_the_login_and_early_bytes_are_kept(run):
    requests = []
    proxy = http_proxy(requests, b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.0 200 OK\r\nA: b\r\n\r\n220\r\n")
    assert run(connect_through(proxy, "http", host="::1")) == b"220\r\n"
    assert requests == [
        b"CONNECT [::1]:80 HTTP/1.1\r\nHost: [::1]:80\r\n"
        b"Proxy-Authorization: Basic bWU6cEBzcw==\r\n\r\n"
    ]


def test_a_blank_folded_line_does_not_end_the_header(run):
    proxy = http_proxy([], GRANTED[:-2] + b"A: b\r\n \r\n\r\n220")
    assert run(connect_through(proxy, "http")) == b"220"


def test_a_datagram_from_an_invalid_name_is_dropped(run):
    async def scenario():
        (relay, far), (control, server) = (
            socket.socketpair(type=kind) for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM)
        )
        relay.setblocking(False)
        senders = []
        link = socks.SocksLink(relay, control, lambda _data, host, _port: senders.append(host))
        with far, server:
            for name in (b"\xff" * 200, b"a\0b", b"", b"site.test"):
                far.send(bytes([0, 0, 0, 3, len(name)]) + name + b"\0\1data")
            await until(lambda: "site.test" in senders)
            link.close()
        return senders

    assert run(scenario()) == ["site.test"]


@pytest.mark.parametrize(
    ("scheme", "proxy", "options", "expected"),
    [
        ("socks5", socks_proxy([], code=2), {}, Refusal.BLOCKED),
        ("socks5", socks_proxy([], code=5), {}, Refusal.CONNECTION_REFUSED),
        ("socks5", socks_proxy([]), {"login": "me:wrong@"}, Refusal.NODE_DOWN),
        ("socks5", socks_proxy([]), {"login": ""}, Refusal.NODE_DOWN),
        ("http", http_proxy([], b"HTTP/1.1 407 No\r\n\r\n"), {}, Refusal.NODE_DOWN),
        ("http", http_proxy([], b"HTTP/1.1 502 No\r\n\r\n"), {}, Refusal.HOST_UNREACHABLE),
        ("http", http_proxy([], b"x" * 50000), {}, Refusal.NODE_DOWN),
        ("http", http_proxy([], b"HTTP/1.1 101 Go\r\n\r\n" + GRANTED), {}, Refusal.NODE_DOWN),
        ("http", echo, {}, Refusal.NODE_DOWN),
        ("http", echo, {"host": "a\r\nb"}, Refusal.NO_SUCH_NAME),
    ],
)
def test_failures_are_told_apart(scheme, proxy, options, expected):
    assert asyncio.run(refusal_of(connect_through(proxy, scheme, **options))).refusal is expected


def test_a_silent_proxy_times_out_and_leaks_nothing(run, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT", 0.2)

    async def scenario():
        async with (
            tcp_server(lambda reader, _: reader.read()) as port,
            upstreams({"it": f"socks5://{LOCAL}:{port}"}) as manager,
        ):
            before, dialer = open_descriptors(), manager.dialer("it")
            assert (await refusal_of(dialer.connect([LOCAL], 80))).refusal is Refusal.TIMED_OUT
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(dialer.open_datagrams(print), 0.05)
            await until(lambda: open_descriptors() <= before)

    run(scenario())


def test_a_socks_association_lasts_as_long_as_its_connection(run):
    async def scenario():
        with udp_server() as relay:
            server = tcp_server(socks_proxy([], bound_port=relay))
            port = await server.__aenter__()
            async with (
                upstreams({"it": f"socks5://me:p%40ss@{LOCAL}:{port}"}) as manager,
                datagrams(manager.dialer("it")) as (link, ask),
            ):
                for host in ("site.test", LOCAL, "::1"):
                    assert await ask(b"hello", host, 53) == (b"hello", host, 53)
                await server.__aexit__(None, None, None)
                await until(lambda: link.closed)

    run(scenario())


def test_http_refuses_udp_and_unknown_routes_are_refused():
    async def scenario():
        async with tcp_server() as port, upstreams({"it": f"http://{LOCAL}:{port}"}) as manager:
            refused = await refusal_of(manager.dialer("it").open_datagrams(print))
            assert refused.refusal is Refusal.UNSUPPORTED
            with pytest.raises(Refused, match="no UDP"):
                manager.dialer("it").check(LOCAL, "udp")
            with pytest.raises(Refused, match="no node is selected"):
                manager.dialer("tunnel")

    asyncio.run(scenario())


def test_a_node_recovers_on_the_next_flow_and_each_change_is_logged_once(run, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "turnout")
    monkeypatch.setattr(health, "PROBE_INTERVAL", 0.05)

    async def scenario():
        with closed_port() as port:
            async with upstreams({"it": f"socks5://me:p%40ss@{LOCAL}:{port}"}) as manager:
                await asyncio.sleep(0.15)
                assert "refused" in manager.problem("it")
                async with tcp_server(socks_proxy([]), port=port):
                    assert await echoes(manager.dialer("it"), LOCAL, 80)
                await asyncio.sleep(0.15)
                assert manager.problem("it") is None  # nothing probes a node that is up
                manager.dialer("it").suspect()
                await until(lambda: manager.problem("it"))

    run(scenario())
    assert [message.split(":")[0] for message in caplog.messages] == [
        "node it is down",
        "node it is up",
        "node it is down",
    ]


def test_a_node_that_never_answers_counts_as_down(monkeypatch):
    monkeypatch.setattr(health, "FIRST_PROBE_WAIT", 0.05)

    async def scenario():
        with silent_port() as port:
            async with upstreams({"it": f"http://{LOCAL}:{port}"}) as manager:
                return manager.problem("it")

    assert "no answer" in asyncio.run(scenario())
