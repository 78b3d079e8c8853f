from pathlib import Path

from turnout.config import paths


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
