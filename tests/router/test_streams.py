"""TCP flows: clients that stay silent, and rules that change under a flow."""

import asyncio
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest
import uvloop

from tests.hellos import client_hello
from tests.router.rig import read, with_nodes
from tests.routing import loopback_router, snapshot_of
from tests.waiting import until
from turnout.config.model import GatewaySettings, Group
from turnout.core.protocols import Answer, Refusal, Refused
from turnout.firewall.policy import FirewallError
from turnout.router import server_names, streams

SNIFF_ALL = GatewaySettings(strict=True)
HOSTS = {"a.example": "127.0.0.1", "b.example": "127.0.0.1", "c.example": "127.0.0.1"}


def test_a_silent_client_hears_the_banner_over_one_connection(peers):
    async def scenario():
        async with loopback_router(["a.example -> home"], gateway=SNIFF_ALL) as router:
            nodes, server = with_nodes(router, "home"), peers.listener()
            client, flow, carrying = peers.call(router, *server.getsockname())
            (await peers.accept(server)).send(b"220 hello")
            assert await read(client) == b"220 hello"
            await carrying
            assert flow.route == "direct" and len(nodes["direct"].dialled) == 1

    uvloop.run(scenario())


def test_an_early_dial_does_not_take_a_route_that_changed_while_it_waited(peers):
    async def scenario():
        async with loopback_router(["a.example -> home"], gateway=SNIFF_ALL) as router:
            nodes, server = with_nodes(router, "home"), peers.listener()
            select_dialer = router.select_dialer

            async def overtaken(flow):
                router.select_dialer, chosen = select_dialer, await select_dialer(flow)
                router.judge.use(snapshot_of(["127.0.0.1 -> home"], gateway=SNIFF_ALL))
                return chosen

            router.select_dialer = overtaken
            client, flow, carrying = peers.call(router, *server.getsockname())
            await until(lambda: router.select_dialer is not overtaken)
            client.send(hello := client_hello("b.example"))
            assert await read(await peers.accept(server)) == hello
            await carrying
            assert flow.route == "home" and not nodes["direct"].dialled

    uvloop.run(scenario())


def test_a_late_hello_still_picks_the_route(peers, monkeypatch):
    monkeypatch.setattr(streams, "HELLO_TIMEOUT", 0.05)

    async def scenario():
        async with loopback_router(["a.example -> home"], gateway=SNIFF_ALL) as router:
            nodes, server = with_nodes(router, "home"), peers.listener()
            client, _, carrying = peers.call(router, *server.getsockname())
            early = await peers.accept(server)
            await asyncio.sleep(0.1)
            client.send(hello := client_hello("a.example"))
            assert await read(early) == b""
            assert await read(await peers.accept(server)) == hello
            await carrying
            assert nodes["home"].dialled == [server.getsockname()]

    uvloop.run(scenario())


def test_a_request_that_never_ends_goes_on_without_a_name(peers, monkeypatch):
    monkeypatch.setattr(streams, "HELLO_TIMEOUT", 0.05)

    async def scenario():
        async with loopback_router(["a.example -> block"], gateway=SNIFF_ALL) as router:
            server = peers.listener()
            client, _, carrying = peers.call(router, *server.getsockname())
            client.send(start := b"GET / HTTP/1.1\r\n")
            assert await read(await peers.accept(server)) == start
            await carrying
            assert router.table.counts().nameless == 1

    uvloop.run(scenario())


def test_giving_up_on_a_silent_client_closes_the_early_connection(peers):
    async def scenario():
        async with loopback_router(["a.example -> block"], gateway=SNIFF_ALL) as router:
            server = peers.listener()
            _, _, carrying = peers.call(router, *server.getsockname())
            early = await peers.accept(server)
            carrying.cancel()
            assert await read(early) == b""

    uvloop.run(scenario())


def test_rules_that_change_during_the_look_up_prevent_the_direct_dial(peers):
    async def scenario():
        async with loopback_router() as router:
            nodes, server = with_nodes(router), peers.listener()

            async def answer_after_a_reload(_name, _route, _asker):
                router.judge.use(snapshot_of(["a.example -> block"]))
                return ["127.0.0.1"]

            router.judge.resolver.addresses = answer_after_a_reload
            with pytest.raises(Refused) as refused:
                await peers.call(router, "a.example", server.getsockname()[1])[2]
            assert refused.value.refusal is Refusal.BLOCKED
            assert nodes["direct"].dialled == []

    uvloop.run(scenario())


@pytest.mark.parametrize(
    ("rules", "changed_nodes", "kept"),
    [
        (["x.example -> block", "c.example -> home"], (), "abc"),
        (["a.example -> block", "c.example -> home"], (), "bc"),
        ([], (), "ab"),
        (["c.example -> home"], ("home",), "ab"),
        (["b.example -> direct", "127.0.0.1 -> home"], (), "bc"),
    ],
)
def test_new_rules_end_just_the_flows_whose_route_changed(peers, rules, changed_nodes, kept):
    async def scenario():
        async with loopback_router(["c.example -> home"], HOSTS) as router:
            with_nodes(router, "home")
            server, ends = peers.listener(), {}
            for name in HOSTS:
                client, _, carrying = peers.call(router, name, server.getsockname()[1])
                ends[name[0]] = client, await peers.accept(server)
                await carrying
            router.judge.use(snapshot_of(rules))
            assert await router.judge_again(changed_nodes) == len(HOSTS) - len(kept)
            for letter, (client, served) in ends.items():
                if letter in kept:
                    client.send(b"more")
                assert await read(client if letter not in kept else served) == (
                    b"more" if letter in kept else b""
                )
            await until(lambda: router.table.counts().open == len(kept))

    uvloop.run(scenario())


def make_home_a_group(router, *members):
    """The group picks its first member, until a recheck finds that one down."""
    alive, snapshot = list(members), snapshot_of(["a.example -> block", "127.0.0.1 -> home"])
    config = replace(snapshot.config, gateway=SNIFF_ALL, groups={"home": Group(nodes=members)})
    router.judge.use(replace(snapshot, config=config))
    router.judge.in_use = lambda route, _host: alive[0] if route == "home" else route
    recheck = AsyncMock(side_effect=lambda _route, _host, node: alive.remove(node))
    router.groups = Mock(recheck=recheck, revive=AsyncMock())


def test_a_silent_client_does_not_keep_a_node_that_left_its_group(peers):
    async def scenario():
        async with loopback_router() as router:
            nodes, server = with_nodes(router, "a", "b"), peers.listener()
            make_home_a_group(router, "a", "b")
            client, flow, carrying = peers.call(router, *server.getsockname())
            early = await peers.accept(server)
            make_home_a_group(router, "b")
            client.send(hello := client_hello("b.example"))
            assert await read(early) == b""
            assert await read(await peers.accept(server)) == hello
            await carrying
            assert flow.node == "b" and len(nodes["b"].dialled) == 1

    uvloop.run(scenario())


def test_a_silent_client_fails_over_to_another_member(peers):
    async def scenario():
        async with loopback_router() as router:
            nodes, server = with_nodes(router, "a", "b"), peers.listener()
            nodes["a"].connect = AsyncMock(side_effect=Refused(Refusal.NODE_DOWN, "it is down"))
            make_home_a_group(router, "a", "b")
            client, flow, carrying = peers.call(router, *server.getsockname())
            (await peers.accept(server)).send(b"220 hello")
            assert await read(client) == b"220 hello"
            await carrying
            assert flow.node == "b"

    uvloop.run(scenario())


def test_an_answer_that_the_firewall_cannot_take_is_refused():
    async def scenario():
        enforce = AsyncMock(side_effect=FirewallError("Too many open files"))
        async with loopback_router(["a.example -> block"], enforce=enforce) as router:
            with pytest.raises(Refused, match="Too many open files"):
                await router.observe(Answer("a.example", (), ("192.0.2.1",), 60))

    uvloop.run(scenario())


def test_an_ftp_server_of_unknown_address_is_heard_only_once_the_fast_path_is_off(
    peers, monkeypatch
):
    async def scenario():
        async with loopback_router(["work.example -> home"]) as router:
            home = with_nodes(router, "home")["home"]
            connect, home.takes_names = home.connect, True
            home.connect = lambda _names, port: connect(["127.0.0.1"], port)
            server, relay, was_off = peers.listener(), router.relay, []
            monkeypatch.setattr(server_names, "FTP_PORTS", server.getsockname()[1:])

            def join(*sockets):
                was_off.append(router.must_see_every_flow)
                return relay.join(*sockets)

            router.relay = Mock(join=join)
            _, flow, carrying = peers.call(router, "work.example", server.getsockname()[1])
            await carrying
            assert flow.is_unlocated and was_off == [True]

    uvloop.run(scenario())
