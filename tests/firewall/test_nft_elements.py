"""Changes by netlink against the same ones by libnftables, in a namespace of their own."""

import asyncio
import time
from contextlib import closing

import pytest

from tests.lab.machine import need
from tests.lab.probe import held
from turnout.firewall.libnftables import Nft
from turnout.firewall.nftables import Nftables
from turnout.firewall.policy import Learned, Policy
from turnout.gateway.linux.watch import Watcher

LOW, HIGH = ("198.51.100.0", "198.51.100.9"), ("198.51.100.200", "198.51.100.255")
SIX = ("2001:db8::", "2001:db8::ffff")
STEPS = [
    (True, [LOW, HIGH]),
    (True, [LOW, ("198.51.100.11", "198.51.100.11"), HIGH, SIX]),
    (True, [(LOW[0], HIGH[1]), SIX]),
    (True, [LOW, HIGH, (SIX[0], "2001:db8::ff")]),
    (True, [("192.0.2.0", "198.51.100.4"), HIGH]),
    (True, []),
    (False, [("0.0.0.0", "192.0.2.0"), ("203.0.113.0", "255.255.255.255")]),
    (True, [("0.0.0.0", "192.0.2.0"), LOW, ("203.0.113.0", "255.255.255.255")]),
    (False, [LOW]),
]


@pytest.fixture
def firewall(lab):
    need("nft")
    with lab.host.entered(), closing(Nftables()) as opened:
        yield opened


@pytest.fixture
def scripts(monkeypatch):
    run, seen = Nft.run, []
    monkeypatch.setattr(Nft, "run", lambda nft, script: seen.append(script) or run(nft, script))
    return seen


def test_changed_ranges_end_up_as_a_whole_rewrite_leaves_them(firewall, scripts, lab):
    firewall.apply(Policy(kill_switch=True), {})
    for is_quick, ranges in STEPS:
        policy = Policy(kill_switch=True, direct=tuple(ranges))
        scripts.clear()
        firewall.apply(policy, {})
        assert (not scripts) == is_quick
        changed = lab.host.run("nft", "--stateless", "list", "ruleset")
        firewall.apply(policy, {}, repair=True)
        assert changed == lab.host.run("nft", "--stateless", "list", "ruleset")


def test_learned_addresses_come_are_renewed_and_go(firewall, scripts, lab):
    firewall.apply(Policy(kill_switch=True), {})
    scripts.clear()
    for seconds in (100, 5000):
        firewall.learn(dict.fromkeys((LOW[1], SIX[1]), Learned(True, time.time() + seconds)))
        assert held(lab.host) == pytest.approx({LOW[1]: seconds, SIX[1]: seconds}, abs=50)
    firewall.learn({LOW[1]: None, SIX[1]: Learned(False, time.time() + 100)})
    assert not held(lab.host) and not scripts
    assert SIX[1] in lab.host.run("nft", "list", "set", "inet", "turnout_guard", "withheld6")


def test_a_table_deleted_from_outside_is_written_again(firewall, lab):
    firewall.apply(Policy(kill_switch=True), {})
    lab.host.run("nft", "delete", "table", "inet", "turnout_guard")
    firewall.apply(Policy(kill_switch=True, direct=(LOW,)), {})
    assert "-".join(LOW) in lab.host.run("nft", "list", "set", "inet", "turnout_guard", "direct4")


@pytest.mark.parametrize("is_tampered", [False, True])
def test_a_deaf_watcher_still_notices_another_writer(firewall, lab, is_tampered):
    async def watch():
        notices = []
        with closing(Watcher(firewall.port_id, notices.append)) as watcher:
            with watcher.ignoring_one_transaction():
                firewall.apply(Policy(kill_switch=True), {})
                if is_tampered:
                    lab.host.run("nft", "flush", "table", "inet", "turnout_guard")
            return notices

    assert asyncio.run(watch()) == [True] * is_tampered
