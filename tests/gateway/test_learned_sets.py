"""The enforcer against real nftables, in a namespace of its own."""

import asyncio
import contextlib
import time
from pathlib import Path

import pytest

from tests.lab.machine import need
from tests.lab.probe import held
from turnout.apps.owners.lookup import Owners
from turnout.config.compiled import build_classifier
from turnout.config.loader import parse_config
from turnout.core.protocols import Answer
from turnout.firewall import nft_guard, nftables
from turnout.firewall.libnftables import Nft, NftError
from turnout.firewall.nftables import Nftables
from turnout.firewall.policy import LIVE_TABLE, PERSISTENT_TABLE, Learned, Policy
from turnout.gateway.firewall_sync import FirewallSync
from turnout.gateway.learned_names import LearnedNames
from turnout.router import observed
from turnout.router.judge import Judge
from turnout.router.snapshot import Snapshot

POLICY = Policy(kill_switch=True)
ADDRESSES = [f"198.51.100.{number}" for number in range(1, 41)]


def new_judge():
    config = parse_config("split_tunnel: {rules: [bank.example]}", Path("config.yaml"))
    return Judge(
        Snapshot(config, build_classifier(config)), lambda _address: True, Owners(lambda _uids: [])
    )


@pytest.fixture
def run(lab):
    """Runs `scenario(answer, enforcer, judge)`; `answer` returns when a client would get it."""
    need("nft")

    async def prepared(scenario):
        judge = new_judge()
        firewall_sync = FirewallSync(judge, Nftables())

        async def answer(name, *addresses, ttl=60):
            await firewall_sync.learn(judge.learn(Answer(name, (), addresses, ttl)))

        try:
            await firewall_sync.apply(POLICY)
            await scenario(answer, firewall_sync, judge)
        finally:
            await firewall_sync.close()

    def entered(scenario):
        with lab.host.entered():
            asyncio.run(prepared(scenario))

    return entered


def skip_time(monkeypatch, seconds):
    later = time.time() + seconds
    monkeypatch.setattr(time, "time", lambda: later)


def test_an_answer_waits_until_its_address_has_left_even_during_other_writes(run, lab):
    async def scenario(answer, firewall_sync, _judge):
        async def contest(address):
            await answer("news.example", address)
            assert address not in held(lab.host)

        for address in ADDRESSES[:5]:
            await asyncio.gather(answer("bank.example", address), contest(address))
        await answer("bank.example", *ADDRESSES[5:10])
        assert set(held(lab.host)) == set(ADDRESSES[5:10])
        await asyncio.gather(
            firewall_sync.apply(POLICY, repair=True), *map(contest, ADDRESSES[5:10])
        )

    run(scenario)


def test_the_oldest_addresses_make_room(run, lab, monkeypatch):
    assert observed.MAX_SIGHTINGS + observed.MAX_GUARDED_SIGHTINGS < nft_guard.MAX_LEARNED
    monkeypatch.setattr(observed, "MAX_SIGHTINGS", 8)
    monkeypatch.setattr(nft_guard, "MAX_LEARNED", 10)

    async def scenario(answer, _firewall_sync, _judge):
        for address in ADDRESSES:
            await answer("bank.example", address)
        assert set(held(lab.host)) == set(ADDRESSES[-8:])

    run(scenario)


def test_expired_entries_go_at_upkeep_or_when_a_set_is_full(run, lab, monkeypatch):
    monkeypatch.setattr(nft_guard, "MAX_LEARNED", 10)

    async def scenario(answer, firewall_sync, judge):
        await answer("bank.example", *ADDRESSES[:8])
        skip_time(monkeypatch, observed.GRACE + 400)
        await answer("bank.example", *ADDRESSES[8:16])
        assert set(held(lab.host)) == set(ADDRESSES[8:16])
        skip_time(monkeypatch, observed.GRACE + 400)
        await firewall_sync.apply(POLICY)
        assert not held(lab.host) and not judge.observed.addresses()

    run(scenario)


def test_a_refused_write_is_reported_and_fails_the_answer(run, lab, monkeypatch, caplog):
    monkeypatch.setattr(nft_guard, "MAX_LEARNED", 10)

    async def scenario(answer, _firewall_sync, _judge):
        await answer("bank.example", ADDRESSES[0])
        with pytest.raises(NftError):
            await answer("bank.example", *ADDRESSES[1:])
        assert "a bypass table refused a change" in caplog.text
        assert set(held(lab.host)) == {ADDRESSES[0]}
        await answer("news.example", ADDRESSES[0])
        assert not held(lab.host)

    run(scenario)


def test_a_repair_or_a_refused_write_makes_earlier_answers_stale(run, monkeypatch):
    monkeypatch.setattr(nft_guard, "MAX_LEARNED", 10)

    async def scenario(answer, firewall_sync, judge):
        stale = asyncio.Event()
        judge.changes.on_stale_answers(stale.set)
        await answer("bank.example", ADDRESSES[0])
        await firewall_sync.apply(POLICY)
        assert not stale.is_set()
        await firewall_sync.apply(POLICY, repair=True)
        assert stale.is_set()
        stale.clear()
        with pytest.raises(NftError):
            await answer("bank.example", *ADDRESSES[1:])
        assert stale.is_set()

    run(scenario)


def test_a_cached_answer_renews_an_entry_that_is_near_its_end(run, lab, monkeypatch):
    async def scenario(answer, _firewall_sync, _judge):
        await answer("bank.example", ADDRESSES[0])
        lab.host.run(
            "nft",
            "flush set inet turnout_guard bypass4; "
            f"add element inet turnout_guard bypass4 {{ {ADDRESSES[0]} timeout 100s }}",
        )
        skip_time(monkeypatch, observed.GRACE)
        await answer("bank.example", ADDRESSES[0], ttl=30)
        assert held(lab.host)[ADDRESSES[0]] > 30 + observed.GRACE

    run(scenario)


@pytest.mark.parametrize("kernel_counts", [True, False], ids=["new kernel", "old kernel"])
@pytest.mark.parametrize("size", [3, 3 * nftables.MAX_LISTED])
def test_sets_are_counted_without_being_listed_whole(lab, monkeypatch, size, kernel_counts):
    if not kernel_counts:
        monkeypatch.setattr(nftables, "_COUNT", -1)
    addresses = [f"2001:db8::{2 * number + 1:x}" for number in range(size)]
    changes = dict.fromkeys((*addresses, ADDRESSES[0]), Learned(True, time.time() + 60))
    changes["10.0.0.1"] = Learned(False, time.time() + 60)
    policy = Policy(kill_switch=True, direct=tuple((each, each) for each in addresses))
    with lab.host.entered(), contextlib.closing(Nftables()) as firewall:
        firewall.apply(policy, changes)
        monkeypatch.delattr(Nft, "run")
        assert firewall.tables() == {PERSISTENT_TABLE}
        assert firewall.held(PERSISTENT_TABLE) == {
            "bypass": size + 1,
            "direct": size,
            "withheld": 1,
        }
        assert not any(firewall.held(LIVE_TABLE).values())


def test_a_damaged_memory_file_cannot_keep_the_tables_from_loading(run, lab, tmp_path):
    (tmp_path / "learned.jsonl").write_bytes(
        b'{"version":1}\n["address","198.51.100.1","bank.example",1e300]\n\xff\n'
        b'["address","} flush ruleset","bank.example",1e12]\n["address","198.51.100.2","ba'
    )

    async def scenario(_answer, firewall_sync, judge):
        LearnedNames(tmp_path, judge.observed).close()
        await firewall_sync.apply(POLICY)
        assert set(held(lab.host)) == {"198.51.100.1"}

    run(scenario)


def test_the_memory_file_stays_bounded_and_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(observed, "MAX_SIGHTINGS", 100)
    first, second = new_judge().observed, new_judge().observed
    memory = LearnedNames(tmp_path, first)
    for number in range(1, 0x4000):
        first.add(f"2001:db8::{number:x}", "bank.example", time.time() + 60)
    memory.close()
    assert len((tmp_path / "learned.jsonl").read_bytes().splitlines()) < 6000
    LearnedNames(tmp_path, second).close()
    assert second.addresses() == first.addresses()
