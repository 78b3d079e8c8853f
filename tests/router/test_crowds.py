"""Many flows at once: what they may hold, and what they cost."""

import asyncio
import errno
import sys
import threading

import pytest
import uvloop

from tests.router.rig import read
from tests.routing import loopback_router, snapshot_of
from tests.waiting import until
from turnout.core.facts import UNKNOWN
from turnout.router import associations, local, neighbours
from turnout.router import router as burst_limiter
from turnout.router.datagrams import Association
from turnout.router.flow import Flow
from turnout.router.shares import FairCache

GREEDY, QUIET = "192.0.2.201", "192.0.2.202"


def test_a_busy_source_pushes_out_only_its_own_memories():
    cache = FairCache(10)
    cache.put(QUIET, 0, "kept")
    dropped = [cache.put(GREEDY, number, number) for number in range(100)]
    assert dropped == [None] * 9 + list(range(91))
    assert cache.put(QUIET, 1, "newer") == 91
    assert (cache.pop(QUIET, 0), cache.get(QUIET, 0), cache.get(GREEDY, 99)) == ("kept", None, 99)
    assert cache.put(GREEDY, 100, 100) is None


def test_a_quiet_hosts_flow_does_not_wait_behind_a_burst():
    async def scenario():
        async with loopback_router() as router:
            sources = [GREEDY] * 500 + [QUIET]
            flows = [Flow("tun", "udp", (each, 1), "127.0.0.1", 9) for each in sources]
            tasks = [asyncio.create_task(router.admit(flow)) for flow in flows]
            await tasks[-1]
            tasks.pop(400).cancel()
            await asyncio.gather(*tasks)
            assert flows[-1].id == burst_limiter.EACH_TURN + 1 and flows[-2].id == 500

    uvloop.run(scenario())


@pytest.mark.parametrize("rule", ["app:curl -> block", "from:02:00:00:00:00:01 -> block"])
def test_without_descriptors_a_source_is_taken_for_neither_guest_nor_machine(monkeypatch, rule):
    def no_socket(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    async def scenario():
        async with loopback_router([rule]) as router:
            flows = [Flow("tun", "udp", (QUIET, 1), "127.0.0.1", 9) for _ in range(2)]
            local._is_ours.cache_clear()
            with monkeypatch.context() as patched:
                patched.setattr(local.socket, "socket", no_socket)
                await router.admit(flows[0])
            assert flows[0].route == "block"
            if rule.startswith("app:"):  # a MAC address would be sought on a real link
                await router.admit(flows[1])
                assert flows[1].route == "direct"

    uvloop.run(scenario())


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [("MAX_OPENING", 24, "being opened"), ("MAX_ALL_HELD_BYTES", 30_000, "waiting datagrams")],
)
def test_waiting_datagrams_are_shared_out_and_given_back(peers, monkeypatch, limit, value, words):
    monkeypatch.setattr(associations, limit, value)
    peer = peers.udp()

    async def scenario():
        async with loopback_router() as router:

            def send(source, port):
                association = Association(router, "tun", (source, port), lambda *_: None, None)
                return association.send(bytes(1000), *peer.getsockname())

            for _ in range(2):
                assert [send(GREEDY, port) for port in range(50)] == [True] * 7 + [False] * 43
                assert send(QUIET, 1)
                for _ in range(8):
                    await read(peer)
                await until(lambda: not router.associations.opening.total)
            [warning] = router.table.shortages.current()
            assert GREEDY in warning and words in warning
        assert router.table.descriptors.total == router.table.flows.total == 0

    uvloop.run(scenario())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_new_app_rules_take_one_look_at_each_descriptor(peers, monkeypatch):
    from turnout.apps.owners import system_linux

    links, read_link = [], system_linux._link
    monkeypatch.setattr(
        system_linux, "_link", lambda *place: links.append(place) or read_link(*place)
    )
    monkeypatch.setattr(system_linux, "pids", list)  # which leaves this process
    target, senders = peers.udp().getsockname(), [peers.udp() for _ in range(300)]

    async def scenario():
        async with loopback_router() as router:
            for sender in senders[::2] + senders[1::2]:
                await router.admit(flow := Flow("tun", "udp", sender.getsockname(), *target))
                router.table.add(flow)
            snapshot = snapshot_of(["process:absent -> block"])
            await router.judge.owners.configure(snapshot.rule_keys)
            router.judge.use(snapshot)
            assert await router.judge_again() == 0
            assert all(flow.owner.pid for flow in router.table)
            router.judge.owners.close()

    uvloop.run(scenario())
    assert len(links) < 4 * len(senders)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux looks MAC addresses up")
def test_hosts_that_cannot_be_found_leave_the_threads_free(monkeypatch):
    asked, answer = [], threading.Event()

    def look_up(address):
        asked.append(address)
        answer.wait(10)

    monkeypatch.setattr("turnout.router.neighbours_linux.look_up", look_up)
    monkeypatch.setattr(neighbours, "MAX_SOUGHT", 40)

    async def scenario():
        known, sources = neighbours.Neighbours(), [f"192.0.2.{n}" for n in range(150, 190)]
        waiting = asyncio.gather(*map(known.mac_of, sources * 5))
        await until(lambda: len(asked) == neighbours.MAX_THREADS)
        assert await known.mac_of(QUIET) is UNKNOWN
        await asyncio.to_thread(answer.set)
        assert set(await waiting) == {UNKNOWN} and sorted(asked) == sources

    uvloop.run(scenario())


def test_a_filtered_cache_keeps_its_order_and_its_limit():
    cache = FairCache(3)
    for number in range(3):
        cache.put("192.0.2.1", number, number)
    kept = cache.filtered(lambda value: value != 0)
    assert [kept.put("192.0.2.1", number, number) for number in (3, 4)] == [None, 1]
