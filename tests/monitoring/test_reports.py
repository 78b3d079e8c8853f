"""What the real daemon says of a failing node and of a refused import."""

import pytest

from tests.daemon.threaded import NO_PORTS, ThreadedDaemon
from tests.waiting import eventually
from turnout.control import routes
from turnout.control.messages import ProfileImport
from turnout.core.errors import BadInput
from turnout.monitoring import activity


@pytest.fixture
def running(tmp_path, monkeypatch):
    monkeypatch.setattr(activity, "TICK_SECONDS", 0.02)
    with ThreadedDaemon(tmp_path, monkeypatch) as threaded:
        yield threaded.start(NO_PORTS + "nodes: {home: 'socks5://127.0.0.1:9'}\n")


def test_a_node_whose_checks_fail_is_down_in_the_status(running, monkeypatch):
    monkeypatch.setattr(running.daemon.runtime.groups, "problem", lambda _: None)
    followed = running.daemon.activity._nodes._followed
    eventually(lambda: "home" in followed, "the node is watched")
    events = followed["home"].events
    running.on_loop(events.measured, 10)
    assert running.client.status().nodes[0].up
    running.on_loop(lambda: [events.failed("silence") for _ in range(3)])
    assert not running.client.status().nodes[0].up


def test_the_watch_outlives_a_fault(running, monkeypatch, caplog):
    monkeypatch.setattr(running.daemon.activity._nodes, "tick", lambda _: 1 / 0)
    eventually(lambda: caplog.text.count("cannot check the nodes") > 1, "it goes on")


@pytest.mark.parametrize(
    ("more", "field"),
    [("rules: []", "`name`"), ("name: a\nrules: [a.example -> far]", "`renames`")],
)
def test_a_refused_import_names_fields_and_no_flags(running, more, field):
    with pytest.raises(BadInput, match=field) as refused:
        running.client.call(routes.IMPORT_PROFILE, ProfileImport(f"turnout_profile: 1\n{more}\n"))
    assert "--" not in str(refused.value)
