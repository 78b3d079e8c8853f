"""The loop that fetches facts: only those that matter, and protective when one cannot be had."""

import asyncio

import pytest

from tests.router.rig import flow_to, see
from tests.routing import TableResolver, snapshot_of
from turnout.apps.owners.lookup import Owners
from turnout.config.model import DnsSettings, GatewaySettings
from turnout.core.facts import UNKNOWN
from turnout.core.protocols import Refusal, Refused
from turnout.router.judge import Judge, Progress
from turnout.router.query_judge import QueryJudge

A, B = "198.51.100.1", "198.51.100.2"
SILENCE = Refused(Refusal.TIMED_OUT, "no answer")


def judge_of(rules, hosts=None, mode="inclusive", **settings):
    resolver = TableResolver(hosts or {})
    return Judge(
        snapshot_of(rules, mode, selected="home", **settings),
        lambda _: True,
        Owners(lambda _uids: []),
        lambda: resolver,
    )


def settle(judge, host, port=443, hello=None):
    """The judged flow, and whether it was sniffed."""
    flow, sniffs = flow_to(host, port), []

    async def sniff():
        sniffs.append(hello)
        return hello

    judge.begin(flow)
    asyncio.run(judge.settle(flow, sniff))
    assert len(sniffs) <= 1
    return flow, bool(sniffs)


@pytest.mark.parametrize(
    ("rules", "route"),
    [
        (["a.example", f"{A} -> block"], "home"),
        ([f"{A} no-resolve -> block"], "direct"),
        ([f"{A} udp -> block"], "direct"),
        ([f"{A} -> direct"], "direct"),
        (["private -> block"], "direct"),
        ([f"{B} -> direct", "a.example -> block"], "block"),
    ],
)
def test_a_name_is_not_resolved_unless_its_address_matters(rules, route):
    judge = judge_of(rules, {"a.example": A})
    assert settle(judge, "a.example")[0].route == route
    assert judge.resolver.asked == []


def test_a_name_is_resolved_once_by_the_route_it_would_take_alone():
    judge = judge_of([f"{B} -> block", f"{A} -> direct", "a.example"], {"a.example": [A, B]})
    flow, _ = settle(judge, "a.example")
    assert flow.route == "direct"
    assert asyncio.run(judge.hosts(flow, takes_names=False)) == [A]
    assert judge.resolver.asked == [("a.example", "home")]


@pytest.mark.parametrize(
    ("rules", "mode", "route"),
    [
        ([A], "inclusive", "home"),
        ([A], "exclusive", "home"),
        ([A, f"{B} -> block"], "inclusive", "block"),
    ],
)
def test_a_failed_look_up_takes_the_most_protective_route(rules, mode, route):
    flow, _ = settle(judge_of(rules, {"a.example": SILENCE}, mode), "a.example")
    assert (flow.route, flow.lookup_failure) == (route, SILENCE)


def test_a_name_that_does_not_exist_matches_no_address_rule():
    flow, _ = settle(judge_of([f"{A} -> block"]), "gone.example")
    assert flow.route == "direct" and not flow.unsettled


@pytest.mark.parametrize(
    ("rules", "port", "sniffed", "route"),
    [
        (["a.example"], 443, True, "home"),
        (["a.example"], 22, False, "direct"),
        ([f"{A} -> block", "a.example"], 443, False, "block"),
        (["a.example -> direct"], 443, False, "direct"),
        (["a.example port:80"], 443, False, "direct"),
    ],
)
def test_a_flow_is_sniffed_only_if_a_name_matters(rules, port, sniffed, route):
    flow, was_sniffed = settle(judge_of(rules), A, port, "a.example")
    assert (was_sniffed, flow.route, flow.host) == (sniffed, route, A)


def test_an_observed_name_spares_the_sniffing():
    judge = judge_of(["a.example"])
    see(judge, "a.example", A)
    flow, sniffed = settle(judge, A)
    assert (flow.route, sniffed) == ("home", False)


@pytest.mark.parametrize("names", [("a.example", "b.example"), ("b.example", "a.example")])
def test_a_contested_address_is_sniffed_or_else_protected(names):
    judge = judge_of(["a.example"])
    for name in names:
        see(judge, name, A)
    assert judge.contested() == [A]
    routes = [settle(judge, A, hello=name)[0].route for name in ("a.example", "b.example", None)]
    assert routes == ["home", "direct", "home"]
    assert settle(judge, A, 22)[0].route == "home"
    judge.use(snapshot_of([]))
    assert judge.contested() == []


def test_in_strict_mode_an_address_never_vouches_for_a_name():
    judge = judge_of(["a.example"], mode="exclusive", gateway=GatewaySettings(strict=True))
    see(judge, "a.example", A)
    assert [settle(judge, A, 22, name)[0].route for name in ("a.example", None)] == [
        "direct",
        "home",
    ]


def test_a_cname_target_stands_for_the_name_that_led_to_it():
    judge = judge_of(["a.example"])
    see(judge, "a.example", A, aliases=("cdn.example",))
    see(judge, "cdn.example", B)
    assert asyncio.run(QueryJudge(judge).route_name("cdn.example", None, "udp")).route == "home"
    assert settle(judge, B, 22)[0].route == "home"


@pytest.mark.parametrize("rules", [["a.example"], [A, "a.example"], [f"{B} -> block"], []])
@pytest.mark.parametrize("names", [(), ("a.example",), ("a.example", "b.example")])
def test_settling_at_once_agrees_with_settling_across_a_reload(rules, names):
    judge = judge_of(["b.example -> block"])
    for name in names:
        see(judge, name, A)
    for snapshot in (judge.snapshot, snapshot_of(rules, "inclusive", selected="home")):
        judge.use(snapshot)
        for host, port in ((A, 443), (A, 22), (B, 443)):
            (slow, sniffed), quick = settle(judge, host, port), flow_to(host, port)
            judge.begin(quick)
            # With one name at the address it is handed off, and its hello is checked later.
            if sniffed and not (host == A and len(names) == 1):
                assert judge.settle_at_once(quick) is Progress.NEEDS_SNIFFING
            else:
                assert judge.settle_at_once(quick) is Progress.SETTLED
                assert judge.needs_hello(quick) == sniffed or port != 443
                assert (quick.verdict, quick.route) == (slow.verdict, slow.route)


@pytest.mark.parametrize(
    ("mac", "route"),
    [("02:00:00:00:00:01", "home"), ("02:00:00:00:00:02", "direct"), (UNKNOWN, "home")],
)
def test_a_host_whose_mac_is_not_found_is_not_resolved_for_directly(monkeypatch, mac, route):
    async def mac_of(_self, _address):
        return mac

    monkeypatch.setattr("turnout.router.neighbours.Neighbours.mac_of", mac_of)
    judge = judge_of(["from:02:00:00:00:00:01 -> home"])
    assert asyncio.run(QueryJudge(judge).route_name("a.example", (A, 5353), "udp")).route == route


@pytest.mark.parametrize(
    ("rules", "route", "hosts"),
    [
        ([], "direct", ["10.0.0.7"]),
        (["corp.example -> tunnel"], "home", ["10.0.0.7", A]),
        (["10.0.0.0/8 -> tunnel"], "home", ["10.0.0.7", A]),
    ],
)
def test_a_fixed_private_address_is_routed_as_at_the_gateway(rules, route, hosts):
    dns = DnsSettings(hosts={"db.corp.example": ("10.0.0.7", A)})
    judge = judge_of(rules, mode="exclusive", dns=dns)
    flow, _ = settle(judge, "db.corp.example")
    assert (flow.route, asyncio.run(judge.hosts(flow, takes_names=True))) == (route, hosts)
