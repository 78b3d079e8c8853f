import os
import socket
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from turnout.control import transport
from turnout.control.client import AccessDenied, ControlClient, NotAnswering, NotRunning
from turnout.control.messages import Logged
from turnout.core.errors import Failure


@pytest.mark.parametrize("folder", ["state", "long" * 50])
def test_no_socket_means_not_running(tmp_path, folder):
    with pytest.raises(NotRunning):
        ControlClient(tmp_path / folder / "control.sock").status()


def test_a_hung_daemon_is_not_taken_for_a_stopped_one(tmp_path):
    place = tmp_path / "control.sock"
    with transport.listening(place), pytest.raises(NotAnswering):
        ControlClient(place, report_timeout=0.05).status()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the daemon's use of the processor")
def test_a_slow_daemon_that_is_at_work_is_waited_for(tmp_path):
    def work_then_refuse(listener):
        with listener.accept()[0] as connection:
            connection.recv(4096)
            while time.thread_time() < 1:
                pass
            connection.sendall(b'HTTP/1.1 403 No\r\n\r\n{"error": "late"}')

    place = tmp_path / "control.sock"
    with transport.listening(place) as listener:
        threading.Thread(target=work_then_refuse, args=[listener]).start()
        with pytest.raises(AccessDenied, match="late"):
            ControlClient(place, report_timeout=0.4).status()


def test_a_forbidden_socket_is_not_taken_for_a_stopped_daemon(tmp_path):
    place = tmp_path / "control.sock"
    with transport.listening(place):
        place.chmod(0)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root may open any socket
        try:
            with pytest.raises(AccessDenied):
                ControlClient(place).status()
        finally:
            os.seteuid(user)


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (b"", "lost the daemon"),
        (b"SSH-2.0\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\nA: b", "has no end"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{}", "cut short"),
        (b"HTTP/1.0 200 OK\r\n\r\n{}", "cannot read the daemon's reply"),
    ],
)
def test_a_broken_reply_is_a_failure(tmp_path, reply, complaint):
    def answer(listener: socket.socket):
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(reply)

    place = tmp_path / "control.sock"
    with transport.listening(place) as listener:
        server = threading.Thread(target=answer, args=[listener])
        server.start()
        with pytest.raises(Failure, match=complaint):
            ControlClient(place).status()
        server.join()


@contextmanager
def streaming(place, body):
    """Sends `body` in small pieces, and then nothing more."""

    def answer(listener):
        connections.append(connection := listener.accept()[0])
        connection.recv(4096)
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        for at in range(0, len(body), 7):
            connection.sendall(body[at : at + 7])

    connections = []
    with transport.listening(place) as listener:
        server = threading.Thread(target=answer, args=[listener])
        server.start()
        with ControlClient(place, report_timeout=60).events() as events:
            server.join()
            with connections[0] as connection:
                yield events, connection


EVENT = b': hello\n\nevent: log\ndata: {"event": "log",\ndata: "entries": []}\n\n'


def test_another_thread_can_end_the_events(tmp_path):
    with streaming(tmp_path / "control.sock", EVENT) as (events, _):
        assert next(events) == Logged(entries=[])
        threading.Timer(0.05, events.close).start()
        assert list(events) == []


def test_events_that_the_daemon_ends_are_a_failure(tmp_path):
    with streaming(tmp_path / "control.sock", EVENT) as (events, connection):
        connection.close()
        assert next(events) == Logged(entries=[])
        with pytest.raises(NotAnswering, match="lost the daemon"):
            next(events)
