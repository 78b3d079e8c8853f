"""A name that goes direct only by its address is asked again directly, and no other name is."""

import dns.rcode
import pytest

from tests.dns.mocks import values
from tests.dns.test_ready import judged, ready_for, wire_of
from tests.routing import snapshot_of
from turnout.control.messages import ExplainQuery
from turnout.dns import nearby, resolver
from turnout.router.explain import explain
from turnout.router.flow import Flow
from turnout.router.query_judge import QueryJudge

NEAR, FAR, FOREIGN, V6 = "192.0.2.1", "192.0.2.2", "198.51.100.1", "2001:db8::1"
DOMESTIC = "192.0.2.0/24"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(nearby, "WAIT_SECONDS", 30)
    monkeypatch.setattr(resolver, "WAIT_FOR_CLAIM_SECONDS", 30)
    monkeypatch.setattr(resolver, "WAIT_FOR_IPV6_SECONDS", 30)


def exclusive(world, *rules, **settings):
    judge = judged(world)
    world.resolver.families = QueryJudge(judge)
    judge.use(snapshot_of(rules, "exclusive", selected="home", **settings))
    world.tunnel.authority = ["example. 300 SOA ns.example. admin.example. 1 1 1 1 300"]
    return judge


def give(upstream, *addresses, kind="A"):
    upstream.answers["a.example", kind] = [f"a.example. 300 {kind} {each}" for each in addresses]


async def dialled(judge):
    flow = Flow("socks", "tcp", ("127.0.0.1", 5000), "a.example", 443)
    judge.begin(flow)
    await judge.settle(flow)
    return flow.route, list(await judge.hosts(flow, takes_names=False))


async def test_the_direct_answer_is_served_cached_and_explained(world):
    judge = exclusive(world, DOMESTIC)
    give(world.tunnel, FAR)
    give(world.direct, NEAR)
    for _ in range(2):
        assert values(await world.ask("a.example")) == [NEAR]
    assert world.direct.names == ["a.example"]
    assert world.observed[-1].addresses == (NEAR,)
    assert await dialled(judge) == ("direct", [NEAR])
    report = await explain(judge, ExplainQuery("a.example"), world.dialer)
    assert report.address == NEAR
    assert any("asked again" in note and "directly" in note for note in report.notes)

    wire = wire_of()
    reply = await world.send(wire)
    assert ready_for(world, wire)[-4:] == reply[-4:] == bytes((192, 0, 2, 1))
    judge.use(snapshot_of([], "exclusive", selected="home"))
    assert ready_for(world, wire) is None
    assert values(await world.ask("a.example")) == [FAR]


@pytest.mark.parametrize(
    ("rules", "addresses"),
    [
        ([DOMESTIC], [FOREIGN]),
        ([DOMESTIC], [FAR, FOREIGN]),
        (["a.example -> tunnel", DOMESTIC], [FAR]),
        (["a.example port:443 -> tunnel", DOMESTIC], [FAR]),
        (["list:missing -> tunnel", DOMESTIC], [FAR]),
        ([f"{V6} -> tunnel", DOMESTIC], [FAR]),
        (["0.0.0.0/0"], ["0.0.0.0"]),
        (["0.0.0.0/0"], ["10.0.0.1"]),
    ],
)
async def test_a_name_that_may_be_tunnelled_is_not_shown(world, rules, addresses):
    judge = exclusive(world, *rules)
    give(world.tunnel, *addresses)
    give(world.tunnel, V6, kind="AAAA")
    assert sorted(values(await world.ask("a.example"))) == addresses
    await world.ask("a.example", "AAAA")
    await dialled(judge)
    assert not world.direct.names


async def test_lockdown_asks_nothing_directly(world):
    exclusive(world, DOMESTIC, chosen_kill_switch="lockdown")
    assert values(await world.ask("a.example")) == [FAR]
    assert not world.direct.names


async def test_a_family_that_is_withheld_stays_so(world):
    judge = exclusive(world, DOMESTIC)
    for upstream in (world.tunnel, world.direct):
        give(upstream, V6, kind="AAAA")
    assert values(await world.ask("a.example")) == [NEAR]
    assert values(await world.ask("a.example", "AAAA")) == []
    assert await dialled(judge) == ("direct", [NEAR])


@pytest.mark.parametrize(
    "answer", [[FOREIGN], [NEAR, FOREIGN], ["127.0.0.1"], ["10.0.0.1"], [], "fails", "is silent"]
)
async def test_a_bad_direct_answer_leaves_the_tunnels(world, monkeypatch, answer):
    judge = exclusive(world, DOMESTIC, "private")
    if answer == "fails":
        world.direct.rcode = dns.rcode.SERVFAIL
    elif answer == "is silent":
        world.direct.silent = True
        monkeypatch.setattr(nearby, "WAIT_SECONDS", 0.01)
    else:
        give(world.direct, *answer)
    assert values(await world.ask("a.example")) == [FAR]
    assert await dialled(judge) == ("direct", [FAR])
    assert {answer.addresses for answer in world.observed} == {(FAR,)}
