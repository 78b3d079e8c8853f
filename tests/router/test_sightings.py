"""However many names are taught, a tunnelled flow stays tunnelled and an answer stays cheap."""

import itertools
import random
import time
import tracemalloc

import pytest

from tests.routing import snapshot_of
from turnout.apps.owners.lookup import Owners
from turnout.core.classifier import Classifier
from turnout.core.facts import Facts
from turnout.core.grammar import parse_rule
from turnout.core.protocols import Answer, Refused
from turnout.core.sets import RuleSet
from turnout.gateway.bypass import learned_changes
from turnout.gateway.learned_names import LearnedNames
from turnout.router import name_table, observed, shares
from turnout.router.judge import Judge
from turnout.router.snapshot import facts_of_address

SHARED, QUIET, NOISY = "198.51.100.1", "192.0.2.201", "192.0.2.202"


def judge_of(*rules):
    return Judge(snapshot_of(rules, selected="home"), lambda _: True, Owners(lambda _: []))


def nth(number):
    return f"2001:db8::{number + 1:x}"


@pytest.fixture
def small_tables(monkeypatch):
    for table in ("SIGHTINGS", "ALIASES", "GUARDED_SIGHTINGS", "GUARDED_ALIASES", "COVER_NAMES"):
        monkeypatch.setattr(observed, f"MAX_{table}", 100)
    monkeypatch.setattr(observed, "MAX_NAMES_AT_ADDRESS", 16)


@pytest.mark.parametrize("rules", [[], ["port:25 -> block"], ["cdn.example udp", "app:curl"]])
def test_an_answer_takes_as_many_decisions_in_any_crowd(rules, monkeypatch):
    judge, calls, stale = judge_of(*rules), [], []
    judge.changes.on_stale_answers(lambda: stale.append(1))
    for method in ("decide", "treatment"):
        real = getattr(Classifier, method)
        monkeypatch.setattr(Classifier, method, lambda *a, real=real: calls.append(1) or real(*a))
    costs = []
    for number in range(observed.MAX_NAMES_AT_ADDRESS + 100):
        calls.clear()
        answer = Answer(f"n{number}.cdn.example", (), (SHARED,), 60)
        learned_changes(judge, judge.learn(answer), {})
        costs.append(len(calls))
    assert max(costs[20:]) == costs[20] < 10
    assert not stale


def test_direct_names_cannot_push_out_a_tunnelled_one(small_tables):
    judge = judge_of("secret.example")
    judge.learn(Answer("secret.example", ("edge.example",), (SHARED,), 60, asker=QUIET))
    judge.learn(Answer("plain.example", (), ("198.51.100.2",), 60, asker=QUIET))
    for number in range(300):
        aliases = "edge.example", f"a{number}.example"
        judge.learn(Answer(f"n{number}.example", aliases, (nth(number), SHARED), 60, asker=NOISY))
    assert not judge.observed.names_at("198.51.100.2")  # the control: a direct name did go
    assert "secret.example" in judge.observed.names_at(SHARED)
    assert "secret.example" in judge.stands_for("edge.example")
    assert not learned_changes(judge, [SHARED], {})
    assert len(list(judge.observed.sightings())) <= 2 * (100 + 2)


def test_a_brief_name_does_not_speak_for_a_lasting_one(small_tables):
    judge = judge_of("secret.example")
    judge.learn(Answer("secret.example", (), (SHARED,), 20_000, asker=QUIET))
    for number in range(50):
        judge.learn(Answer(f"n{number}.secret.example", (), (SHARED,), 1, asker=NOISY))
    judge.observed.now = lambda: time.time() + 10_000
    assert judge.observed.names_at(SHARED) == ("secret.example",)


@pytest.mark.parametrize("table", ["addresses", "aliases", "cover names"])
def test_a_host_beyond_its_share_is_refused_and_others_are_not(small_tables, table):
    def answer(number, asker):
        parts = {"addresses": (), "aliases": (), "cover names": ()}
        parts[table] = (nth(number) if table == "addresses" else f"n{number}.example",)
        addresses, aliases, covers = parts.values()
        return Answer(f"n{number}.secret.example", aliases, addresses, 60, covers, asker)

    judge = judge_of("secret.example")
    judge.learn(answer(1000, QUIET))
    kept = set(judge.observed.sightings())
    with pytest.raises(Refused, match=f"{NOISY} adds learned .*{table} too quickly"):
        for number in range(100):
            judge.learn(answer(number, NOISY))
    judge.learn(answer(0, NOISY))
    judge.learn(Answer("plain.example", (), (SHARED,), 60, asker=NOISY))
    judge.learn(answer(1001, QUIET))
    assert kept < set(judge.observed.sightings())
    judge.observed.now = lambda: time.time() + 2 * observed.COVER_GRACE
    judge.learn(answer(1002, NOISY))


def cdn_answer(number, asker=NOISY):
    """A short-lived name with CNAMEs and addresses that no other name has."""
    aliases = f"a{number}.edge.example", f"b{number}.edge.example"
    addresses = tuple(f"2001:db8::{number + 1:x}:{each}" for each in range(1, 5))
    return Answer(f"n{number}.cdn.example", aliases, addresses, 30, asker=asker)


def flood(judge, numbers, asker=NOISY):
    with pytest.raises(Refused):
        for number in numbers:
            judge.learn(cdn_answer(number, asker))


def test_hours_of_browsing_reach_no_limit_and_take_little_memory():
    judge = judge_of("cdn.example")
    tracemalloc.start()
    try:
        for number in range(1000):
            judge.learn(cdn_answer(number))
        assert tracemalloc.get_traced_memory()[0] / 6000 < 300
    finally:
        tracemalloc.stop()
    for number in range(1000, 20_000):
        judge.learn(cdn_answer(number))
    assert not judge.observed.shortages.current()
    assert judge.observed.names_at(cdn_answer(0).addresses[0]) == ("n0.cdn.example",)


@pytest.mark.parametrize("is_machine", [False, True])
def test_a_flooding_host_is_served_again_at_once_for_as_long_as_it_floods(monkeypatch, is_machine):
    monkeypatch.setattr(observed, "MAX_GUARDED_SIGHTINGS", 8000)
    monkeypatch.setattr(shares, "is_ours", lambda source: is_machine and source == NOISY)
    judge, numbers, start = judge_of("cdn.example"), itertools.count(), time.time()
    for minute in range(180):
        judge.observed.now = lambda now=start + 60 * minute: now
        judge.learn(cdn_answer(next(numbers)))
        flood(judge, itertools.islice(numbers, 1000))
        if minute == 59:
            assert judge.observed.names_at(cdn_answer(0).addresses[0])
        if minute % 30 == 0:
            judge.learn(cdn_answer(next(numbers), QUIET))
        assert len(judge.observed.addresses()) < 8000
    assert judge.observed.shortages.current()


def test_a_flood_before_a_restart_does_not_count_against_its_host(monkeypatch, tmp_path):
    monkeypatch.setattr(observed, "MAX_GUARDED_SIGHTINGS", 8000)
    before, after = judge_of("cdn.example"), judge_of("cdn.example")
    memory = LearnedNames(tmp_path, before.observed)
    flood(before, range(1000))
    memory.close()
    LearnedNames(tmp_path, after.observed).close()
    assert after.observed.addresses() == before.observed.addresses()
    for number in range(1000, 1200):
        after.learn(cdn_answer(number))


def test_a_refusal_judges_few_names_even_after_an_edit(monkeypatch):
    monkeypatch.setattr(observed, "MAX_GUARDED_SIGHTINGS", 8000)
    judge, calls, real = judge_of("cdn.example"), [], Classifier.treatment
    flood(judge, range(1000))
    judge.use(snapshot_of(["cdn.example", "other.example"], selected="home"))
    monkeypatch.setattr(Classifier, "treatment", lambda *a: calls.append(1) or real(*a))
    flood(judge, [1000])
    assert len(calls) < name_table.KEYS_IN_SWEEP_STEP + 10


def test_an_edit_takes_no_full_decision_for_each_address(monkeypatch):
    judge, calls = judge_of(), []
    for number in range(2000):
        judge.learn(Answer(f"n{number}.example", (), (nth(number), nth(number + 1)), 60))
    addresses = judge.observed.addresses()
    held = learned_changes(judge, addresses, {})
    judge.use(snapshot_of(["n7.example"], selected="home"))
    for method in ("decide", "treatment"):
        real = getattr(Classifier, method)
        monkeypatch.setattr(Classifier, method, lambda *a, real=real: calls.append(1) or real(*a))
    assert learned_changes(judge, addresses, held) == {nth(7): None, nth(8): None}
    assert len(calls) == 2


def test_new_rules_guard_what_was_learned_before_them(small_tables):
    judge = judge_of()
    judge.learn(Answer("secret.example", (), (SHARED,), 60, asker=QUIET))
    judge.use(snapshot_of(["secret.example"]))
    for number in range(200):
        judge.learn(Answer(f"n{number}.example", (), (nth(number),), 60, asker=NOISY))
    assert judge.observed.names_at(SHARED) == ("secret.example",)


def test_names_of_one_treatment_take_one_route_in_every_flow():
    names = [f"{letter}.example" for letter in "abcd"]
    mixed = RuleSet([("suffix", "a.example")], owners=["app:curl"])
    subjects, details = [*names, "list:mixed", "not list:mixed"], ["port:25", "udp", "app:git", ""]
    owners = [frozenset(), frozenset({"app:curl"}), frozenset({"app:git"})]
    flows = list(itertools.product((25, 443), ("tcp", "udp"), owners))
    pick, actions = random.Random(1).choice, ["direct", "block", "tunnel"]
    for _ in range(150):
        rules = [
            parse_rule(f"{pick(subjects)} {pick(details)} -> {pick(actions)}") for _ in range(4)
        ]
        classifier, routes = Classifier(rules, "inclusive", {"list:mixed": mixed}), {}
        for name in names:
            taken = [
                classifier.decide(
                    Facts(name, SHARED, port, kind, QUIET, None, owner)
                ).certain.action
                for port, kind, owner in flows
            ]
            treatment = classifier.treatment(facts_of_address(SHARED, name))
            assert routes.setdefault(treatment, taken) == taken, rules
