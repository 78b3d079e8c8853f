"""The launchd service, staged under a folder. No job is ever loaded."""

import os
import plistlib
import pwd
import stat
import subprocess
import sys

import pytest

from turnout.service import install, launchd
from turnout.service.install_darwin import Launchd
from turnout.service.layout import Layout


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_install_then_uninstall(tmp_path, monkeypatch, request):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    monkeypatch.setenv("SUDO_USER", "daemon")
    home = tmp_path / pwd.getpwnam("daemon").pw_dir.lstrip("/")
    mine = home / "Library/Application Support/turnout/config.yaml"
    mine.parent.mkdir(parents=True)
    mine.write_text("kill_switch: on\n")
    layout = Layout(tmp_path)

    said = "\n".join(install.install(Launchd(layout), layout, None, False))
    assert f"Adopted {mine}" in said and "Started nothing" in said
    assert "- daemon" in layout.config.read_text()
    file = tmp_path / "Library/LaunchDaemons/turnout.plist"
    assert (file.stat().st_uid, stat.S_IMODE(file.stat().st_mode)) == (0, 0o644)
    job = plistlib.loads(file.read_bytes())
    assert job["Label"] == file.stem and job["RunAtLoad"] is job["KeepAlive"] is True
    assert os.access(f"{tmp_path}{job['ProgramArguments'][0]}", os.X_OK)
    assert f"{tmp_path}{job['EnvironmentVariables']['TURNOUT_CONFIG']}" == str(layout.config)
    log_folder = os.path.dirname(f"{tmp_path}{job['StandardErrorPath']}")
    assert stat.S_IMODE(os.stat(log_folder).st_mode) == 0o700

    list(install.uninstall(Launchd(layout), layout))
    left = {path for path in tmp_path.rglob("*") if path.is_symlink() or path.is_file()}
    assert left == {mine, mine.parent / "from-service/config.yaml"}
    assert list(install.uninstall(Launchd(layout), layout)) == ["The service is not installed."]


@pytest.mark.skipif(sys.platform != "linux", reason="needs network namespaces")
def test_launchds_restart_leaves_the_kill_switch_closed(lab, turnout):
    before = lab.host.state()
    variables = plistlib.loads(launchd.job())["EnvironmentVariables"]
    turnout.env["TURNOUT_SIGTERM"] = variables["TURNOUT_SIGTERM"]
    turnout.configure(nodes=["socks"], gateway={"enabled": True}, kill_switch="on")
    turnout.start()
    assert turnout.stop() == 0
    assert "already in place" in turnout("service", "guard")
    turnout("down")
    assert lab.host.state() == before


@pytest.mark.other_os
@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS")
def test_macos_accepts_the_job_and_answers_about_it(tmp_path):
    (file := tmp_path / "turnout.plist").write_bytes(launchd.job())
    subprocess.run(["/usr/bin/plutil", "-lint", file], check=True)
    assert not launchd.is_loaded() or launchd.JOB_FILE.exists()
