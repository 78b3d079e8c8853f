"""A rule about one family's addresses is not dodged by way of the other family."""

import pytest
from dns.rcode import NOERROR

from tests.dns.mocks import values
from tests.dns.test_ready import judged, ready_for, wire_of
from tests.routing import snapshot_of
from turnout.control.messages import ExplainQuery
from turnout.router.explain import explain
from turnout.router.query_judge import QueryJudge

V4, V6 = "192.0.2.1", "2001:db8::1"


def dual_stack(world, rules, ttl=300):
    judge = judged(world, rules)
    world.resolver.families = QueryJudge(judge)
    world.direct.answers["a.example", "A"] = [f"a.example. {ttl} A {V4}"]
    world.direct.answers["a.example", "AAAA"] = [f"a.example. 300 AAAA {V6}"]
    world.direct.answers["a.example", "HTTPS"] = [f"a.example. 300 HTTPS 1 . ipv6hint={V6}"]
    return judge


@pytest.mark.parametrize(
    ("rules", "served"),
    [
        ([V4], [V4]),
        ([V6], [V6]),
        ([f"{V4} port:443"], [V4]),
        ([f"{V4} no-resolve"], [V4]),
        (["udp", V4], [V4]),
        ([V4, V6], [V4, V6]),
        ([V4, f"{V6} -> direct"], [V4, V6]),
        ([f"{V4} port:443", f"{V6} port:80"], [V4, V6]),
        ([f"{V4} -> direct"], [V4, V6]),
        (["198.51.100.0/24"], [V4, V6]),
    ],
)
async def test_only_the_claimed_family_is_answered(world, rules, served):
    dual_stack(world, rules)
    for _ in range(2):
        ipv6, ipv4 = await world.ask("a.example", "AAAA"), await world.ask("a.example")
        assert values(ipv4) + values(ipv6) == served
        assert ipv4.rcode() == ipv6.rcode() == NOERROR
    assert bool(values(await world.ask("a.example", "HTTPS"))) == (V6 in served)


@pytest.mark.parametrize("rule", [V4, "198.51.100.0/24"])
@pytest.mark.parametrize(("ttl", "is_kept"), [(300, True), (5, False)])
async def test_a_ready_reply_does_not_outlast_the_other_family(world, rule, ttl, is_kept):
    judge, wire = dual_stack(world, [rule], ttl), wire_of(kind="AAAA")
    for _ in range(2):
        await world.send(wire)
    assert bool(ready_for(world, wire)) == is_kept
    judge.use(snapshot_of([]))
    assert ready_for(world, wire) is None


@pytest.mark.parametrize(("rule", "family"), [(V4, "IPv4"), (V6, "IPv6")])
async def test_explain_says_so(world, rule, family):
    judge = dual_stack(world, [rule])
    await world.ask("a.example")
    await world.ask("a.example", "AAAA")
    world.dialers["home"].check = lambda *_: None
    report = await explain(judge, ExplainQuery("a.example"), world.dialer)
    assert (report.action, report.address) == ("tunnel", rule)
    assert any(f"answers with {family} alone" in note for note in report.notes)
