"""A user's own systemd unit, staged under a folder. No unit is ever loaded."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.lab.machine import ENVIRONMENT, need
from tests.lab.program import PROGRAM
from turnout.service import down_linux


@pytest.fixture
def run(tmp_path):
    def run(*argv, status=0):
        variables = {"HOME": str(tmp_path / "home"), "XDG_CONFIG_HOME": "/config"}
        variables["TURNOUT_CONFIG"] = str(tmp_path / 'my "100%h" $HOME.yaml')
        variables["TURNOUT_STATE"] = str(tmp_path / "state")
        inherited = {name: value for name, value in ENVIRONMENT.items() if "SUDO" not in name}
        staging = ["--user", "--root", tmp_path] if argv[0] == "service" else []
        done = subprocess.run(
            [PROGRAM, *argv, *staging],
            env=inherited | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


def test_install_then_uninstall(run, tmp_path):
    assert "Wrote a starter configuration" in run("service", "install")
    (config,) = tmp_path.glob("*.yaml")
    unit = tmp_path / "config/systemd/user/turnout.service"
    assert (unit.parent / "default.target.wants/turnout.service").resolve() == unit

    (runtime := tmp_path / "runtime").mkdir()
    verify = [need("systemd-analyze"), "--user", "verify", unit]
    variables = {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(runtime)}
    done = subprocess.run(verify, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    variables["SYSTEMD_LOG_LEVEL"] = "debug"  # prints the unit as systemd understood it
    understood = subprocess.run(verify, env=variables, capture_output=True, text=True).stdout
    assert f'run --config "{config}"' in understood.replace("\\", "")
    assert f"TURNOUT_STATE={tmp_path}/state" in understood

    assert "Kept your configuration" in run("service", "uninstall")
    assert config.exists() and not list(unit.parent.rglob("turnout*"))
    assert "not installed" in run("service", "uninstall")


def test_what_could_not_run_is_refused(run, tmp_path):
    (config := tmp_path / 'my "100%h" $HOME.yaml').write_text("gateway: {enabled: true}\n")
    assert "sudo turnout service install" in run("service", "install", status=1)
    config.write_text("kill_switch: maybe\n")
    assert "kill_switch" in run("service", "install", status=2)
    assert not (tmp_path / "config").exists()


def test_the_unit_names_the_key_file(run, tmp_path):
    (tmp_path / 'my "100%h" $HOME.yaml').write_text("split_tunnel: {mode: inclusive}\n")
    run("config", "encrypt", "--key-file", key := tmp_path / "my.key")
    run("service", "install", "--key-file", key)
    assert f'"--key-file" "{key}"' in (tmp_path / "config/systemd/user/turnout.service").read_text()


@pytest.mark.parametrize(
    ("uid", "asked"), [(os.geteuid(), [("--user", "stop", "turnout.service")]), (4242, [])]
)
def test_down_never_takes_it_for_the_machines_service(monkeypatch, uid, asked):
    group = f"0::/user.slice/user-{uid}.slice/user@{uid}.service/app.slice/turnout.service\n"
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", lambda _: group)
        patch.setattr(down_linux, "systemctl", lambda *words: calls.append(words))
        assert down_linux.stop_service(2) == bool(asked)
    assert calls == asked
