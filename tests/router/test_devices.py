"""One device is one key, one name and one share, however many addresses it has."""

import pytest

from turnout.core.neighbour_table import Neighbour, NeighbourTable
from turnout.core.quota import Quota
from turnout.monitoring.device_names import leased_names
from turnout.router.devices import LOCAL, Devices
from turnout.router.shares import FairCache, Shares, Shortages

MAC = "02:00:00:00:00:01"
ADDRESSES = ["198.51.100.7", *(f"2001:db8::{n}" for n in range(1, 200))]
STRANGER = "198.51.100.8"


@pytest.fixture
def table(monkeypatch):
    known = NeighbourTable(lambda: [Neighbour(each, MAC, 2, 0) for each in ADDRESSES])
    for module in ("core.quota", "router.shares"):
        monkeypatch.setattr(f"turnout.{module}.neighbour_table", known)
    return known


def test_keys_and_labels(table):
    named = {"guests": ("198.51.100.0/24",), "tablet": (MAC,)}
    devices = Devices(table, lambda: named)
    keys = [devices.key_of(each) for each in (*ADDRESSES[:2], STRANGER, "127.0.0.1")]
    assert keys == [MAC, MAC, STRANGER, LOCAL]
    assert [devices.label_of(key) for key in keys[1:]] == ["tablet", "guests", "this machine"]
    named = {}
    assert devices.label_of(MAC) == ADDRESSES[0]


@pytest.mark.parametrize("make", [lambda: Quota(100), lambda: Shares("flows", 100, Shortages())])
def test_more_addresses_get_no_more_room(table, make):
    def taken(sources):
        quota = make()
        for source in sources:
            if quota.has_room(source):
                quota.take(source)
        assert quota.has_room(STRANGER)
        return quota.total

    assert taken(ADDRESSES) == taken(ADDRESSES[:1] * 200) < 100


def test_more_addresses_push_nobody_out_of_a_cache(table):
    cache = FairCache(20)
    for key in range(5):
        cache.put(STRANGER, key, "kept")
    for source in ADDRESSES:
        cache.put(source, 0, "flood")
    assert [cache.get(STRANGER, key) for key in range(5)] == ["kept"] * 5
    assert len(cache.items()) == 20


def test_leases_give_names_as_text(tmp_path):
    leases = tmp_path / "var/lib/misc/dnsmasq.leases"
    leases.parent.mkdir(parents=True)
    leases.write_bytes(
        b"1 02:00:00:00:00:01 198.51.100.7 tv\x1b[2J\xff *\n"
        b"1 02:00:00:00:00:02 198.51.100.8 * *\nduid 00:01\n"
    )
    [(mac, name)] = leased_names(tmp_path).items()
    assert mac == MAC and name.startswith("tv") and name.isprintable()
