"""The installed wheel on Windows Python, from `run` to `down`."""


def test_it_starts_and_stops(windows):
    windows.configure()
    windows.start()
    assert "Stopped" in windows.turnout("down")
