"""The fault campaign in short: each kind of fault once, both controls, and a small flood."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(300)
def test_every_kind_of_fault_is_survived(tmp_path):
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("the namespace lab needs root on Linux")
    from soak.faults import KINDS

    options = f"--brief --legs on-offload --faults {len(KINDS)} --flows 2000 --minutes 4"
    options += " --recovery 20"  # other tests share the processors, so its speed is for `make soak`
    result = subprocess.run(
        [sys.executable, "-m", "soak", *options.split(), "--logs", tmp_path],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    rounds = [line for line in result.stdout.splitlines() if ": back in " in line]
    assert all(any(kind in line for line in rounds) for kind in KINDS)
