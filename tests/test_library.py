import doctest
import subprocess
import sys
from pathlib import Path

import turnout

ROOT = Path(__file__).parent.parent


def test_every_public_name_loads():
    assert all(getattr(turnout, name) for name in turnout.__all__)


def test_importing_the_package_loads_nothing_else():
    code = "import sys, turnout; print([name for name in sys.modules if 'turnout.' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"[]"


def test_the_manual_is_true():
    result = doctest.testfile(str(ROOT / "docs" / "library.md"), module_relative=False)
    assert result.attempted and not result.failed
