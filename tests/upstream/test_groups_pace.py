"""When groups check their members, by a clock that the test moves."""

import asyncio
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from turnout.config.groups import with_groups_spelled_out
from turnout.config.model import Config, Group
from turnout.core.protocols import Refusal, Refused
from turnout.nodes.links import parse_link
from turnout.upstream.groups import TICK, Groups

NODE = parse_link("socks5://192.0.2.1:1")


class World:
    """Nodes `n0`, `n1` and so on, which answer in the order of their numbers."""

    def __init__(self, count, selected, **groups):
        self.now, self.checks, self.dead = 1000.0, Counter(), set()
        self.names = tuple(f"n{number}" for number in range(count))
        self.latencies = {name: 0.1 + at / 1000 for at, name in enumerate(self.names)}
        upstreams = SimpleNamespace(problem=lambda _: None, dialer=lambda name: name)
        self.groups = Groups(upstreams, self.measure, lambda: None, lambda: self.now)
        self.groups._run = asyncio.Event().wait  # the test ticks
        groups = {n: Group((), **{"listed": self.names} | keys) for n, keys in groups.items()}
        nodes = dict.fromkeys(self.names, NODE)
        config = Config(Path("config.yaml"), nodes=nodes, groups=groups, selected=selected)
        self.groups.configure(with_groups_spelled_out(config), ())

    async def measure(self, node, _url, _timeout):
        self.checks[node] += 1
        if node in self.dead:
            raise Refused(Refusal.TIMED_OUT, "no answer")
        return self.latencies[node]

    async def spend(self, seconds, route=None):
        """With a flow through `route` at each tick. Returns the number of checks."""
        before = self.checks.total()
        for _ in range(int(seconds / TICK)):
            self.now += TICK
            if route:
                node = self.groups.in_use(route)
                self.groups.carried(node, SimpleNamespace(received=node not in self.dead))
            self.groups.tick()
            await asyncio.gather(*self.groups._checks.running.values())
        return self.checks.total() - before


@pytest.mark.parametrize("every", [None, 300])
def test_forty_groups_of_500_nodes_start_gently_and_then_sleep(every):
    async def scenario():
        world = World(500, "g0", **{f"g{n}": {"every": every} for n in range(40)})
        assert 0 < await world.spend(10) <= 50
        await world.spend(20)
        assert await world.spend(600) <= 20

    asyncio.run(scenario())


def test_answered_flows_replace_checks_and_silence_moves_the_group():
    async def scenario():
        world = World(60, "auto", auto={}, twin={})
        world.latencies["n50"] = 0.01
        await world.spend(20, "auto")
        assert world.groups.pick("auto") == world.groups.pick("twin") == "n50"
        assert await world.spend(60, "auto") <= 8
        world.dead = {"n50", *world.names[:10]}
        await world.spend(3.5, "auto")
        assert world.groups.pick("auto") == "n10"

    asyncio.run(scenario())


def test_a_group_of_groups_fails_over_returns_and_skips_a_direct_choice():
    async def scenario():
        world = World(
            20,
            "outer",
            open={"listed": ("direct", "n5"), "pick": "manual"},
            near={"listed": ("n0", "n1")},
            outer={"listed": ("open", "near", "n9"), "pick": "failover"},
        )
        for dead, node in ((), "n0"), (("n0",), "n1"), (("n0", "n1"), "n9"), (("n0",), "n1"):
            world.dead = set(dead)
            await world.spend(20, "outer")
            assert world.groups.dialer("outer") == node

    asyncio.run(scenario())


def test_balance_keeps_a_site_on_its_node_while_others_come_and_go():
    async def scenario():
        world = World(6, "spread", spread={"pick": "balance", "every": 1})
        await world.spend(3)

        def placed(host):
            return [world.groups.in_use("spread", f"{host}.site{n}.co.uk") for n in range(100)]

        first = placed("www")
        assert set(first) == set(world.names) and placed("cdn") == first
        world.dead = {"n2"}
        await world.spend(5)
        moved = placed("www")
        assert [old != new for old, new in zip(first, moved, strict=True)] == [
            old == "n2" for old in first
        ]
        world.dead = set()
        await world.spend(10)
        assert world.groups.problem("n2") is None and placed("www") == moved

    asyncio.run(scenario())


def test_an_empty_group_refuses_and_says_why():
    async def scenario():
        with pytest.raises(Refused, match="group japan is down: no node fits its patterns"):
            World(2, "japan", japan={"match": "jp"}).groups.dialer("japan")

    asyncio.run(scenario())


@pytest.mark.parametrize("pick", ["fastest", "failover", "balance"])
def test_the_first_flow_after_a_sleep_waits_for_a_member_that_answers(pick):
    async def scenario():
        world = World(4, "auto", auto={"pick": pick})
        await world.spend(5, "auto")
        before = world.checks.total()
        await world.groups.revive("auto")
        assert world.checks.total() == before  # a busy group's flows wait for nothing
        world.dead = {world.groups.in_use("auto", "site.example")}
        world.now += 20
        await world.groups.revive("auto", "site.example")
        assert world.groups.in_use("auto", "site.example") not in world.dead

    asyncio.run(scenario())
