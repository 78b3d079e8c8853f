"""What a rule or a pin passes on to, with real processes."""

import asyncio
import errno
import os
import select
import subprocess
import sys

import pytest

from tests.apps.owner_bench import on_bench
from turnout.apps.lineage.tree import MAX_ANCESTORS, Image, Run
from turnout.apps.model import App, Signs
from turnout.apps.owners.lookup import Owners
from turnout.apps.process_model import Program

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="kernel events need root")


def refuse(*_arguments):
    raise PermissionError(errno.EACCES, "Permission denied")


def launch_unseen(bench, *command):
    """Blocks the loop, so that only the kernel's records are left of the launcher."""
    bench.start(*command).wait()
    select.select([bench.server], [], [], 20)


@needs_root
@on_bench
async def test_launchers_that_are_gone_before_anyone_looks(bench):
    launcher = bench.copy("dash", "a-launcher-with-a-long-name")
    script = bench.script("game/start.sh", f"#!/bin/sh\n{bench.connect} &\n")
    namesake = bench.script("other/start.sh", f"#!/bin/sh\n{bench.connect} &\n")
    key, folder = f"app:{launcher}", f"app:{bench.folder}/game/"
    await bench.owners.configure({key, f"process:{launcher}", folder, f"app:{script}"})
    launch_unseen(bench, launcher, "-c", f"(setsid {bench.connect} &) &")
    assert await bench.next_keys() == {key}
    launch_unseen(bench, script)
    assert await bench.next_keys() == {folder, f"app:{script}"}
    launch_unseen(bench, namesake)
    assert await bench.next_keys() == set()
    assert await bench.keys(launcher, "-c", f"exec {bench.connect}") == {key}
    assert await bench.keys("dash", "-c", f"exec {bench.connect}") == set()


@needs_root
@on_bench
async def test_a_brief_script_is_known_by_its_short_name_without_fanotify(bench):
    script = bench.script("a-script-with-a-long-name", f"#!/bin/sh\n{bench.connect} &\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("turnout.apps.lineage.events_linux.ExecutedFiles", refuse)
        await bench.owners.configure({f"app:{script}", "app:a-script-with-a-long-name"})
    launch_unseen(bench, script)
    assert len(await bench.next_keys()) == 2


@on_bench
async def test_inheritance_stops_at_browsers_and_at_programs_with_rules(bench):
    launcher, ruled = bench.copy("dash", "launcher"), bench.copy("dash", "ruled")
    firefox, listed = bench.copy("dash", "firefox-bin"), bench.copy("dash", "listed")
    chrome = bench.copy("socat", "chrome")
    wrapper = bench.script("google-chrome", f'#!/bin/sh\n{chrome} "$@"; true\n')
    signs = Signs(paths=(listed,))
    bench.apps = [App(id="l", name="L", category="browser", source="desktop", rule="", signs=signs)]
    await bench.owners.configure({"app:launcher", "process:ruled", "app:google-chrome"})
    expected = {"sh": {"app:launcher"}, ruled: set(), firefox: set(), listed: set()}
    for middle, keys in expected.items():
        command = f"{middle} -c '{bench.connect}; true'; true"
        assert await bench.keys(launcher, "-c", command) == keys, middle
    assert await bench.keys(wrapper, *bench.arguments) == {"app:google-chrome"}


@needs_root
@on_bench
async def test_a_later_rule_reaches_an_orphan(bench):
    await bench.owners.configure({"app:unrelated"})
    launch_unseen(bench, bench.copy("dash", "launcher"), "-c", f"{bench.connect} &")
    peer = await bench.accept()
    assert (await bench.owner_at(peer)).keys == set()
    await bench.owners.configure({"app:launcher"})
    assert (await bench.owner_at(peer)).keys == {"app:launcher"}


@on_bench
async def test_an_exec_is_noticed_with_and_without_tracking(bench):
    shell = bench.copy("bash", "first")
    script = f"exec 3<>/dev/tcp/127.0.0.1/{bench.address[1]}; read <&3; exec {bench.connect}"
    for extra in ((), ("app:unrelated",)):
        await bench.owners.configure({"process:first", "process:socat", *extra})
        assert await bench.keys(shell, "-c", script) == {"process:first"}
        bench.hang_up()
        assert await bench.next_keys() == {"process:socat"}


@on_bench
async def test_without_kernel_events_an_orphan_follows_its_session(bench):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("turnout.apps.owners.system_linux.PerfEvents", refuse)
        await bench.owners.configure({"app:launcher"})
    script = f"{bench.connect} & read go; {bench.connect} &"
    launcher = bench.start(bench.copy("dash", "launcher"), "-c", script, stdin=subprocess.PIPE)
    assert await bench.next_keys() == {"app:launcher"}
    launcher.stdin.write(b"\n")
    launcher.stdin.flush()
    launcher.wait()
    assert await bench.next_keys() == {"app:launcher"}
    assert await bench.keys("socat", *bench.arguments) == set()


@needs_root
@on_bench
async def test_pins(bench):
    firefox = bench.copy("dash", "firefox")
    script = f"read go; {firefox} -c '{bench.connect}; true' & read go"
    child = bench.start("sh", "-c", script, stdin=subprocess.PIPE, bufsize=0)
    started = bench.owners.pin(child.pid, "pin:outer")
    child.stdin.write(b"\n")
    peer = await bench.accept()
    owner = await bench.owner_at(peer)
    assert owner.keys == {"pin:outer"}
    bench.owners.pin(owner.pid, "pin:inner")
    assert (await bench.owner_at(peer)).keys == {"pin:inner"}
    bench.owners.unpin("pin:inner")

    restarted = Owners(lambda uids: [])
    assert not restarted.repin(child.pid, started - 1, "pin:outer")
    assert restarted.repin(child.pid, started, "pin:outer")
    assert (await restarted.search("tcp", peer, bench.address)).keys == {"pin:outer"}
    restarted.close()

    child.stdin.write(b"\n")
    child.wait()
    assert (await bench.owner_at(peer)).keys == {"pin:outer"}
    assert await bench.keys("socat", *bench.arguments) == set()
    assert bench.owners.pin_is_live("pin:outer")
    bench.hang_up()
    async with asyncio.timeout(20):
        while bench.owners.pin_is_live("pin:outer"):
            await asyncio.sleep(0.01)


@needs_root
def test_lost_events_are_reported_and_made_up_for(tmp_path, caplog):
    @on_bench
    async def check(bench):
        await bench.owners.configure({"app:launcher", "process:first"})
        launcher = bench.copy("dash", "launcher")
        flood = f"for n in $(seq 1500); do /bin/true; done; exec {launcher} -c '{bench.connect};:'"
        pinned = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
        bench.start(*pinned, bench.copy("dash", "first"), "-c", flood)
        select.select([bench.server], [], [], 60)  # blocks the loop, so the buffer overflows
        assert await bench.next_keys() == {"app:launcher"}

    check(tmp_path)
    assert "faster than they could be followed" in caplog.text


@needs_root
@on_bench
async def test_a_lineage_that_was_lost_is_unknown(bench):
    launcher, ruled = bench.copy("dash", "launcher"), bench.copy("socat", "ruled")
    await bench.owners.configure({"app:launcher", "app:ruled"})
    flood = "for n in $(seq 1500); do /bin/true; done"
    pinned = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
    launch_unseen(bench, *pinned, "sh", "-c", f"{flood}; {launcher} -c 'setsid {bench.connect} &'")
    assert (await bench.owner_at(await bench.accept())).pid is None

    # A program with a rule of its own needs no lineage.
    command = " ".join((str(ruled), *bench.arguments))
    launch_unseen(bench, *pinned, "sh", "-c", f"{flood}; setsid {command} &")
    owner = await bench.owner_at(await bench.accept())
    assert owner.pid and owner.keys == {"app:ruled"}


REUSE = """
import pathlib, sys
from tests.apps.owner_bench import on_bench

@on_bench
async def check(bench):
    old, pids = bench.copy("socat", "old"), set()
    for key in ("app:old", "process:old"):
        await bench.owners.configure({key})
        for program, keys in ((old, {key}), ("socat", set())):
            pathlib.Path("/proc/sys/kernel/ns_last_pid").write_text("499")
            child = bench.start(program, *bench.arguments)
            assert await bench.next_keys() == keys
            pids.add(child.pid)
            bench.hang_up()
            child.wait()
    assert pids == {500}

check(pathlib.Path(sys.argv[1]))
"""


@needs_root
def test_a_reused_pid_is_a_new_process(tmp_path):
    command = ["unshare", "-pf", "--mount-proc", sys.executable, "-c", REUSE, tmp_path]
    assert subprocess.run(command, timeout=60).returncode == 0


def test_the_record_of_ancestors_is_bounded_and_keeps_both_ends():
    image = Image(Run(Program(name="first")))
    for number in range(500):
        image = image.successor(Program(name=str(number)))
    names = [run.program.name for run in image.ancestors]
    assert (len(names), names[0], names[-1]) == (MAX_ANCESTORS, "498", "first")
