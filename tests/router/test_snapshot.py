"""When a fast path may act on the rules alone, and what an override costs."""

from dataclasses import dataclass, replace

import pytest

from tests.routing import snapshot_of
from turnout.core.verdict import BLOCK, Verdict
from turnout.router.snapshot import Pin, Snapshot

PINS = (Pin("pin:1", Verdict(BLOCK, None, "exec")),)


def test_the_rules_alone_decide_until_something_outranks_them():
    plain = snapshot_of([])
    lockdown = replace(plain.config, chosen_kill_switch="lockdown")
    assert plain.rules_alone_decide
    for change in ({"paused": True}, {"pins": PINS}, {"config": lockdown}):
        assert not replace(plain, **change).rules_alone_decide


@pytest.mark.parametrize(("unset", "value"), [(False, True), ((), ("a",)), (None, 0)])
def test_an_override_that_is_added_later_turns_the_fast_paths_off(unset, value):
    @dataclass(frozen=True, eq=False)
    class Later(Snapshot):
        curfew: object = unset

    plain = snapshot_of([])
    assert Later(plain.config, plain.classifier).rules_alone_decide
    assert not Later(plain.config, plain.classifier, curfew=value).rules_alone_decide


def test_only_new_rules_are_compiled_again():
    plain, other = snapshot_of([]), snapshot_of([])
    overridden = replace(plain, paused=True, pins=PINS)
    assert overridden.derived is overridden.without_overrides().derived is plain.derived
    assert replace(plain, classifier=other.classifier).derived.classifier is other.classifier
