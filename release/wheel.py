"""Builds a manylinux wheel for the Python that runs this, and this machine's architecture."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from release.compiling import BUILD, DIST, build_wheel, run


def main() -> None:
    os.umask(0o022)
    version = sysconfig.get_python_version()
    work = BUILD / f"wheel-{version}"
    print(f"Compiling for Python {version}.", flush=True)
    plain = build_wheel(work, [sys.executable], version)
    repaired = plain.parent / "repaired"
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"  # for patchelf
    run("env", path, sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", repaired, plain)
    (wheel,) = repaired.iterdir()
    DIST.mkdir(parents=True, exist_ok=True)
    print(f"Wrote {shutil.copy(wheel, DIST)}.")


if __name__ == "__main__":
    main()
