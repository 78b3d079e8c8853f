"""UDP associations: verdicts, strangers, limits and idleness."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest
import uvloop

from tests.hellos import quic_initials
from tests.router.rig import CLIENT, read, with_nodes
from tests.routing import loopback_router, snapshot_of
from tests.waiting import until
from turnout.config.model import GatewaySettings
from turnout.router import datagrams
from turnout.router.datagrams import Association

SNIFF_ALL = GatewaySettings(strict=True)


@contextlib.asynccontextmanager
async def associated(rules=(), hosts=None, hooks=None, **settings):
    async with loopback_router(rules, hosts, **settings) as router:
        nodes, replies = with_nodes(router, "home", "spare"), []
        association = Association(
            router, "socks", CLIENT, lambda *reply: replies.append(reply), None, **hooks or {}
        )
        yield router, association, nodes, replies


async def deliver(association, peer, host=None):
    """Sends the peer a datagram, and returns the outside port that it came from."""
    address, port = peer.getsockname()
    association.send(b"ping", host or address, port)
    await until(lambda: _has_datagram(peer))
    payload, sender = peer.recvfrom(100)
    assert payload == b"ping"
    return sender


def _has_datagram(peer):
    with contextlib.suppress(BlockingIOError):
        return peer.recv(1, socket.MSG_PEEK)
    return False


def ports_open(router):
    return {flow.port for flow in router.table}


def port_of(peer):
    return peer.getsockname()[1]


def test_each_route_has_one_outside_port_that_admits_only_its_own_strangers(peers):
    direct, stranger, tunnelled, other, blocked = (peers.udp() for _ in range(5))
    rules = [
        f"port:{port_of(tunnelled)},{port_of(other)} -> home",
        f"port:{port_of(blocked)} -> block",
    ]

    async def scenario():
        async with associated(rules) as (_, association, _, replies):
            outside, inside = (
                await deliver(association, direct),
                await deliver(association, tunnelled),
            )
            assert outside != inside
            for link, unwelcome, welcome in [
                (outside, (tunnelled, other, blocked), stranger),
                (inside, (direct, stranger, blocked), other),
            ]:
                for peer in (*unwelcome, welcome):
                    peer.sendto(b"hi", link)
                await until(lambda welcome=welcome: (b"hi", *welcome.getsockname()) in replies)
                assert len(replies) == 1
                replies.clear()
            assert await deliver(association, stranger) == outside

    uvloop.run(scenario())


def test_a_name_that_the_node_resolved_may_answer_from_any_address(peers):
    peer = peers.udp()

    async def scenario():
        async with associated(["a.example -> home"]) as (_, association, nodes, replies):
            nodes["home"].takes_names = True
            peer.sendto(b"pong", await deliver(association, peer, "a.example"))
            await until(lambda: replies)
            assert replies == [(b"pong", *peer.getsockname())]

    uvloop.run(scenario())


@pytest.mark.parametrize("route", ["home", "spare"])
def test_a_quic_flow_keeps_its_name_when_its_node_restarts_or_changes(peers, route):
    peer = peers.udp()

    async def scenario():
        rules = ["a.example -> home"]
        async with associated(rules, gateway=SNIFF_ALL) as (router, association, nodes, _):
            initials = quic_initials("a.example")
            for initial in initials:
                association.send(initial, *peer.getsockname())
            assert [await read(peer) for _ in initials] == initials
            nodes["home"].links[0].close()
            router.judge.use(snapshot_of([f"a.example -> {route}"], gateway=SNIFF_ALL))
            await router.judge_again()
            await deliver(association, peer)
            assert [flow.route for flow in router.table] == [route]
            assert nodes["direct"].links == []

    uvloop.run(scenario())


def test_new_rules_judge_the_address_in_use_not_a_fresh_answer(peers):
    peer, hosts = peers.udp(), {"a.example": "127.0.0.1"}

    async def scenario():
        async with associated(hosts=hosts) as (router, association, _, _):
            await deliver(association, peer, "a.example")
            hosts["a.example"] = "127.0.0.2"
            router.judge.use(snapshot_of(["127.0.0.1 -> block"]))
            assert await router.judge_again() == 1

    uvloop.run(scenario())


def test_a_refusal_is_forgotten_when_the_rules_change(peers):
    peer = peers.udp()

    async def scenario():
        async with associated(["udp -> block"]) as (router, association, _, _):
            for _ in range(5):
                association.send(b"lost", *peer.getsockname())
            await until(lambda: router.table.counts().refused == 1)
            router.judge.use(snapshot_of([]))
            await router.judge_again()
            await deliver(association, peer)

    uvloop.run(scenario())


def test_only_so_many_datagrams_wait_for_a_verdict(peers, monkeypatch):
    monkeypatch.setattr(datagrams, "MAX_HELD", 2)
    peer = peers.udp()

    async def scenario():
        async with associated() as (_, association, _, _):
            held = [association.send(each, *peer.getsockname()) for each in (b"1", b"2", b"3")]
            assert held == [True, True, False]
            assert [await read(peer), await read(peer)] == [b"1", b"2"]
            await deliver(association, peer)

    uvloop.run(scenario())


def test_the_least_recently_used_destination_makes_room(peers, monkeypatch):
    monkeypatch.setattr(datagrams, "MAX_DESTINATIONS", 2)
    busy, quiet, new = (peers.udp() for _ in range(3))

    async def scenario():
        async with associated() as (router, association, _, _):
            for peer in (busy, quiet, busy, new):
                await deliver(association, peer)
            assert ports_open(router) == {port_of(busy), port_of(new)}

    uvloop.run(scenario())


def test_idle_destinations_are_swept_and_the_last_takes_the_outside_port_along(peers):
    busy, quiet = peers.udp(), peers.udp()

    async def scenario():
        emptied = asyncio.Event()
        async with associated(hooks={"on_empty": emptied.set}) as (router, association, nodes, _):
            await deliver(association, quiet)
            for left in ({port_of(busy)}, set()):
                for _ in range(datagrams.IDLE_SWEEPS + 1):
                    if left:
                        await deliver(association, busy)
                    association.sweep()
                assert ports_open(router) == left
                assert emptied.is_set() == nodes["direct"].links[0].closed == (not left)

    uvloop.run(scenario())


def test_a_flow_lives_while_its_shortcut_is_busy_and_keeps_both_counts(peers):
    peer, closed = peers.udp(), []
    shortcut = SimpleNamespace(sent=10, received=20, datagrams=0, close=lambda: closed.append(1))

    async def scenario():
        async with associated(hooks={"shorten": lambda *_: shortcut}) as (
            router,
            association,
            _,
            _,
        ):
            await deliver(association, peer)
            (flow,) = router.table
            for busy in (True, False):
                for _ in range(datagrams.IDLE_SWEEPS + 1):
                    shortcut.datagrams += busy
                    association.sweep()
                assert bool(ports_open(router)) == busy == (not closed)
            assert (flow.carrier.sent, flow.carrier.received) == (14, 20)

    uvloop.run(scenario())


def test_a_quic_hello_that_found_no_room_does_not_go_direct(peers):
    peer = peers.udp()

    async def scenario():
        rules = ["a.example -> home"]
        async with associated(rules, gateway=SNIFF_ALL) as (router, association, nodes, _):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(datagrams, "MAX_HELD", 0)
                for initial in quic_initials("a.example"):
                    association.send(initial, *peer.getsockname())
            await until(lambda: router.table.counts().refused or nodes["direct"].links)
            assert nodes["direct"].links == []

    uvloop.run(scenario())
