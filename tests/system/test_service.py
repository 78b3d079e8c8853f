"""`turnout service`, staged under a folder or in namespaces. The real /etc is never touched."""

import json
import os
import pwd
import stat
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.lab.machine import ENVIRONMENT, need
from tests.lab.plan import ROUTER
from tests.lab.program import PROGRAM
from turnout.core.errors import Failure
from turnout.firewall.boot import save_boot_policy
from turnout.firewall.policy import Policy
from turnout.service import program_copy, systemd
from turnout.service.layout import Layout

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

CONFIG = "# mine\ngeosite: ~/sites.dat  # big\ngeoip: data/sites.dat\nkill_switch: on\n"
UNITS = "etc/systemd/system"
ENABLING = f"{UNITS}/multi-user.target.wants/turnout.service"
PACKAGED_UNIT = Path("/usr/lib/systemd/system/turnout.service")


def service(root, *argv, status=0):
    done = subprocess.run(
        [PROGRAM, "service", *argv, "--root", root],
        env=ENVIRONMENT | {"SUDO_USER": "daemon"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def user_config(root, text):
    user = pwd.getpwnam("daemon")
    home = root / user.pw_dir.lstrip("/")
    folder = home / ".config/turnout"
    (folder / "data").mkdir(parents=True)
    (home / "sites.dat").write_text("names")
    (folder / "data/sites.dat").write_text("addresses")
    (folder / "config.yaml").write_text(text)
    os.chown(folder, user.pw_uid, user.pw_gid)
    return folder / "config.yaml"


def files(root):
    return {path for path in root.rglob("*") if path.is_symlink() or not path.is_dir()}


def write(root, name, text=""):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)
    return root / name


def unpack_package(root):
    write(root, "usr/lib/turnout/pyvenv.cfg")
    for name, text in systemd.units(Path("/usr/bin/turnout"), Path("/usr/bin/python3")).items():
        write(root, f"usr/lib/systemd/system/{name}", text)


def install_copy(root):
    """Leaves what `service install` does without the package, but for the bulk of the copy."""
    for name in ("turnout", "turnout-guard"):
        write(root, f"{UNITS}/{name}.service", "[Service]\nExecStart=/opt/turnout/bin/turnout\n")
    write(root, "opt/turnout/.turnout-service")
    write(root, "usr/local/share/applications/turnout.desktop")
    write(root, "usr/local/share/pixmaps/turnout.svg")
    for link, target in {
        "usr/local/bin/turnout": "/opt/turnout/bin/turnout",
        ENABLING: f"/{UNITS}/turnout.service",
    }.items():
        (root / link).parent.mkdir()
        (root / link).symlink_to(target)


def test_install_then_uninstall(tmp_path):
    mine = user_config(tmp_path, CONFIG)
    (tmp_path / "etc/NetworkManager").mkdir(parents=True)
    before = files(tmp_path)
    assert f"Adopted {mine}" in service(tmp_path, "install")

    adopted, program = tmp_path / "etc/turnout/config.yaml", tmp_path / "opt/turnout"
    text = adopted.read_text()
    assert text.startswith("# mine\ngeosite: files/sites.dat  # big\ngeoip: files/2-sites.dat\n")
    assert "- daemon" in text
    assert (adopted.parent / "files/2-sites.dat").read_text() == "addresses"
    assert stat.S_IMODE(adopted.stat().st_mode) == 0o600
    for path in program.rglob("*"):
        found = path.lstat()
        assert path.is_symlink() or (found.st_uid, found.st_mode & 0o026) == (0, 0o004), path

    snippet = tmp_path / "etc/NetworkManager/conf.d/turnout.conf"
    assert snippet.read_text() == systemd.NETWORK_MANAGER_CONFIG

    entry = (tmp_path / "usr/local/share/applications/turnout.desktop").read_text()
    assert "\nExec=/opt/turnout/bin/turnout web --from-launcher\n" in entry
    assert "<svg" in (tmp_path / entry.partition("\nIcon=/")[2].partition("\n")[0]).read_text()
    assert list(program.glob("lib/*/site-packages/turnout/ui/web/static/index.html"))

    # With the copy in its real place, as systemd would find it.
    where = "import turnout, yaml; print(turnout.__file__, yaml.__file__)"
    script = f"""
        mount -t overlay none -o lowerdir={tmp_path}/opt:/opt /opt
        /opt/turnout/bin/turnout --version; /opt/turnout/bin/python -Ic '{where}'
        {need("systemd-analyze")} verify {tmp_path}/etc/systemd/system/turnout*.service"""
    done = subprocess.run(
        [need("unshare"), "-mn", "sh", "-ec", script], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("/opt/turnout/lib/") == 2

    assert "--replace-config" in service(tmp_path, "install", "--config", mine, status=1)
    assert adopted.read_text() == text

    service(tmp_path, "uninstall")
    returned = mine.parent / "from-service"
    assert files(tmp_path) - files(returned) == before
    assert (mine.read_text(), (returned / "config.yaml").read_text()) == (CONFIG, text)
    assert {path.owner() for path in (returned, *returned.rglob("*"))} == {"daemon"}
    assert "not installed" in service(tmp_path, "uninstall")


def test_with_the_package_only_the_configuration_and_a_link_are_added(tmp_path):
    mine = user_config(tmp_path, "kill_switch: on\n")
    (tmp_path / "etc/NetworkManager").mkdir(parents=True)
    unpack_package(tmp_path)
    before = files(tmp_path)
    service(tmp_path, "package-installed")
    assert "not installed" in service(tmp_path, "uninstall")
    assert files(tmp_path) == before

    service(tmp_path, "install")
    assert files(tmp_path) - before == {tmp_path / "etc/turnout/config.yaml", tmp_path / ENABLING}
    assert (tmp_path / ENABLING).readlink() == PACKAGED_UNIT

    service(tmp_path, "uninstall")
    assert files(tmp_path) - files(mine.parent / "from-service") == before


@pytest.mark.parametrize("command", ["package-installed", "install"])
def test_the_package_takes_over_from_a_copy(tmp_path, command):
    unpack_package(tmp_path)
    write(tmp_path, "etc/turnout/config.yaml", "kill_switch: on\n")
    write(tmp_path, f"{UNITS}/turnout.service.d/mine.conf", "# ExecStart=/opt/turnout/bin/x\n")
    kept = files(tmp_path)
    install_copy(tmp_path)
    service(tmp_path, command)
    assert files(tmp_path) == {*kept, tmp_path / ENABLING}
    assert (tmp_path / ENABLING).readlink() == PACKAGED_UNIT


def test_a_disabled_service_stays_so_and_a_copy_that_a_drop_in_runs_is_kept(tmp_path):
    unpack_package(tmp_path)
    install_copy(tmp_path)
    (tmp_path / ENABLING).unlink()
    text = "[Service]\nExecStart=\nExecStart=/opt/turnout/bin/turnout run -v\n"
    drop_in = write(tmp_path, f"{UNITS}/turnout.service.d/mine.conf", text)
    assert f"{drop_in} names it" in service(tmp_path, "package-installed")
    assert program_copy.is_our_copy(tmp_path / "opt/turnout")
    assert files(tmp_path / UNITS) == {drop_in}


def test_an_upgrade_keeps_a_users_own_unit_and_mask(tmp_path):
    unpack_package(tmp_path)
    write(tmp_path, f"{UNITS}/turnout.service", "[Service]\nExecStart=/usr/bin/turnout run -v\n")
    (tmp_path / UNITS / "turnout-guard.service").symlink_to("/dev/null")
    before = files(tmp_path)
    service(tmp_path, "package-installed")
    assert files(tmp_path) == before


class FakeSystemd:
    """Records what would change the service. A restart gives it a new invocation id."""

    def __init__(self, state, restart):
        self.properties = {"ActiveState": state, "InvocationID": "first"}
        self.restart, self.changes = restart, []

    def systemctl(self, *argv):
        if argv[0] == "show":
            return self.properties[argv[2]] if argv[3] == "turnout.service" else "inactive"
        self.changes.append(argv[0])
        return ""

    def invoke(self, argv):
        assert argv[::2] == ["deb-systemd-invoke", "turnout.service"]
        self.changes.append(argv[1])
        if self.restart != "forbidden":
            self.properties["InvocationID"] = "second"
        return subprocess.CompletedProcess(argv, int(self.restart == "fails"))


@pytest.mark.parametrize(
    ("state", "was_removed", "restart", "restarts", "keeps_copy"),
    [
        ("active", False, "works", True, False),
        ("activating", False, "works", True, False),
        ("inactive", False, "works", False, False),
        ("inactive", True, "works", True, False),
        ("active", False, "forbidden", True, True),
        ("active", False, "fails", True, True),
    ],
)
def test_installing_the_package_never_stops_the_service(
    tmp_path, monkeypatch, state, was_removed, restart, restarts, keeps_copy
):
    from turnout.service.install_linux import Systemd

    unpack_package(tmp_path)
    install_copy(tmp_path)
    manager, fake = Systemd(Layout(tmp_path)), FakeSystemd(state, restart)
    if was_removed:
        list(manager.before_package_removal())
    monkeypatch.setattr(manager, "_is_managed", True)
    monkeypatch.setattr(systemd, "systemctl", fake.systemctl)
    monkeypatch.setattr(subprocess, "run", fake.invoke)
    with pytest.raises(Failure, match="turnout down") if restart == "fails" else nullcontext():
        list(manager.after_package_install())
    assert fake.changes == ["daemon-reload", *["restart"] * restarts]
    assert (tmp_path / "opt/turnout").exists() == keeps_copy
    assert not files(tmp_path / "var")


@pytest.mark.parametrize("text", ["kill_switch: maybe\n", "geoip: missing.dat\n"])
def test_a_bad_configuration_installs_nothing(tmp_path, text):
    mine = user_config(tmp_path, text)
    before = files(tmp_path)
    assert f"{mine}:1" in service(tmp_path, "install", status=2)
    assert files(tmp_path) == before


def test_an_interpreter_that_the_unit_cannot_see_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/var/tmp/python/bin/python3")
    with pytest.raises(Failure, match="out of the service's sight"):
        program_copy.trusted_interpreter()


def test_a_copy_that_hangs_is_reported_and_keeps_the_earlier_one(tmp_path, monkeypatch):
    (earlier := tmp_path / "turnout").mkdir()
    (hanging := tmp_path / "python").write_text("#!/bin/sh\nexec sleep 30\n")
    hanging.chmod(0o755)
    monkeypatch.setattr(program_copy, "CHECK_SECONDS", 0.1)
    monkeypatch.setattr(program_copy, "_distributions", list)
    with pytest.raises(Failure, match="timed out"):
        program_copy.install_program(earlier, hanging)
    assert set(tmp_path.iterdir()) == {earlier, hanging}


def test_the_guard_closes_without_a_saved_policy_and_down_opens(lab, turnout):
    before = lab.host.state()
    turnout.config.write_text("kill_switch: off\n")
    turnout("service", "guard")
    assert lab.host.state() == before

    turnout.config.write_text("kill_switch: lockdown\nmisspelt: 1\n")
    assert "to the LAN as well" in turnout("service", "guard")
    assert lab.host.attempt(need("ping"), "-c1", "-W1", ROUTER.v4).returncode != 0
    turnout("down")
    assert lab.host.state() == before
    lab.host.run("ping", "-c1", ROUTER.v4)


def test_the_guard_uses_the_saved_policy_even_with_a_broken_configuration(lab, turnout):
    private = ((ROUTER.v4, ROUTER.v4),)
    save_boot_policy(turnout.state, Policy(kill_switch=True, private=private))
    turnout.config.write_text("[not yaml")
    assert json.loads(turnout("service", "guard", "--json")) == {
        "done": ["Closed the kill switch."]
    }
    lab.host.run(need("ping"), "-c1", ROUTER.v4)
    assert "already in place" in turnout("service", "guard")
    turnout("down")

    (turnout.state / "boot-policy.json").write_text("{")
    assert "to the LAN as well" in turnout("service", "guard")
