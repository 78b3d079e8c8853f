"""The sdist, the wheel and the Debian package work outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from release import manual
from tests.lab.machine import need
from turnout import __version__
from turnout.ui.cli.root import COMMANDS

ROOT = Path(__file__).parent.parent


def run(*argv, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.timeout(600)
def test_a_wheel_built_from_the_sdist_explains_a_rule(tmp_path):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git checkout")
    source = tmp_path / "source"
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)

    # By default `build` makes the wheel from the sdist, which tests the manifest too.
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source, CFLAGS="-O0")
    (wheel,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if name.endswith(".c")]
        pages = (source / "turnout/ui/web/static").rglob("*.*")
        assert {page.relative_to(source).as_posix() for page in pages} <= {*archive.namelist()}

    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    pins = ROOT / "constraints.txt"
    run(programs / "pip", "install", "--no-compile", "--constraint", pins, wheel, cwd=tmp_path)
    shutil.rmtree(source)
    assert_explains_a_rule(programs / "turnout", tmp_path)


def assert_explains_a_rule(program, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("split_tunnel: {rules: [bank.example, ads.example -> block]}\n")
    output = run(
        *(program, "explain", "www.ads.example", "--no-resolve", "--json"),
        cwd=tmp_path,
        TURNOUT_CONFIG=str(config),
        TURNOUT_STATE=str(tmp_path / "state"),
    )
    explanation = json.loads(output)
    assert (explanation["action"], explanation["rule"]) == ("block", 2)


def make(tmp_path, *argv):
    """Builds from nothing, without optimising, which is quicker."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    places = f"BUILD={tmp_path}/build", f"DIST={tmp_path}/dist"
    run(need("make"), *places, *argv, cwd=ROOT, CFLAGS="-O0", MAKEFLAGS="")


@pytest.mark.timeout(900)
def test_the_manylinux_wheel_installs_without_a_compiler(tmp_path):
    make(tmp_path, "wheel", f"PYTHON={sys.executable}")
    (wheel,) = (tmp_path / "dist").glob(f"turnout-{__version__}-*manylinux*.whl")
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    options = "--only-binary", ":all:", "--no-compile", "--constraint", ROOT / "constraints.txt"
    run(
        tmp_path / "venv/bin/pip",
        "install",
        *options,
        "--find-links",
        wheel.parent,
        wheel,
        cwd=tmp_path,
    )
    shutil.rmtree(tmp_path / "build")
    assert_explains_a_rule(tmp_path / "venv/bin/turnout", tmp_path)


@pytest.mark.timeout(900)
def test_the_debian_package_runs_on_debians_python(tmp_path):
    need("dpkg-deb")
    if os.geteuid() != 0:
        pytest.skip("needs root")
    make(tmp_path, "deb", "REVISION=7")
    shutil.rmtree(tmp_path / "build")
    (package,) = (tmp_path / "dist").glob(f"*/turnout_{__version__}-7_*.deb")
    run("dpkg-deb", "--raw-extract", package, root := tmp_path / "root", cwd=tmp_path)
    run("md5sum", "--check", "--quiet", "DEBIAN/md5sums", cwd=root)
    for script in ("postinst", "prerm", "postrm"):
        run("sh", "-n", f"DEBIAN/{script}", cwd=root)
    assert {path.name for path in root.iterdir()} == {"DEBIAN", "usr"}  # so nothing is enabled

    (packages,) = root.glob("usr/lib/turnout/lib/*/site-packages")
    for module in packages.rglob("*.py"):
        assert list(module.parent.glob(f"__pycache__/{module.stem}.*.pyc")), module
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    licences = (root / "usr/share/doc/turnout/copyright").read_text()
    for each in metadata.distributions(path=[str(packages)]):
        if each.name != "turnout":
            assert f"{re.sub('[._]', '-', each.name.lower())}=={each.version}" in pins
            assert f"\n{each.name} {each.version}\n" in licences

    # With the files in their real places, for this one process. What it writes lands in `upper`.
    for name in ("upper", "work"):
        (tmp_path / name).mkdir()
    layers = f"lowerdir={root}/usr:/usr,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    enter = f'mount -t overlay none -o {layers} /usr && exec "$@"'
    within = need("unshare"), "-mn", "sh", "-c", enter, "sh"
    (program := tmp_path / "turnout").write_text(
        f'#!/bin/sh\nexec {shlex.join(within)} /usr/bin/turnout "$@"\n'
    )
    program.chmod(0o755)
    assert_explains_a_rule(program, tmp_path)
    script = f"""
        /usr/lib/turnout/bin/python -Ic 'import turnout.gateway.linux.host, xray, scapy'
        {need("systemd-analyze")} verify /usr/lib/systemd/system/turnout*.service
        grep -q '^Exec=/usr/bin/turnout web' /usr/share/applications/turnout.desktop
        test -s /usr/lib/NetworkManager/conf.d/turnout.conf
        {need("man")} --where turnout
        . /usr/share/bash-completion/completions/turnout
        COMP_WORDS=(turnout service un) COMP_CWORD=2
        _turnout_completion /usr/bin/turnout; echo "${{COMPREPLY[@]}}"
    """
    output = run(*within, "bash", "-ec", script, cwd=tmp_path, MANPATH="/usr/share/man")
    assert output.split() == ["/usr/share/man/man1/turnout.1.gz", "uninstall"]
    assert not list((tmp_path / "upper").glob("lib/turnout"))  # the bytecode was valid


def test_the_man_page_has_every_command_and_no_hidden_one(tmp_path):
    (page := tmp_path / "turnout.1").write_text(manual.man_page("2026-01-01"))
    done = subprocess.run(
        [need("man"), "--warnings", "--local-file", page],
        env=os.environ | {"MANWIDTH": "200", "LC_ALL": "C.UTF-8"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    lines = [line.strip() for line in done.stdout.splitlines()]
    assert {f"turnout {name}" for name in COMMANDS} <= {*lines}
    assert {"turnout service install [OPTIONS]", "--replace-config"} <= {*lines}
    assert "turnout node add home 'vless://...'" in lines
    assert lines.count("--config FILE") == 1
    assert "turnout service guard" not in lines


def test_the_changelog_opens_with_this_versions_upgrade_steps():
    headings = re.findall(r"^##+ (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == __version__
    assert headings[1].startswith("Upgrading")
