"""`turnout service` on Windows, from a failed install to a new sign-in."""

import socket

from tests.waiting import eventually
from tests.wine.windows import TIMEOUT, TURNOUT

RUN_KEY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Run"
SOCKS = ("127.0.0.1", 1080)


def test_it_starts_at_sign_in_and_after_a_crash(windows):
    def is_registered():
        return windows.attempt("reg", "query", RUN_KEY, "/v", "Turnout").returncode == 0

    def is_serving():
        with windows.machine.entered(), socket.socket() as client:
            return client.connect_ex(SOCKS) == 0

    def install():
        """Under Wine every descendant holds the command's stderr, so its end is not awaited."""
        assert windows.spawn(TURNOUT, "service", "install").wait(TIMEOUT) == 0, windows.output
        assert is_serving()

    def await_starts(count):
        log = windows.state / "service.log"
        eventually(
            lambda: log.read_text().count("Turnout is ready") == count,
            "the daemon is ready",
            timeout=TIMEOUT,
        )
        assert is_serving()

    windows.configure()
    with windows.machine.entered():
        rival = socket.create_server(SOCKS)
    with rival:
        said = windows.turnout("service", "install", status=1)
    assert "did not start" in said and "1080" in said
    assert not is_registered()

    install()
    await_starts(1)
    # Not Wine's taskkill: its victims end with status 0, which stands for a clean stop.
    windows.python(f"import os; os.kill({(windows.state / 'instance/pid').read_text()}, 15)")
    await_starts(2)

    assert "Stopped" in windows.turnout("down")
    assert not is_serving()
    names = "import psutil; print([each.info for each in psutil.process_iter(['name'])])"
    eventually(lambda: "pythonw" not in windows.python(names), "nothing is left", timeout=TIMEOUT)

    # wineboot does what Explorer does at sign-in, which lacks the variables of the install.
    windows.spawn(
        "wineboot", env={"TURNOUT_CONFIG": r"C:\other.yaml", "TURNOUT_STATE": r"C:\other"}
    )
    await_starts(3)
    assert not list(windows.drive.glob("other*"))

    install()  # as after an upgrade
    await_starts(1)  # in a new log

    assert "Stopped" in windows.turnout("service", "uninstall")
    assert not is_registered() and not is_serving() and windows.config.exists()
