"""Compiles Turnout, and the one dependency that has no wheels, in folders kept between builds."""

import filecmp
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
BUILD = Path(os.environ.get("BUILD") or ROOT / "build").resolve()
DIST = Path(os.environ.get("DIST") or ROOT / "dist").resolve()

Command = Sequence[str | Path]

_TOP_FILES = "pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"
_BUILD_WHEEL = "import sys, setuptools.build_meta as b; b.build_wheel(sys.argv[1])"


def run(*command: str | Path, cwd: Path | None = None) -> str:
    """Returns the command's output, or ends the build with it if the command fails."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}failed: {' '.join(map(str, command))}")
    return done.stdout.strip()


def pip_install(target: Path, python_version: str, *arguments: str | Path) -> None:
    """Unpacks pinned wheels into `target`.

    It uses uv, since pip chooses conditional requirements for the Python that runs it.
    """
    run(
        *(sys.executable, "-m", "uv", "pip", "install", "--cache-dir", BUILD / "downloads"),
        *("--python", sys.executable, "--python-version", python_version, "--target", target),
        *("--only-binary", ":all:", "--link-mode", "copy", "--constraint", CONSTRAINTS),
        *arguments,
    )


def build_wheel(work: Path, python: Command, python_version: str, *settings: str) -> Path:
    """Builds under `work`, with `settings` added to the environment.

    The last word of `python` is the interpreter, and the rest run it.
    """
    source, tools = work / "source", work / "tools"
    if not (tools.is_dir() and is_current(work / "tools.stamp")):  # another Cython writes other C
        for folder in (source, tools):
            shutil.rmtree(folder, ignore_errors=True)
        pip_install(tools, python_version, "setuptools", "Cython")
        mark_current(work / "tools.stamp")
    _copy_sources(source)
    return _compile(source, work / "wheel", python, tools, *settings)


def build_pytricia(work: Path, python: Command) -> Path:
    """Builds pytricia's wheel with the tools that `build_wheel` has put under `work`."""
    source, stamp = work / "pytricia", work / "pytricia.stamp"
    if not is_current(stamp):
        shutil.rmtree(source, ignore_errors=True)
        run(
            *(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "pytricia"),
            *("--constraint", CONSTRAINTS, "--dest", source, "pytricia"),
        )
        run("tar", "-xf", *source.iterdir(), "--strip-components=1", "-C", source)
        mark_current(stamp)
    return _compile(source, work / "pytricia-wheel", python, work / "tools")


def _compile(source: Path, wheels: Path, python: Command, tools: Path, *more: str) -> Path:
    shutil.rmtree(wheels, ignore_errors=True)
    # Debugging symbols would be most of the extensions' size and of the compiler's time.
    settings = f"PYTHONPATH={tools}", "CPPFLAGS=-g0", "LDFLAGS=-s -Wl,-z,relro,-z,now", *more
    *prefix, interpreter = python
    run(*prefix, "env", "-C", source, *settings, interpreter, "-S", "-c", _BUILD_WHEEL, wheels)
    (wheel,) = wheels.glob("*.whl")
    return wheel


def is_current(stamp: Path) -> bool:
    """Whether the requirements are the same as when `mark_current` wrote `stamp`."""
    return stamp.exists() and stamp.read_text() == _requirements()


def mark_current(stamp: Path) -> None:
    stamp.write_text(_requirements())


def _requirements() -> str:
    return "".join(p.read_text() for p in (CONSTRAINTS, ROOT / "pyproject.toml", ROOT / "setup.py"))


def _copy_sources(copy: Path) -> None:
    """Writes only the files that changed, so that only their extensions are compiled again."""
    names = {Path(name) for name in _TOP_FILES} | {
        path.relative_to(ROOT)
        for path in (ROOT / "turnout").rglob("[!.]*")
        if path.is_file() and path.suffix not in (".c", ".so", ".pyd", ".pyc")
    }
    # setuptools packs whatever an earlier build left in its own folder.
    for folder in (copy, *copy.glob("build/lib*")):
        for path in [path for path in folder.glob("turnout/**/*") if path.is_file()]:
            name = path.relative_to(folder)
            if path.suffix in (".c", ".so", ".pyd"):
                name = name.with_name(name.name.partition(".")[0] + ".pyx")
            if name not in names:
                path.unlink()
    for name in names:
        if not ((copy / name).exists() and filecmp.cmp(ROOT / name, copy / name, shallow=False)):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, copy / name)
