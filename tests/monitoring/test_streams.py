"""Event streams of the real daemon: their number, their readers and their end."""

import os
import socket
import time
from contextlib import ExitStack

import pytest

from tests.daemon.threaded import NO_PORTS, ThreadedDaemon
from tests.waiting import eventually
from turnout.api import server
from turnout.control import transport
from turnout.control.client import NotAnswering
from turnout.control.messages import Notice, Pulse
from turnout.core.errors import Failure
from turnout.monitoring import events


@pytest.fixture
def running(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "PULSE_SECONDS", 0.02)
    with ThreadedDaemon(tmp_path, monkeypatch) as threaded:
        yield threaded.start(NO_PORTS)


def post(running, message):
    running.on_loop(running.daemon.activity.notices.post, "node_up", "info", message)


def test_a_stream_gets_the_history_once_and_only_new_notices(running):
    post(running, "old")
    with running.client.events() as first:
        seen = [sample for _ in range(5) for sample in next(first).traffic]
        with running.client.events() as second:
            pulses = [next(second) for _ in range(3)]
            post(running, "new\nline")
            notice = next(event for event in second if isinstance(event, Notice))
    assert pulses[0].traffic[: len(seen)] == seen
    times = [sample.time for pulse in pulses for sample in pulse.traffic]
    assert times == sorted(set(times))
    assert notice.id == 2 and notice.message.startswith("new") and "\n" not in notice.message


def test_streams_are_limited_and_a_place_is_given_back(running):
    broadcast = running.daemon.activity.events
    with ExitStack() as streams:
        for _ in range(events.MAX_STREAMS):
            assert isinstance(next(streams.enter_context(running.client.events())), Pulse)
        with pytest.raises(Failure, match="event streams are open"):
            running.client.events()
    eventually(lambda: broadcast.streams == 0, "the readers are missed")
    with running.client.events() as again:
        assert isinstance(next(again), Pulse)


def test_a_reader_that_stalls_is_dropped_and_holds_up_no_other(running, monkeypatch):
    monkeypatch.setattr(server, "PEER_SECONDS", 0.3)
    broadcast = running.daemon.activity.events
    with socket.socket(socket.AF_UNIX) as stalled, running.client.events() as reading:
        stalled.connect(os.fspath(running.state / "control.sock"))
        stalled.sendall(b"GET /v1/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
        eventually(lambda: broadcast.streams == 2, "both are served")
        for number in range(1, 41):
            post(running, "x" * 20_000)
            assert next(event for event in reading if isinstance(event, Notice)).id == number
        eventually(lambda: broadcast.streams == 1, "the stalled one is dropped")
        assert isinstance(next(reading), Pulse)


def test_a_stream_ends_once_its_caller_is_not_admitted(running, monkeypatch):
    with running.client.events() as stream:
        next(stream)
        monkeypatch.setattr(transport, "may_control", lambda uid, users: False)
        with pytest.raises(NotAnswering):
            list(stream)


def test_a_shutdown_does_not_wait_for_streams(running, monkeypatch):
    monkeypatch.setattr(server, "SHUTDOWN_SECONDS", 50)
    with running.client.events() as stream:
        next(stream)
        began = time.monotonic()
        running.stop()
        assert time.monotonic() - began < 40
        with pytest.raises(NotAnswering):
            list(stream)
