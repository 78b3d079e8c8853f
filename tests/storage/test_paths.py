import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from turnout.storage import paths


def test_the_option_then_the_environment_then_the_service_then_the_user(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "SYSTEM_CONFIG", system := tmp_path / "system.yaml")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("TURNOUT_CONFIG", "TURNOUT_STATE", "XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert paths.config_path(None).is_relative_to(tmp_path) and paths.config_path(None) != system
    assert paths.state_dir().is_relative_to(tmp_path)

    system.touch()
    assert (paths.config_path(None), paths.state_dir()) == (system, Path("/var/lib/turnout"))

    monkeypatch.setenv("TURNOUT_CONFIG", "~/mine.yaml")
    monkeypatch.setenv("TURNOUT_STATE", "~/state")
    assert paths.config_path(None) == tmp_path / "mine.yaml"
    assert paths.control_socket().parent == tmp_path / "state"
    assert paths.config_path(Path("given.yaml")) == Path.cwd() / "given.yaml"


@pytest.mark.parametrize(
    ("files", "home"),
    [
        (["user/.config/turnout/config.yaml"], "user"),
        (["user/.config/turnout/config.yaml", "root/.config/turnout/config.yaml"], "root"),
        (["user/.config/turnout/config.yaml", "root/.local/state/turnout/undo.json"], "root"),
        ([], "root"),
    ],
)
def test_sudo_means_the_users_files_unless_root_has_its_own(tmp_path, monkeypatch, files, home):
    homes = {0: tmp_path / "root", 1234: tmp_path / "user"}
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    monkeypatch.setattr(paths, "SYSTEM_CONFIG", tmp_path / "none")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr("pwd.getpwuid", lambda uid: SimpleNamespace(pw_dir=str(homes[uid])))
    monkeypatch.setattr(os, "environ", {"HOME": str(homes[0]), "SUDO_UID": "1234"})
    assert paths.config_path(None).is_relative_to(tmp_path / home)
    assert paths.state_dir().is_relative_to(tmp_path / home)
    unused = tmp_path / files[0] if files and home == "root" else None
    assert paths.passed_over_config(paths.config_path(None)) == unused
