"""The real daemon, with no listener: an unforeseen error leaves nothing undone for good."""

import asyncio
import contextlib
import errno
import os
import sys
import time

import pytest

from tests.daemon.test_upkeep import TEXT, action, running
from tests.waiting import until
from turnout.config import store
from turnout.config.edits import AddRule, EditRequest, UndoRequest
from turnout.config.errors import ConfigError
from turnout.core import tasks
from turnout.core.errors import Failure
from turnout.daemon import console
from turnout.gateway import reconciler
from turnout.storage import files

EDIT = EditRequest([AddRule("b.example", "block")])


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "RETRY_SECONDS", 0.01)
    (path := tmp_path / "config.yaml").write_text(TEXT)
    monkeypatch.setenv("TURNOUT_CONFIG", str(path))
    return path


def fail(monkeypatch, owner, name, *outcomes):
    """The next calls of a coroutine raise these errors in turn. None lets one through."""
    real, left = getattr(owner, name), list(outcomes)

    async def flaky(*arguments, **options):
        if left and (error := left.pop(0)):
            raise error
        return await real(*arguments, **options)

    monkeypatch.setattr(owner, name, flaky)
    return left


def no_descriptors():
    return OSError(errno.EMFILE, "Too many open files")


def test_a_pause_and_a_temporary_rule_end_despite_an_error(path, monkeypatch, caplog):
    async def main():
        async with running(path) as daemon:
            await daemon.pause(0.05)
            fail(monkeypatch, daemon.runtime, "switch", RuntimeError("unforeseen"))
            await until(lambda: not daemon.runtime.router.snapshot.paused)

            await daemon.edit(EditRequest([AddRule("b.example", "direct", seconds=1)]))
            fail(monkeypatch, daemon.runtime, "switch", RuntimeError("unforeseen"))
            await until(lambda: path.read_text() == TEXT)
            assert await action(daemon, "b.example") == "tunnel"

    asyncio.run(main())
    assert caplog.text.count("so trying again: unforeseen") == 2


@pytest.mark.parametrize("step", ["applying", "saving"])
def test_a_refused_edit_is_undone_though_undoing_fails_at_first(path, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def main():
        async with running(path) as daemon:
            shortage = [no_descriptors()] * 3
            left = fail(monkeypatch, daemon.runtime.upstreams, "apply", None, *shortage)
            if step == "saving":
                monkeypatch.setattr(store, "write_source", full)
            else:
                fail(monkeypatch, daemon.runtime.groups, "settled", no_descriptors())
            with pytest.raises(Failure):
                await daemon.edit(EDIT)
            await until(lambda: not left and not daemon.runtime.is_unsettled)
            assert await action(daemon, "b.example") == "tunnel"

    asyncio.run(main())
    assert path.read_text() == TEXT


def test_a_saved_edit_is_completed_though_that_fails_at_first(path, monkeypatch):
    async def main():
        async with running(path) as daemon:
            left = fail(monkeypatch, daemon.runtime.router, "judge_again", *[no_descriptors()] * 2)
            with pytest.raises(Failure, match="made but incomplete"):
                await daemon.edit(EDIT)
            await until(lambda: not left and not daemon.runtime.is_unsettled)
            assert await action(daemon, "b.example") == "block"

    asyncio.run(main())
    assert "b.example" in path.read_text()


def test_a_failing_chore_does_not_hold_off_a_repair():
    repairs = []

    async def chore():
        raise OSError(errno.EIO, "broken")

    async def repair():
        repairs.append(True)

    async def main():
        keeper = reconciler.Reconciler(chore, chore, repair, lambda: None)
        async with contextlib.AsyncExitStack() as exits:
            keeper.start(exits)
            keeper.notice()
            await until(lambda: keeper.problem)

    asyncio.run(main())
    assert repairs


def test_the_drafts_of_killed_writers_are_removed(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(TEXT)
    drafts = [tmp_path / f".{name}.x.draft" for name in ("config.yaml", "old.json", "new.json")]
    for draft in drafts:
        draft.write_text("half")
    with store.ConfigStore(config).edit(EDIT):
        pass
    os.utime(drafts[1], (time.time() - 3600,) * 2)
    files.remove_old_drafts(tmp_path)
    assert [draft.exists() for draft in drafts] == [False, False, True]


def test_only_a_half_made_event_loop_is_collected_in_silence(monkeypatch, capsys):
    class Broken:
        def __del__(self):
            self.other  # noqa: B018

    def no_pair():
        raise no_descriptors()

    monkeypatch.setattr(sys, "unraisablehook", console._report_unraisable)
    monkeypatch.setattr("socket.socketpair", no_pair)
    with contextlib.suppress(OSError):
        asyncio.SelectorEventLoop()
    assert not capsys.readouterr().err
    Broken()
    assert "other" in capsys.readouterr().err


@pytest.mark.parametrize("skip", [False, True])
def test_an_undo_never_puts_a_lost_file_into_effect(path, skip):
    async def main():
        async with running(path) as daemon:
            await daemon.edit(EDIT)
            path.unlink()
            with pytest.raises(ConfigError, match="the file is gone"):
                await daemon.undo(UndoRequest(skip=skip), is_owner=False)
            assert await action(daemon, "a.example") == "block"

    asyncio.run(main())


def test_the_status_names_no_revision_before_the_outline_has_it(path):
    async def scenario():
        async with running(path) as daemon:
            seen, before = [], daemon.config.revision
            daemon.runtime.router.judge.changes.on_new_rules(
                lambda: seen.append((daemon.own_status().revision, daemon.config.revision))
            )
            await daemon.edit(EDIT)
            assert seen and all(in_status == in_outline for in_status, in_outline in seen)
            assert daemon.own_status().revision == daemon.config.revision != before

    asyncio.run(scenario())
