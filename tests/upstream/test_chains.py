"""Every kind of engine node, reached through a front that notes what it carries."""

import asyncio
import base64
import os
import socket
import struct
from contextlib import asynccontextmanager
from urllib.parse import quote

import pytest
import uvloop
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from tests.sing_box_server import folder_with_sing_box, running, sing_box_server
from tests.upstream.peers import (
    LOCAL,
    closed_port,
    datagrams,
    echoes,
    exchange,
    nodes_of,
    tcp_server,
    udp_server,
    upstreams,
)
from tests.upstream.test_xray import for_each
from tests.xray_server import NAME
from turnout.core.protocols import Refused
from turnout.upstream import socks
from turnout.upstream.chain.front import fronts_of
from turnout.upstream.direct import DirectDialer
from turnout.upstream.engine import xray_child
from turnout.upstream.handshake import conversation
from turnout.upstream.sockets import connect_tcp


class NotingFront(DirectDialer):
    def __init__(self):
        super().__init__(None)
        self.ports, self.datagram_links = set(), 0

    async def open_datagrams(self, on_datagram):
        self.datagram_links += 1
        return await super().open_datagrams(on_datagram)

    async def connect(self, hosts, port):
        self.ports.add(port)
        return await super().connect(hosts, port)


class Surroundings:
    """The routes and the resolver of a daemon that has one front."""

    def __init__(self):
        self.front = NotingFront()

    def dialer(self, route):
        return self.front

    def front_problem(self, name):
        return None

    def suspect(self, node):
        pass

    async def revive(self, route):
        pass

    async def addresses(self, name, route):
        assert (name, route.claimed) == (NAME, True)
        return [LOCAL]


@asynccontextmanager
async def chained(links):
    asked_directly, around = [], Surroundings()

    async def bootstrap(name):
        asked_directly.append(name)
        return []

    async with upstreams(bootstrap=bootstrap) as manager:
        fronts = fronts_of(dict.fromkeys(links, "front"), around, around)
        await manager.apply(nodes_of(links), links, fronts)
        yield manager, around
    assert not asked_directly


def test_every_kind_carries_tcp_and_udp_through_its_front(links, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(folder_with_sing_box(tmp_path)), prepend=os.pathsep)

    async def scenario(kinds):
        async with chained(kinds) as (manager, _), tcp_server() as tcp_port:

            async def check(name):
                dialer = manager.dialer(name)
                assert await echoes(dialer, LOCAL, tcp_port)
                with udp_server(bytes.upper) as port:
                    async with datagrams(dialer) as (_, ask):
                        assert await ask(b"x" * 1000, LOCAL, port) == (b"X" * 1000, LOCAL, port)
                return True

            assert await for_each(kinds, check) == {}

    with sing_box_server(tmp_path) as boxed:
        uvloop.run(scenario(links | boxed))


def test_either_engine_is_a_front_for_either_engine(links, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(folder_with_sing_box(tmp_path)), prepend=os.pathsep)

    async def scenario(kinds):
        vias = {f"{inner}-in-{front}": front for inner in kinds for front in kinds}
        nodes = nodes_of(kinds | {name: kinds[name.partition("-")[0]] for name in vias})
        around = Surroundings()

        async def bootstrap(_name):
            return [LOCAL]

        async with upstreams(bootstrap=bootstrap) as manager, tcp_server() as tcp_port:
            around.dialer = manager.dialer
            await manager.apply(nodes, nodes, fronts_of(vias, around, around))
            for engine, name in ("Xray", "xray"), ("sing-box", "box"):
                assert engine in manager.dialer(name).describe()
            for name in vias:
                assert await echoes(manager.dialer(name), LOCAL, tcp_port), name
                with udp_server(bytes.upper) as port:
                    async with datagrams(manager.dialer(name)) as (_, ask):
                        assert await ask(b"x", LOCAL, port) == (b"X", LOCAL, port), name

    with sing_box_server(tmp_path) as boxed:
        box = next(link for link in boxed.values() if link.startswith("tuic:"))
        pair = {"xray": links["vless"], "box": box}
        uvloop.run(
            scenario({n: link.replace(f"@{NAME}:", f"@{LOCAL}:") for n, link in pair.items()})
        )


def wireguard_keys():
    key = X25519PrivateKey.generate()
    halves = key.private_bytes_raw(), key.public_key().public_bytes_raw()
    return [base64.b64encode(half).decode() for half in halves]


@pytest.mark.parametrize("engine", ["Xray", "sing-box"])
def test_wireguard_moves_to_a_new_front_in_either_engine(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(folder_with_sing_box(tmp_path)), prepend=os.pathsep)
    if engine == "sing-box":
        monkeypatch.setattr(xray_child, "_find_bindings", lambda: None)
        monkeypatch.setattr(xray_child, "find_program", lambda _name: None)
    ours, theirs = wireguard_keys(), wireguard_keys()

    async def scenario(port):
        query = f"publickey={quote(theirs[1], safe='')}&address=10.7.0.2/32"
        link = f"wireguard://{quote(ours[0], safe='')}@{NAME}:{port}?{query}"
        async with chained({"in": link}) as (manager, around), tcp_server() as site:
            assert engine in manager.dialer("in").describe()
            for _ in range(2):
                around.front = NotingFront()
                assert await echoes(manager.dialer("in"), "10.7.0.1", site)
                assert around.front.datagram_links

    with closed_port() as port:
        server = {"type": "wireguard", "address": ["10.7.0.1/32"], "listen_port": port}
        server["peers"] = [{"public_key": ours[1], "allowed_ips": ["10.7.0.2/32"]}]
        with running({"endpoints": [server | {"private_key": theirs[0]}]}, tmp_path / "log"):
            uvloop.run(scenario(port))


def test_a_multiplexed_node_takes_a_new_front_at_once(links):
    async def scenario():
        async with chained({"in": links["vless-grpc"]}) as (manager, around), tcp_server() as port:
            for _ in range(2):
                around.front = NotingFront()
                assert await echoes(manager.dialer("in"), LOCAL, port)
                assert around.front.ports == {manager.dialer("in").node.port}

    asyncio.run(scenario())


def test_the_child_of_an_old_front_ends_with_its_last_flow(links):
    async def scenario():
        async with chained({"in": links["vless"]}) as (manager, around), tcp_server() as port:
            dialer = manager.dialer("in")
            with (await dialer.connect([LOCAL], port)).socket as old:
                child = manager._pool[dialer.engine].child_for(dialer.target)
                around.front = NotingFront()
                assert await echoes(dialer, LOCAL, port)
                assert await exchange(old) == b"hello"
                old.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            ended, _ = await asyncio.wait([child.life], timeout=60)
            assert ended

    asyncio.run(scenario())


def test_the_childs_port_serves_only_its_login_and_its_server(links):
    async def scenario():
        async with chained({"in": links["vless"]}) as (manager, _), tcp_server() as tcp_port:
            _, alias, detour = manager.dialer("in").target
            login = detour.user, detour.password

            async def request(command, endpoint, login):
                sock, _ = await connect_tcp([LOCAL], detour.port, None)
                async with conversation(sock) as talk:
                    return sock, await socks.request(talk, command, endpoint, login)

            (await request(socks.CONNECT, (alias, tcp_port), login))[0].close()
            for host, given in ((alias, ("", "")), (alias, (detour.user, "no")), (LOCAL, login)):
                with pytest.raises(Refused):
                    await request(socks.CONNECT, (host, tcp_port), given)

            control, relay = await request(socks.UDP_ASSOCIATE, ("0.0.0.0", 0), login)
            with (
                control,
                udp_server() as port,
                socket.socket(type=socket.SOCK_DGRAM) as stranger,
                socket.socket(type=socket.SOCK_DGRAM) as child,
            ):
                child.setblocking(False)
                stranger.sendto(socks.encode_datagram(b"stranger", LOCAL, port), relay)
                child.sendto(socks.encode_datagram(b"child", alias, port), relay)
                async with asyncio.timeout(60):
                    reply = await asyncio.get_running_loop().sock_recv(child, 100)
                assert socks.decode_datagram(reply) == (b"child", alias, port)

    asyncio.run(scenario())
