import time

from tests.routing import snapshot_of
from turnout.router import observed
from turnout.router.observed import ObservedNames

A, B, C = "198.51.100.1", "198.51.100.2", "198.51.100.3"


def in_hours(hours):
    return time.time() + 3600 * hours


def test_names_expire_one_by_one_and_a_shorter_answer_shortens_nothing(monkeypatch):
    names = ObservedNames(snapshot_of([]))
    names.add(A, "long.example", in_hours(3))
    names.add(A, "long.example", in_hours(1))
    names.add(A, "short.example", in_hours(1))
    assert names.names_at(A) == ("long.example", "short.example")
    for live in (("long.example",), ()):
        monkeypatch.setattr(time, "time", in_hours(2).__float__)
        assert names.names_at(A) == live
    assert names.addresses() == []


def test_eviction_takes_the_stalest_address_with_all_its_names(monkeypatch):
    monkeypatch.setattr(observed, "MAX_SIGHTINGS", 3)
    names = ObservedNames(snapshot_of([]))
    for address, name in [(B, "b.example"), (A, "a.example"), (A, "b.example"), (B, "b.example")]:
        assert names.add(address, name, in_hours(1)) == []
    assert names.add(C, "c.example", in_hours(1)) == [A]
    assert [names.names_at(each) for each in (A, B, C)] == [(), ("b.example",), ("c.example",)]


def test_a_crowd_cannot_push_out_the_name_that_dissents(monkeypatch):
    monkeypatch.setattr(observed, "MAX_NAMES_AT_ADDRESS", 32)
    names = ObservedNames(snapshot_of(["a.example"]))
    names.add(A, "a.example", in_hours(1))
    for number in range(200):
        names.add(A, f"{number}.crowd.example", in_hours(1))
        assert "a.example" in names.names_at(A)
    assert names.names_at(A) == ("a.example", "199.crowd.example")
    assert len(list(names.sightings())) <= 34


def test_new_rules_find_their_name_in_a_crowd():
    names = ObservedNames(snapshot_of([]))
    for number in range(20):
        names.add(A, f"n{number}.example", in_hours(1))
    assert names.names_at(A) == ("n19.example",)
    names.use(snapshot_of(["n3.example"]))
    assert names.names_at(A) == ("n3.example", "n19.example")
