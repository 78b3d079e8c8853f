"""A list that has not been fetched sends nothing direct that it might tunnel."""

from pathlib import Path

import pytest

from turnout import Facts, parse_rule
from turnout.config.compiled import classifier_of
from turnout.config.model import Config
from turnout.core.circumstances import Circumstances
from turnout.gateway.bypass import direct_ranges, private_ranges
from turnout.router.judge import Judge
from turnout.router.snapshot import Snapshot, facts_of_name

LAN = ("192.168.0.0", "192.168.255.255")


def snapshot_of(*rules, mode="inclusive"):
    classifier = classifier_of(list(map(parse_rule, rules)), mode, {}, {}, Circumstances())
    return Snapshot(Config(Path("config.yaml"), selected="home"), classifier)


@pytest.mark.parametrize(
    ("rules", "name", "route"),
    [
        (["list:x"], "a.example", "home"),
        (["not list:x"], "a.example", "home"),
        (["port:25", "list:x -> office"], "a.example", "office"),
        (["list:x", "a.example -> direct"], "a.example", "home"),
        (["a.example -> direct", "list:x"], "a.example", "direct"),
        (["list:x"], "printer.lan", "direct"),
        (["geosite:x"], "a.example", "home"),
        (["geosite:x"], "printer.lan", "direct"),
        (["geoip:xa"], "a.example", "direct"),
        (["list:x -> block"], "a.example", "direct"),
    ],
)
def test_the_resolver(rules, name, route):
    judge = Judge(snapshot_of(*rules), lambda _address: True, None)
    assert judge.name_route(facts_of_name(name)).route == route


@pytest.mark.parametrize("rule", ["list:x -> block", "not list:x -> block"])
def test_a_block_is_skipped_and_numbers_stay(rule):
    decision = snapshot_of(rule, "a.example").decide(Facts(name="a.example"))
    assert not decision.needs
    assert (decision.safest.action, decision.safest.rule) == ("tunnel", 2)


@pytest.mark.parametrize("rule", ["list:x", "geosite:x", "geoip:xa", "not geoip:private"])
def test_flows_and_the_bypass_tables(rule):
    snapshot = snapshot_of(rule, "192.0.2.0/24 -> direct")
    assert snapshot.decide(Facts("a.example", "192.0.2.7")).safest.action == "tunnel"
    assert not any(low.startswith(("0.", "192.0.")) for low, _ in direct_ranges(snapshot))
    assert LAN in private_ranges(snapshot, ())
    assert LAN in private_ranges(snapshot_of("private -> direct", rule), ())


@pytest.mark.parametrize(
    ("name", "action"), [(None, "direct"), ("printer.lan", "direct"), ("db.example", "tunnel")]
)
def test_the_lan_is_left_alone_unless_a_public_name_leads_there(name, action):
    assert snapshot_of("list:x").decide(Facts(name, "192.168.1.9")).safest.action == action
