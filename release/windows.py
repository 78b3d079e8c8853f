"""Cross-builds the win_amd64 wheel for this version of Python, with MinGW.

The headers and the library to link against are those of conda-forge's Python for Windows.
"""

import os
import shutil
import sys
import sysconfig

from release.compiling import BUILD, DIST, build_wheel, run

VERSION = sysconfig.get_python_version()
COMPILER = "x86_64-w64-mingw32-gcc"
WORK = BUILD / f"windows-{VERSION}"
PYTHON = WORK / "python"


def main() -> None:
    os.umask(0o022)
    print(f"Compiling for Python {VERSION} on Windows.", flush=True)
    _fetch_python()
    wheel = build_wheel(WORK, [sys.executable], VERSION, *_cross_settings())
    DIST.mkdir(parents=True, exist_ok=True)
    print(f"Wrote {shutil.copy(wheel, DIST)}.")


def _fetch_python() -> None:
    if PYTHON.exists():
        return
    if not shutil.which("micromamba"):
        sys.exit("Python for Windows comes from conda-forge: put micromamba on PATH")
    draft = WORK / "python.new"
    shutil.rmtree(draft, ignore_errors=True)
    run(
        *("micromamba", "create", "--quiet", "--yes", "--root-prefix", BUILD / "conda"),
        *("--prefix", draft, "--platform", "win-64"),
        *("--override-channels", "--channel", "conda-forge", f"python={VERSION}"),
    )
    # micromamba lays pure packages out as for Linux, and Windows would take lib for Lib.
    for folder in ("lib", "bin"):
        shutil.rmtree(draft / folder, ignore_errors=True)
    draft.rename(PYTHON)


def _cross_settings() -> list[str]:
    tag = VERSION.replace(".", "")
    specs, options = WORK / "ucrt.specs", WORK / "setup.cfg"
    # MinGW links the old msvcrt by default, and an extension must share CPython's C runtime.
    specs.write_text(run(COMPILER, "-dumpspecs").replace("-lmsvcrt", "-lucrt") + "\n\n")
    options.write_text(
        f"[build_ext]\ninclude_dirs = {PYTHON / 'include'}\n"
        f"library_dirs = {PYTHON}\nlibraries = python{tag}\n"
    )
    compiler = f"{COMPILER} -specs={specs}"
    return [
        "_PYTHON_HOST_PLATFORM=win-amd64",
        f"SETUPTOOLS_EXT_SUFFIX=.cp{tag}-win_amd64.pyd",
        f"DIST_EXTRA_CONFIG={options}",
        f"CC={compiler}",
        f"LDSHARED={compiler} -shared -static-libgcc",
        f"CFLAGS=-O2 -fwrapv -DNDEBUG -D_UCRT -DMS_WIN64= {os.environ.get('CFLAGS', '')}",
        "LDFLAGS=-s",
    ]


if __name__ == "__main__":
    main()
