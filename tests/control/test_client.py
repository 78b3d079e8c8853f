import os
import socket
import threading

import pytest

from turnout.control import transport
from turnout.control.client import AccessDenied, ControlClient, NotAnswering, NotRunning
from turnout.core.errors import Failure


@pytest.mark.parametrize("folder", ["state", "long" * 50])
def test_no_socket_means_not_running(tmp_path, folder):
    with pytest.raises(NotRunning):
        ControlClient(tmp_path / folder / "control.sock").status()


def test_a_hung_daemon_is_not_taken_for_a_stopped_one(tmp_path):
    place = tmp_path / "control.sock"
    with transport.listening(place), pytest.raises(NotAnswering):
        ControlClient(place, report_timeout=0.05).status()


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
    [(b"", "lost the daemon"), (b"HTTP/1.0 200 OK\r\n\r\n{}", "cannot read the daemon's reply")],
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
