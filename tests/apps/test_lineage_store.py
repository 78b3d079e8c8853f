"""What a detached program inherits after a restart, with real processes."""

import asyncio
import json
import os
import subprocess

import pytest

from tests.apps.owner_bench import on_bench
from tests.apps.test_lineage import launch_unseen, needs_root
from turnout.apps.lineage import store_linux as store
from turnout.apps.owners.lookup import Owners

pytestmark = needs_root
KEYS = {"app:ruled-launcher"}


async def start(bench, keys=KEYS):
    bench.owners.close()
    bench.owners = Owners(lambda uids: [], bench.folder)
    await bench.owners.configure(keys)


def crash(bench):
    """Ends the owners without their last write."""
    bench.owners._store._stop()
    bench.owners.close()


async def detach(bench, shell):
    launch_unseen(bench, shell, "-c", f"setsid -f {bench.connect}")
    return await bench.accept()


@on_bench
async def test_an_orphan_keeps_its_rule_while_its_record_holds(bench):
    path = bench.folder / "lineage.json"
    await start(bench)
    other = await detach(bench, "dash")
    assert not path.exists()
    peer = await detach(bench, bench.copy("dash", os.fsdecode(b"\xff/ruled-launcher")))
    for _ in range(2):
        await start(bench)
        assert (await bench.owner_at(peer)).keys == KEYS
        owner = await bench.owner_at(other)
        assert owner.pid and not owner.keys

    bench.owners.close()
    good = json.loads(path.read_text())
    reused = [[pid, started - 1, line] for pid, started, line in good["processes"]]
    for change in ({"boot": "another"}, {"processes": reused}):
        bench.owners.close()
        path.write_text(json.dumps(good | change))
        await start(bench)
        assert not (await bench.owner_at(peer)).keys


@on_bench
async def test_an_orphan_born_in_the_gap_is_unknown(bench):
    await start(bench)
    before = await detach(bench, "dash")
    script = f"read go; setsid -f {bench.connect}"
    app = bench.start(bench.copy("dash", "ruled-launcher"), "-c", script, stdin=subprocess.PIPE)
    async with asyncio.timeout(20):
        while not (bench.folder / "lineage.json").exists():
            await asyncio.sleep(0.01)
    crash(bench)
    app.stdin.write(b"\n")
    app.stdin.flush()
    app.wait()
    orphan = await bench.accept()
    child = subprocess.Popen(["socat", *bench.arguments])
    attached = await bench.accept()
    service = await detach(bench, "dash")
    in_own_group, group_of = (await holder_of(bench, service)), store._group_of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_group_of", lambda pid: "x" if pid == in_own_group else group_of(pid))
        for _ in range(2):
            await start(bench)
            assert (await bench.owner_at(orphan)).pid is None
            for peer in (before, attached, service):
                assert (await bench.owner_at(peer)).pid
    bench.hang_up()
    child.wait()


async def holder_of(bench, peer):
    owners = Owners(lambda uids: [])
    await owners.configure({"process:socat"})
    owner = await owners.search("tcp", peer, bench.address)
    owners.close()
    return owner.pid


@on_bench
async def test_it_is_written_only_after_a_change_and_goes_with_the_rule(bench):
    await start(bench)
    await detach(bench, bench.copy("dash", "ruled-launcher"))
    await bench.owners.configure(KEYS)
    writes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "write_private", lambda *what: writes.append(what))
        # Other programs on this machine must not count as changes.
        patch.setattr(store, "_may_be_orphan", lambda pid, live: False)
        await bench.owners.configure(KEYS)
        writes.clear()
        await bench.owners.configure(KEYS)
        assert not writes
        await detach(bench, bench.folder / "ruled-launcher")
        await bench.owners.configure(KEYS)
        assert writes
    await bench.owners.configure({"process:other"})
    assert not (bench.folder / "lineage.json").exists()


@pytest.mark.parametrize("text", ["{", '{"version": 2}', '{"version":1,"processes":[[1,1,[7]]]}'])
def test_a_bad_or_newer_file_is_reported(tmp_path, caplog, text):
    (tmp_path / "lineage.json").write_text(text)
    on_bench(start)(tmp_path)
    assert "lineage.json cannot be read" in caplog.text
    assert not (tmp_path / "lineage.json").exists()
