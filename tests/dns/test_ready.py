"""Ready replies are those that the resolver would give, and end when it would give another."""

import asyncio
import contextlib
import socket
import time
from dataclasses import replace
from functools import partial

import dns.asyncquery
import dns.flags
import dns.message
import pytest
from dns.rcode import NXDOMAIN, REFUSED

from tests.dns.mocks import values
from tests.routing import snapshot_of
from turnout.apps.owners.lookup import Owners
from turnout.core.protocols import Answer
from turnout.dns import cache, reply_cache, server, system
from turnout.dns.server import PortableReader
from turnout.fastpath.reply_cache_policy import steadiness
from turnout.router import observed
from turnout.router.judge import Judge
from turnout.router.local import is_ours
from turnout.router.query_judge import QueryJudge

LOOPBACK = socket.inet_aton("127.0.0.1")


def judged(world, rules=()):
    """Puts a real judge behind the world's resolver, wired as in the daemon."""
    judge = Judge(
        snapshot_of(rules, selected="home"),
        lambda _: True,
        Owners(lambda _: []),
        lambda: world.resolver,
    )

    async def observe(answer):
        world.observed.append(answer)
        judge.learn(answer)

    world.route_name, world.observe = QueryJudge(judge).route_name, observe
    judge.changes.on_stale_answers(world.resolver.ready.clear)
    world.resolver.ready.steadiness = partial(steadiness, judge)
    return judge


def wire_of(name="a.example", kind="A", **options):
    return dns.message.make_query(name, kind, **options).to_wire()


def ready_for(world, wire, sender=LOOPBACK):
    return world.resolver.ready.replies.answer(sender, wire, cache.now())


async def make_ready(world, wire):
    for _ in range(2):  # the first may itself be news that empties the table
        await world.send(wire)
    assert ready_for(world, wire)


@contextlib.asynccontextmanager
async def listening(world, address="127.0.0.1", allowed=lambda _: True):
    listener = await server.serve_dns(world.resolver, address, 0, allowed)
    try:
        yield listener
    finally:
        await listener.close()


async def ask(listener, name="a.example", place="127.0.0.1", **options):
    query = dns.message.make_query(name, "A")
    return await dns.asyncquery.udp(query, place, 5, listener.port, **options)


async def test_ready_replies_equal_the_resolvers_until_the_ttl_ends(world, monkeypatch):
    clock = [1000.0]
    for module in (cache, reply_cache):
        monkeypatch.setattr(module, "now", lambda: clock[0])
    judged(world, ["ads.example -> block"])
    world.dialers["direct"].ipv6 = False
    world.direct.answers["big.example", "A"] = [
        f"big.example. 20 A 192.0.2.{n}" for n in range(1, 60)
    ]
    world.direct.answers["a.example", "A"] = ["a.example. 20 A 192.0.2.1"]
    shapes = [
        {},
        {"flags": 0},
        {"flags": dns.flags.CD | dns.flags.AD},
        {"use_edns": 0, "payload": 600},
        {"use_edns": 0, "payload": 4096},
        {"want_dnssec": True},
    ]
    questions = [("a.example", "A"), ("big.example", "A"), ("ads.example", "A"), ("a.b", "AAAA")]
    world.resolver.check_ready()
    for shape in shapes:
        for question in questions:
            await world.send(wire_of(*question, **shape))
    clock[0] += 7.5
    for shape in shapes:
        for name, kind in questions:
            wire = wire_of(name.title(), kind, **shape)
            assert ready_for(world, wire) == await world.send(wire)
    assert dns.message.from_wire(ready_for(world, wire_of())).answer[0].ttl == 13
    clock[0] += 12.5
    assert ready_for(world, wire_of()) is None
    assert ready_for(world, wire_of("big.example")) is None


async def test_a_damaged_query_gets_the_resolvers_reply_or_none(world, monkeypatch):
    for module in (cache, reply_cache):
        monkeypatch.setattr(module, "now", lambda: 1000.0)
    judged(world)
    wire = wire_of(use_edns=0, pad=64)
    await make_ready(world, wire)
    damaged = [wire[:size] for size in range(len(wire))]
    for at in range(len(wire)):
        damaged += [wire[:at] + bytes([wire[at] ^ 1 << bit]) + wire[at + 1 :] for bit in range(8)]
    replies = {each: reply for each in damaged if (reply := ready_for(world, each))}
    assert 0 < len(replies) < len(damaged)
    for each, reply in replies.items():
        assert reply == await world.send(each)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("address", "place"), [("0.0.0.0", "127.0.0.9"), ("::", "127.0.0.9"), ("::", "::1")]
)
async def test_repeats_follow_a_reload(world, monkeypatch, native, address, place):
    if not native:
        monkeypatch.setattr(server, "make_reader", lambda udp, _: PortableReader(udp))
    judge = judged(world)
    async with listening(world, address) as listener:
        for _ in range(20):
            assert values(await ask(listener, place=place)) == ["192.0.2.1"]
        assert (len(world.observed) < 20) == native
        judge.use(snapshot_of(["a.example -> tunnel"], selected="home"))
        assert values(await ask(listener, place=place)) == ["192.0.2.2"]
        judge.use(snapshot_of(["a.example -> block"]))
        assert (await ask(listener, place=place)).rcode() == NXDOMAIN


async def test_a_burst_of_hits_and_misses_is_answered_whole(world):
    judged(world)
    loop = asyncio.get_running_loop()
    async with listening(world) as listener:
        await ask(listener)
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.setblocking(False)
            client.connect(("127.0.0.1", listener.port))
            names = {n: "a.example" if n % 5 else f"n{n}.example" for n in range(150)}
            for number, name in names.items():
                client.send(wire_of(name, id=number))
            replies = [dns.message.from_wire(await loop.sock_recv(client, 512)) for _ in names]
    assert {reply.id: reply.answer[0].name.to_text(True) for reply in replies} == names


async def test_each_sender_has_its_own_route_and_admission(world):
    judged(world, ["from:127.0.0.7 -> tunnel"])
    allowed = {"127.0.0.1", "127.0.0.7"}
    async with listening(world, allowed=allowed.__contains__) as listener:
        for _ in range(3):
            assert values(await ask(listener)) == ["192.0.2.1"]
            assert values(await ask(listener, source="127.0.0.7")) == ["192.0.2.2"]
            assert (await ask(listener, source="127.0.0.8")).rcode() == REFUSED
        allowed.remove("127.0.0.7")
        listener.forget_senders()
        assert (await ask(listener, source="127.0.0.7")).rcode() == REFUSED


async def test_a_changed_resolv_conf_is_noticed(world, monkeypatch):
    monkeypatch.setattr(system, "RECHECK_SECONDS", 0)
    judged(world)
    async with listening(world) as listener:
        for _ in range(3):
            assert values(await ask(listener, "nas.lan")) == ["192.168.1.9"]
        world.paths.resolv_conf.write_text(f"nameserver 127.0.0.1:{world.direct.port}\n\n")
        assert values(await ask(listener, "nas.lan")) == ["192.0.2.1"]


async def test_nothing_is_kept_when_the_source_does_not_settle_the_route(world):
    judge = judged(world)
    for snapshot in (
        snapshot_of(["from:02:00:00:00:00:01 -> block"]),
        snapshot_of(["user:0 -> block"]),
        replace(snapshot_of([]), paused=True),
    ):
        judge.use(snapshot)
        assert steadiness(judge, "a.example", "127.0.0.1", None) is None


async def test_what_could_change_an_answer_empties_the_table(world, monkeypatch):
    monkeypatch.setattr(observed, "MAX_SIGHTINGS", 1)
    judge, resolver, wire = judged(world), world.resolver, wire_of()

    def set_the_clock():
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 5)
        resolver.check_ready()

    for change in (
        world.configure,
        resolver.network_changed,
        lambda: resolver.set_own_endpoints([("127.0.0.1", 1)], is_ours),
        lambda: judge.learn(Answer("b.example", (), ("192.0.2.77",), 60)),
        lambda: judge.learn(Answer("b.example", ("a.example",), (), 60)),
        set_the_clock,
    ):
        await make_ready(world, wire)
        change()
        assert ready_for(world, wire) is None
    await make_ready(world, wire)
    await resolver.bootstrap("a.example", fresh=True)
    assert ready_for(world, wire) is None


async def test_a_reply_begun_before_a_reload_is_not_kept(world):
    judge, wire = judged(world), wire_of()
    await world.send(wire_of("b.example"))
    world.direct.forge = lambda *_: judge.use(snapshot_of(["a.example -> block"]))
    assert await world.send(wire)
    assert ready_for(world, wire) is None


async def test_a_repeat_makes_its_name_the_latest_at_the_address(world):
    judge = judged(world)
    async with listening(world) as listener:
        for name in ["a.example", "b.example", "c.example"] * 3:
            await ask(listener, name)
            assert judge.observed.names_at("192.0.2.1")[-1] == name
    assert len(world.observed) < 9


async def test_a_sighting_that_ends_too_soon_is_not_steady(world):
    judge, answer = judged(world), Answer("a.example", (), ("192.0.2.1",), 60)
    judge.learn(answer)
    assert steadiness(judge, "a.example", "127.0.0.1", answer)
    assert steadiness(judge, "a.example", "127.0.0.1", replace(answer, ttl=5000)) is None


async def test_the_table_is_bounded(world):
    replies, padding = world.resolver.ready.replies, bytes(4000)
    wires = [wire_of(f"n{number}.example") for number in range(1500)]
    for wire in wires:
        replies.keep(LOOPBACK, wire, wire + padding, (), 0, 0.0, 1.0, None)
    assert replies.answer(LOOPBACK, wires[0], 0.5) is None
    assert replies.answer(LOOPBACK, wires[-1], 0.5) == wires[-1] + padding
    with pytest.raises(ValueError, match="outside"):
        replies.keep(LOOPBACK, wires[0], wires[0], (len(wires[0]) - 3,), 0, 0.0, 1.0, None)
