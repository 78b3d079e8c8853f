"""A wait notices every change of the rules, and subscribers hear of it."""

import socket

import pytest
import uvloop

from tests.router.test_judge import judge_of
from tests.routing import snapshot_of
from turnout.core.protocols import Refused, Stream
from turnout.router.download_dialer import DownloadDialer


def test_a_checkpoint_notices_a_change_that_was_rolled_back():
    judge = judge_of([])
    before, checkpoint = judge.snapshot, judge.changes.checkpoint()
    judge.use(before)
    assert not checkpoint.rules_changed
    judge.use(snapshot_of(["a.example -> block"]))
    judge.use(before)
    assert checkpoint.rules_changed
    assert checkpoint.advance()
    assert not checkpoint.advance()


def test_new_rules_make_answers_stale():
    judge, heard = judge_of([]), []
    judge.changes.on_stale_answers(lambda: heard.append("answers"))
    judge.changes.on_new_rules(lambda: heard.append("rules"))
    judge.use(snapshot_of([]))
    assert heard == ["answers", "rules"]


def test_a_download_that_is_blocked_while_it_dials_is_refused():
    judge, (near, far) = judge_of([]), socket.socketpair()

    class Slow:
        takes_names = True

        async def connect(self, hosts, port):
            judge.use(snapshot_of(["a.example -> block"]))
            return Stream(near)

    with near, far:
        with pytest.raises(Refused, match="block"):
            uvloop.run(DownloadDialer(judge, lambda _: Slow()).connect(None, "a.example", 80))
        assert near.fileno() == -1
