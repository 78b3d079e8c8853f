from ipaddress import ip_network
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.core import naive
from turnout import UNKNOWN, Classifier, Fact, Facts, Rule, RuleSet, parse_rule
from turnout.core import rules as r
from turnout.core.facts import APP_PROTOCOLS
from turnout.core.private import PRIVATE_NETWORKS
from turnout.core.warnings import rule_warnings
from turnout.ext.decision_timer import mean_nanoseconds

NAMES = ["a", "b.a", "ab.a", "a.b.a", "b.b.a", "ba.b", "aab.b", "x.lan", "a.home.arpa"]
NETWORKS = ["0.0.0.0/0", "10.0.0.0/8", "10.1.0.0/17", "192.0.2.0/25", "192.0.2.7/32", "::/0"]
NETWORKS += ["192.0.2.4/30", "2001:db8::/33", "2001:db8::1/128"]
ADDRESSES = ["10.1.2.3", "10.1.200.3", "192.0.2.7", "192.0.2.8", "192.0.2.200", "2001:db8::1"]
ADDRESSES += ["2001:db8:8000::1", "fe80::1"]
MACS = ["02:00:00:00:00:01", "0a:01:02:03:00:02"]
OWNERS = ["app:a", "user:b"]
SETS = ["geosite:a", "geoip:b", "list:c", "asn:1"]
PORTS = [((80, 80),), ((80, 80), (443, 444)), ((1, 1000),), ((1104, 1104),)]
pick = st.sampled_from

name_entries = pick(
    [(kind, name) for kind in ("suffix", "full", "sub") for name in NAMES]
    + [("keyword", word) for word in ("a", "ab", "b.", ".b.a", "aab", "a.b")]
    + [("regexp", pattern) for pattern in ("^a", r"b\.a$", "^[ab]+$", "lan")]
)
networks = pick(NETWORKS).map(ip_network)
leaves = st.one_of(
    name_entries.map(lambda entry: r.NameIs(*entry)),
    networks.map(r.AddressIn),
    pick(SETS).map(r.InSet),
    pick(PORTS).map(r.PortIn),
    pick(PORTS).map(r.SourcePortIn),
    pick([("tls",), ("quic", "tls"), ("bittorrent",)]).map(r.ProtocolIn),
    networks.map(r.SourceIn),
    pick([*map(r.MacIs, MACS), *map(r.OwnerIs, OWNERS), r.Private()]),
    pick(["tcp", "udp"]).map(r.TransportIs),
)
parts = st.builds(lambda test, roll: r.Not(test) if roll == 3 else test, leaves, pick(range(4)))
conditions = st.lists(parts, min_size=1, max_size=3).map(
    lambda some: r.AllOf(tuple(some)) if some[1:] else some[0]
)
actions = pick([None, "direct", "block", "tunnel", "office"])
rule_lists = st.lists(st.builds(Rule, conditions, actions, st.booleans()), max_size=12)


def plain_sets(exceptions):
    return st.builds(
        naive.PlainSet,
        st.lists(name_entries, max_size=4),
        st.lists(pick(NETWORKS), max_size=2),
        st.lists(pick(OWNERS), max_size=1),
        st.booleans(),
        exceptions,
    )


set_maps = st.fixed_dictionaries(
    dict.fromkeys(SETS, plain_sets(st.none() | plain_sets(st.none())) | st.none())
)


def some_flows(seed):
    random = Random(seed)

    def fact(values):
        return random.choice([None, UNKNOWN] if random.random() < 0.35 else values)

    owners = [frozenset(OWNERS[:count]) for count in range(3)]
    values = (NAMES, ADDRESSES, [80, 444, 1104], ["tcp", "udp"], ADDRESSES, MACS, owners)
    return [
        Facts(
            *map(fact, values),
            by_name=random.random() < 0.4,
            source_port=fact([80, 444, 1104]),
            protocol=fact(APP_PROTOCOLS),
        )
        for _ in range(40)
    ]


seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=list(HealthCheck),
)


@seeded
@given(rule_lists, pick(["exclusive", "inclusive"]), set_maps, st.booleans(), st.integers())
def test_agrees_with_a_naive_matcher(rules, mode, sets, stored, seed):
    compiled = {name: members and members.compile() for name, members in sets.items()}
    with pytest.MonkeyPatch.context() as patch:
        if stored:
            patch.setattr("turnout.core.classifier.MIN_NAMES_APART", 1)
            patch.setattr("turnout.core.classifier.MIN_NETWORKS_APART", 1)
            compiled = {k: v and RuleSet.from_buffer(v.to_bytes()) for k, v in compiled.items()}
        classifier = Classifier(rules, mode, compiled)
    for facts in some_flows(seed):
        assert classifier.decide(facts) == naive.decide(rules, mode, sets, facts), facts


@settings(seeded, max_examples=100)
@given(rule_lists, st.integers())
def test_a_rule_called_shadowed_never_wins(rules, seed):
    shadowed = {w.number for w in rule_warnings(rules, "exclusive") if w.kind == "shadowed"}
    for facts in some_flows(seed):
        if UNKNOWN not in [getattr(facts, name) for name in Facts.__slots__]:
            assert naive.decide(rules, "exclusive", {}, facts).certain.rule not in shadowed


def classifier_of(*texts, sets=None):
    return Classifier([parse_rule(text) for text in texts], "exclusive", sets or {})


def test_a_fact_is_needed_only_when_it_changes_the_action():
    flow = Facts(name=UNKNOWN, address="192.0.2.1", port=443)
    assert not classifier_of("a.example -> tunnel").decide(flow).needs
    assert not classifier_of("a.example port:80").decide(flow).needs
    decision = classifier_of("a.example", "b.example -> block").decide(flow)
    assert (decision.needs, decision.safest.rule, decision.certain.rule) == (Fact.NAME, 2, None)


def test_regexes_run_only_when_they_could_change_the_verdict(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "turnout.core.classifier.Compiled.regex_atoms", lambda _, name: asked.append(name) or []
    )
    classifier = classifier_of("a.example", "regexp:^x port:80")
    for name, port in [("a.example", 80), ("b.example", 443), ("c.example", 80)]:
        classifier.decide(Facts(name=name, port=port))
    assert asked == ["c.example"]


def test_many_regexes_and_many_hits():
    classifier = classifier_of(*(rf"regexp:^h{n}\. port:{n + 1}" for n in range(600)))
    assert classifier.decide(Facts(name="h599.example", port=600)).safest.rule == 600
    sets = {f"geosite:s{n}": RuleSet([("suffix", "example")]) for n in range(200)}
    classifier = classifier_of(*(f"{name} port:{n + 1}" for n, name in enumerate(sets)), sets=sets)
    assert classifier.decide(Facts(name="a.example", port=200)).safest.rule == 200
    assert classifier.decide(Facts(name="a.example", port=UNKNOWN)).needs == Fact.PORT


def test_entries_networks_and_uses():
    spared = RuleSet([("full", "b.example")], ["198.51.100.128/25"])
    members = RuleSet([("suffix", "example"), ("keyword", "b.")], exceptions=spared)
    texts = ("geosite:a tcp", "not 192.0.2.1", "from:203.0.113.0/24")
    classifier = classifier_of(*texts, sets={"geosite:a": members})
    assert classifier.entries(1, Facts(name="b.example")) == [
        "geosite:a: domain:example",
        "geosite:a: keyword:b.",
        "geosite:a: except full:b.example",
    ]
    assert set(classifier.named_networks()) == {*PRIVATE_NETWORKS, "192.0.2.1/32"}
    assert classifier.set_trees() == (spared.tree,)
    assert classifier.uses == Fact.NAME | Fact.ADDRESS | Fact.TRANSPORT | Fact.SOURCE


def test_a_native_caller_can_decide_without_the_gil():
    native = classifier_of("regexp:^a", "192.0.2.0/24").native
    assert mean_nanoseconds(native, [Facts(name="a.example"), Facts(address=UNKNOWN)], 1000) > 0


@pytest.mark.parametrize(
    ("name", "by_name", "action"),
    [("news.example", True, "tunnel"), ("b.example", True, "direct"), (None, False, "tunnel")],
)
def test_no_resolve_skips_only_the_networks_of_a_list(name, by_name, action):
    sets = {"list:c": RuleSet([("suffix", "news.example")], ["192.0.2.0/24"])}
    classifier = Classifier([parse_rule("list:c no-resolve")], "inclusive", sets)
    decision = classifier.decide(Facts(name, UNKNOWN if by_name else "192.0.2.7", by_name=by_name))
    assert (decision.certain.action, decision.needs) == (action, Fact(0))
    both = Facts("news.example", "192.0.2.7", by_name=by_name)
    assert len(classifier.entries(1, both)) == (1 if by_name else 2)
