"""A look-up that fails must not turn a program's rule off."""

import errno
import os
import pwd

import pytest

from tests.apps.discovery.files import entry
from tests.apps.owner_bench import on_bench
from tests.descriptors import no_descriptors
from turnout.apps import process_linux
from turnout.apps.discovery.scan import Reader
from turnout.apps.model import App, Signs


def run_out(*_arguments):
    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


@on_bench
async def test_a_pin_outlasts_a_lack_of_descriptors(bench):
    child = bench.start("sleep", "60")
    bench.owners.pin(child.pid, "pin:a")
    with no_descriptors():
        is_live = bench.owners.pin_is_live("pin:a")
    assert is_live
    child.kill()
    child.wait()
    assert not bench.owners.pin_is_live("pin:a")


@on_bench
async def test_a_failed_scan_leaves_owners_in_doubt_and_lets_a_reload_go_on(bench):
    await bench.owners.configure({"process:socat"})
    bench.start("socat", *bench.arguments)
    socket = bench.owners.socket_of("tcp", await bench.accept(), bench.address)
    assert (await bench.owners.owners_of({socket}))[socket].keys == {"process:socat"}
    with no_descriptors():
        owners = await bench.owners.owners_of({socket})
    assert owners[socket].pid is None


@on_bench
async def test_applications_and_users_stay_known_when_a_later_look_fails(bench):
    signs = Signs(paths=("/srv/fetcher",))
    bench.apps = [App(id="org.F", name="F", category="other", source="", rule="", signs=signs)]
    keys = {"app:org.F", f"user:{pwd.getpwuid(os.getuid()).pw_name}"}
    await bench.owners.configure(keys, track=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bench.owners, "_list_apps", run_out)
        patch.setattr(pwd, "getpwnam", {}.__getitem__)
        await bench.owners.configure(keys, track=False)
    assert bench.owners.of_program("/srv/fetcher", os.getuid()).keys == keys


@pytest.mark.parametrize(("method", "path"), [("names", ""), ("text", "a.desktop")])
def test_an_entry_that_cannot_be_opened_for_now_is_not_taken_for_absent(tmp_path, method, path):
    entry(tmp_path, "a", "/srv/a")
    look, place = getattr(Reader(), method), f"{tmp_path}/applications/{path}"
    with pytest.raises(OSError, match="Too many open files"), no_descriptors():
        look(place)
    assert look(place)


def test_a_process_is_not_known_by_half_a_reading(monkeypatch):
    assert process_linux.program(os.getpid())
    opening = os.open
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", lambda *a: (run_out if "cgroup" in a[0] else opening)(*a))
        assert process_linux.program(os.getpid()) is None
