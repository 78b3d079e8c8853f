"""`time:`, `day:` and `network:`: their spelling, their truth, and what is unknown."""

from datetime import datetime

import pytest

from turnout import Circumstances, Classifier, Fact, Facts, RuleError, parse_rule
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.core.networks import Attachment, NamedNetwork, Uplink
from turnout.core.warnings import rule_warnings
from turnout.router.snapshot import facts_of_name, load_snapshot
from turnout.router.standalone import Offline

FLOW = Facts(address="203.0.113.9")
HOME, CAFE = "02:00:00:00:00:01", "02:00:00:00:00:02"


def at(moment):
    day, clock = moment.split()
    number = 1 + ["mon", "tue", "wed", "thu", "fri", "sat", "sun"].index(day)
    return Circumstances(datetime.fromisoformat(f"2024-01-0{number}T{clock}"))


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("DAY:Sunday, mon-fri time:7:30-0:00->block", "time:07:30-24:00 day:mon-fri,sun -> block"),
        ("day:fri-mon", "day:mon,fri-sun"),
        ("not network:work,home a.example", "a.example not network:home,work"),
    ],
)
def test_spelling(typed, canonical):
    assert parse_rule(typed).text == canonical == parse_rule(canonical).text


@pytest.mark.parametrize(
    "text",
    [
        *("time:22", "time:22:00-25:00", "time:09:60-10:00", "time:08:00-08:00", "day:someday"),
        *("day:sat day:sun", "time:01:00-02:00 time:03:00-04:00", "network:tcp", "network:a/b"),
    ],
)
def test_what_cannot_be_meant_is_refused(text):
    with pytest.raises(RuleError):
        parse_rule(text)


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("time:09:00-17:00", ["mon 09:00", "sun 16:59"], ["mon 08:59", "mon 17:00"]),
        ("time:22:00-07:00 day:fri", ["fri 22:00", "sat 06:59"], ["fri 06:00", "sat 22:00"]),
        ("time:22:00-07:00 day:sun", ["sun 23:59", "mon 00:00"], ["sun 00:00", "mon 07:00"]),
        ("time:22:00-07:00 not day:fri,sat", ["fri 06:00", "sun 22:00"], ["sun 06:00"]),
        ("not time:07:00-22:00 day:fri", ["fri 06:00", "fri 23:00"], ["sat 06:00", "fri 12:00"]),
        ("time:12:00-13:00,23:00-01:00 day:mon", ["mon 12:30", "tue 00:30"], ["tue 12:30"]),
        ("not day:mon 203.0.113.9 no-resolve", ["tue 00:00"], ["mon 23:59"]),
    ],
)
def test_a_night_belongs_to_the_day_on_which_it_begins(text, inside, outside):
    classifier = Classifier([parse_rule(f"{text} -> block")], "inclusive")
    assert classifier.decide(FLOW).needs == Fact.CIRCUMSTANCES
    for moment in inside + outside:
        decision = classifier.under(at(moment)).decide(FLOW)
        assert not decision.needs
        assert decision.safest.action == ("block" if moment in inside else "direct"), moment


@pytest.mark.parametrize(
    ("text", "mode"), [("network:home -> direct", "exclusive"), ("not network:home", "inclusive")]
)
def test_an_unknown_network_is_not_trusted(text, mode, tmp_path):
    classifier = Classifier([parse_rule(text)], mode)
    for networks, action in (
        ({}, "tunnel"),
        ({"home": False}, "tunnel"),
        ({"home": True}, "direct"),
    ):
        assert classifier.under(Circumstances(None, networks)).decide(FLOW).safest.action == action

    written = f"networks: {{home: {{ssid: A}}}}\nsplit_tunnel: {{mode: {mode}, rules: ['{text}']}}"
    config = parse_config(written, tmp_path / "config.yaml")
    for uplinks, route in (((), "tunnel"), ((Uplink("wlan0", ssid="A"),), "direct")):
        judge = Offline(load_snapshot(config, attachment=Attachment(uplinks))).judge
        assert judge.name_route(facts_of_name("a.example")).route == route
        judge.owners.close()


def test_all_that_is_given_must_hold_on_every_uplink():
    home = NamedNetwork((HOME,), "Attic")
    right, cafe = Uplink("wlan0", "10.0.0.1", HOME, "Attic"), Uplink("usb0", "10.1.0.1", CAFE)
    assert home.holds(Attachment((right,))) is True
    assert home.holds(Attachment((Uplink("wlan0", "10.0.0.1", CAFE, "Attic"),))) is False
    assert home.holds(Attachment((Uplink("wlan0", "10.0.0.1", HOME, "Cafe"),))) is False
    assert home.holds(Attachment((right, cafe))) is None
    assert home.holds(Attachment((right,), problem="a router is silent")) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("networks: {home: {}}", "needs a gateway_mac"),
        ("networks: {home: {gateway_mac: 10.0.0.1}}", "must be a MAC"),
        ("split_tunnel: {rules: ['network:home']}", "no network named 'home'"),
    ],
)
def test_bad_networks_are_refused(text, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        parse_config(text, tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("first", "second", "is_shadowed"),
    [
        ("time:20:00-08:00", "a.example time:22:00-07:00 day:fri", True),
        ("day:fri", "time:22:00-07:00 day:fri", False),
        ("day:fri,sat", "time:22:00-07:00 day:fri", True),
        ("a.example day:fri", "a.example", False),
        ("network:home,work", "a.example network:home", True),
    ],
)
def test_shadows(first, second, is_shadowed):
    rules = [parse_rule(f"{first} -> direct"), parse_rule(f"{second} -> block")]
    assert bool(rule_warnings(rules, "exclusive")) == is_shadowed
