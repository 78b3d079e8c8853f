import os

import pytest


@pytest.fixture
def share(tmp_path, monkeypatch):
    """The system's data folder. Beside it are `home`, and `bin`, which is on the PATH."""
    for name in ("XDG_DATA_HOME", "LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG", "SUDO_UID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_DATA_DIRS", str(tmp_path / "share"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return tmp_path / "share"
