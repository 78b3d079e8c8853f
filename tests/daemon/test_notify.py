import socket

from turnout.daemon.main import notify


def test_the_state_reaches_the_manager(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTIFY_SOCKET", "manager")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("manager")
        notify("READY=1")
        assert manager.recv(100) == b"READY=1"


def test_a_manager_that_has_gone_is_only_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    notify("READY=1")
    assert "cannot report" in caplog.text
