"""Builds manylinux wheels of Turnout and pytricia, for this Python and this architecture."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from release.compiling import BUILD, DIST, build_pytricia, build_wheel, run


def main() -> None:
    os.umask(0o022)
    version = sysconfig.get_python_version()
    work = BUILD / f"wheel-{version}"
    print(f"Compiling for Python {version}.", flush=True)
    _publish(build_wheel(work, [sys.executable], version))
    _publish(build_pytricia(work, [sys.executable]))


def _publish(plain: Path) -> None:
    repaired = plain.parent / "repaired"
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"  # for patchelf
    run("env", path, sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", repaired, plain)
    (wheel,) = repaired.iterdir()
    DIST.mkdir(parents=True, exist_ok=True)
    print(f"Wrote {shutil.copy(wheel, DIST)}.")


if __name__ == "__main__":
    main()
