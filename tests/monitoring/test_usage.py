"""The lasting totals: their periods, bounds and files."""

import asyncio
from datetime import datetime

import pytest

from turnout.config.source import Source, write_source
from turnout.control.messages import UsageQuery
from turnout.core.errors import BadInput, Failure
from turnout.core.neighbour_table import Neighbour, NeighbourTable
from turnout.monitoring.usage_meter import UsageMeter
from turnout.monitoring.usage_store import MAX_ROWS, OTHER, UNITS, TotalsStore
from turnout.router.devices import Devices
from turnout.router.flow import Flow
from turnout.storage import private
from turnout.storage.keys import keychain
from turnout.storage.sealing import Key, Kind

NOW, HOUR, DAY = datetime(2026, 6, 15, 12, 30).timestamp(), 3600, 86_400
MACS = {"10.9.0.1": "02:00:00:00:00:01", "10.9.0.2": "02:00:00:00:00:02"}


@pytest.fixture(autouse=True)
def config(tmp_path):
    private.use_config(path := tmp_path / "config.yaml")
    yield path
    private.use_config(None)


@pytest.fixture
def store(tmp_path):
    return TotalsStore(tmp_path)


def add(store, moment, sent):
    counts = [sent, 0, 0, 0]
    for unit in UNITS:
        store.add(unit.period_at(moment), {"node": {"direct": counts}, "site": {"a.test": counts}})


def total(store, since=None):
    return store.report(UsageQuery("site", since), NOW, {}).total.bytes


def meter_of(store):
    async def no_open_flows():
        return []

    table = NeighbourTable(lambda: [Neighbour(*each, 1, 0) for each in MACS.items()])
    named = {"tablet": tuple(MACS.values())}
    meter = UsageMeter(store, None, Devices(table, lambda: named), no_open_flows)
    meter.record(True)
    return meter


def count(meter, source, name, sent, way="direct"):
    flow = Flow("tun", "tcp", (source, 1), "192.0.2.9", 443, way=way, counted_app="")
    flow.facts.name = name
    meter.count(flow, sent, 0)


def test_since_reaches_back_by_hours_days_and_months(store):
    for ago, sent in [
        (0, 1),
        (5 * HOUR, 10),
        (3 * DAY, 100),
        (20 * DAY, 1000),
        (200 * DAY, 10_000),
    ]:
        add(store, NOW - ago, sent)
    spans = "1m", "6h", "7d", "30d", "100d", "999999999d", None
    assert [total(store, each) for each in spans] == [1, 11, 111, 1111, 1111, 11_111, 11_111]
    with pytest.raises(BadInput, match="not a length of time"):
        total(store, "soon")


def test_old_files_go_but_a_wrong_clock_deletes_no_more(store, tmp_path):
    hours = UNITS[0]
    for ago in range(hours.kept + 3):
        store.add(hours.period_at(NOW - ago * HOUR), {"node": {"direct": [1, 0, 0, 0]}})
    for now in (NOW, 0, NOW + 9000 * DAY):
        store.expire(now)
    assert len(list((tmp_path / "usage").iterdir())) == 2 * hours.kept  # each has its tag
    assert total(store, "48h") == 49


def test_damage_is_reported_and_a_newer_file_is_left_alone(store, tmp_path):
    add(store, NOW - 40 * DAY, 1)
    add(store, NOW, 10)
    month = tmp_path / "usage/month-2026-06.json"
    month.write_bytes(month.read_bytes()[:30])
    report = store.report(UsageQuery(), NOW, {})
    assert report.total.bytes == 1 and "is damaged" in report.notes[0]
    add(store, NOW, 100)
    assert total(store) == 101

    month.write_text(newer := '{"version": 2, "tables": []}')
    with pytest.raises(Failure, match="another version"):
        add(store, NOW, 1)
    assert month.read_text() == newer


def test_the_files_are_encrypted_with_the_configuration(store, config, tmp_path):
    write_source(config, Source("history: true\n", key=keychain.hold(Key.new(Kind.KEY_FILE, b"k"))))
    add(store, NOW, 5)
    files = private.private_files(tmp_path / "usage")
    assert len(files) == 3 and not any(b"a.test" in each.read_bytes() for each in files)
    assert total(store) == 5


def test_a_flood_keeps_the_big_rows_and_the_sums(store, tmp_path):
    async def main():
        meter = meter_of(store)
        count(meter, "10.9.0.1", "www.big.example", 4000, "vpn")
        count(meter, "10.9.0.2", "cdn.big.example", 1000)
        for number in range(10_000):
            count(meter, f"10.8.{number >> 8}.{number & 255}", f"n{number}.example", 1)
        await meter.close()
        return [await meter_of(store).report(UsageQuery(by)) for by in ("site", "device")]

    for report, name in zip(asyncio.run(main()), ("big.example", "tablet"), strict=True):
        rows = {row.name: row for row in report.rows}
        assert (rows[name].tunnelled, rows[name].direct) == (4000, 1000)
        assert OTHER in rows and len(rows) <= MAX_ROWS[report.by]
        assert sum(row.bytes for row in report.rows) == report.total.bytes == 15_000
    assert all(path.stat().st_size < 50_000 for path in (tmp_path / "usage").iterdir())


def test_a_failed_save_is_reported_and_made_up_for(store, tmp_path):
    async def main():
        meter = meter_of(store)
        (obstacle := tmp_path / "usage").symlink_to(tmp_path / "file/folder")
        (tmp_path / "file").touch()
        count(meter, "10.9.0.1", "a.example", 7)
        await meter.save()
        obstacle.unlink()
        report = await meter.report(UsageQuery())
        assert report.total.bytes == 7 and "not saved" in report.notes[0]
        await meter.close()
        written = {path: path.stat().st_ino for path in obstacle.iterdir()}
        await meter.save()  # with nothing new, so it writes nothing
        assert written == {path: path.stat().st_ino for path in obstacle.iterdir()}

    asyncio.run(main())
    assert total(store) == 7
