"""A wheel built from the tracked files works outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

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

    config = tmp_path / "config.yaml"
    config.write_text("split_tunnel: {rules: [bank.example, ads.example -> block]}\n")
    output = run(
        *(programs / "turnout", "explain", "www.ads.example", "--no-resolve", "--json"),
        cwd=tmp_path,
        TURNOUT_CONFIG=str(config),
        TURNOUT_STATE=str(tmp_path / "state"),
    )
    explanation = json.loads(output)
    assert (explanation["action"], explanation["rule"]) == ("block", 2)
