"""From the first release's service, by way of a virtualenv of this version, to the package."""

import shutil
import subprocess
from pathlib import Path
from unittest import mock

from booted.image import CHECKOUT, USER
from release import compiling, toolchain
from tests.lab.plan import TUNNEL_RESOLVER

RELEASED = "85b53a5"
LAUNCHER = f"#!/home/{USER}/venv/bin/python\nfrom turnout.ui.cli.main import main\nmain()\n"


def install_into_virtualenv(guest, source):
    """Does on this machine what `pip install '.[xray]'` would take an hour for on the guest."""
    image = guest.image
    work = compiling.BUILD / "deb" / f"{image.suite}-{image.arch}"
    tools, staged = toolchain.prepare(image.suite, image.arch, work), work / "virtualenv"
    shutil.rmtree(staged, ignore_errors=True)
    with mock.patch.multiple(compiling, ROOT=source, CONSTRAINTS=source / "constraints.txt"):
        own = work / ("current" if source == CHECKOUT else RELEASED)
        if not own.exists():  # so that only the extensions that differ are compiled
            shutil.copytree(work / "source", own / "source")
            shutil.copytree(work / "tools", own / "tools")
            compiling.mark_current(own / "tools.stamp")
        wheel = compiling.build_wheel(own, tools.python, tools.python_version)
        platform = f"--python-platform={toolchain.CPUS[image.arch]}-manylinux_2_36"
        wanted = "--find-links", work / "pytricia-wheel", f"{wheel}[xray]"
        compiling.pip_install(staged, tools.python_version, platform, *wanted)
    compiling.run(*tools.prefix, toolchain.PYTHON, "-Im", "compileall", "-q", staged)
    bytecode = "".join(f"{path.relative_to(staged)},,\n" for path in staged.rglob("*.pyc"))
    with next(staged.glob("turnout-*/RECORD")).open("a") as record:
        record.write(bytecode)  # as pip lists it, so that `service install` need not compile it
    packages = f"venv/lib/python{tools.python_version}/site-packages"
    archive = subprocess.check_output(["tar", "-cC", staged, "."])
    guest(f"rm -rf venv; python3 -m venv --without-pip venv; tar -xC {packages}", archive)
    guest.write("venv/bin/turnout", LAUNCHER, "755")


def assert_rules_apply(guest, node):
    guest.await_route("news.example", node)
    assert guest.route("bank.example") == "direct"


def test_the_released_service_runs(lab, guest):
    lab.site("news.example"), lab.site("bank.example")
    source = Path(lab.folder, "released")
    source.mkdir()
    archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", RELEASED])
    subprocess.run(["tar", "-xC", source], input=archive, check=True)
    install_into_virtualenv(guest, source)
    # Its Xray node seldom starts under its own unit, hence a proxy.
    config = f"""\
# A comment of the owner's.
nodes: {{proxy: "{lab.socks.link}", home: "{lab.xray.link}"}}
selected: proxy
dns: {{tunnel: [{TUNNEL_RESOLVER}]}}
gateway: {{enabled: true}}
kill_switch: on
split_tunnel: {{mode: exclusive, rules: [bank.example]}}
"""
    guest.write(".config/turnout/config.yaml", config, "600")
    guest("sudo systemctl enable --now nftables; sudo venv/bin/turnout service install")
    assert_rules_apply(guest, "socks")
    guest.start_probe(lab.site("secret.example"))


def test_installing_the_service_from_a_newer_virtualenv_leaks_nothing(guest):
    before = guest("turnout --version")
    install_into_virtualenv(guest, CHECKOUT)
    with guest.no_leak():
        guest("sudo venv/bin/turnout service install && turnout node use home")
        assert_rules_apply(guest, "xray")
    assert guest("turnout --version") != before


def test_the_package_takes_the_service_over_and_leaks_nothing(guest, package):
    config = guest("sudo cat /etc/turnout/config.yaml")
    with guest.no_leak():
        guest.install(package)
        assert_rules_apply(guest, "xray")
    assert "/usr/bin/turnout" in guest(f"ps -o args= {guest.daemon_pid()}")
    assert guest("command -v turnout; ls /opt") == "/usr/bin/turnout\n"
    assert guest("sudo cat /etc/turnout/config.yaml") == config


def test_a_shutdown_leaks_nothing(guest):
    guest("systemctl is-active nftables")  # which flushes the firewall as it stops
    with guest.no_leak():
        guest.power_off()
    assert guest.lab.wire.shows("daemon absent")
