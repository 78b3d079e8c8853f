"""A copy of the running program that only root can change, made without the network."""

import contextlib
import json
import os
import re
import shutil
import sys
import sysconfig
import tomllib
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path
from urllib.parse import unquote, urlsplit

from turnout.core.errors import Failure
from turnout.service import commands
from turnout.service.layout import PROGRAM, PROGRAM_FOLDER
from turnout.service.python_copy_darwin import copy_python
from turnout.storage.trust import untrusted

STAMP = ".turnout-service"  # marks a folder as ours to replace or remove
CHECK_SECONDS = 3600  # only for a hang: compiling the bytecode takes a slow machine many minutes
_UNSEEN_BY_THE_UNIT = ("/tmp", "/var/tmp", "/run", "/dev")
_BUILD_LEFTOVERS = shutil.ignore_patterns("*.c", "*.pyx", "*.pxd", "*.pxi", ".*")
_REQUIREMENT = re.compile(r"\s*([\w.-]+)\s*(?:\[([^\]]*)\])?")
_EXTRA = re.compile(r"""extra\s*==\s*['"]([^'"]+)""")
# A Python that finds no library beside itself falls back on the one that it was built with.
_STAYS_INSIDE = """
import os, ssl, sys
for place in map(os.path.realpath, sys.path):
    if not place.startswith(os.path.realpath(sys.prefix) + os.sep):
        sys.exit(f"it would load code from {place}")
"""


def launcher(folder: Path) -> str:
    """The text of the `turnout` command for the virtualenv in `folder`."""
    return f"#!{folder}/bin/python -I\nfrom turnout.ui.cli.main import main\n\nmain()\n"


def virtualenv_config(interpreter: Path) -> str:
    return f"home = {interpreter.parent}\ninclude-system-site-packages = false\n"


def base_interpreter() -> Path:
    """The Python behind this one's virtualenv, which the copy will go on using."""
    interpreter = Path(sys.executable).resolve()
    if interpreter.is_relative_to(Path(sys.prefix).resolve()):  # a virtualenv made with --copies
        interpreter = Path(getattr(sys, "_base_executable", interpreter)).resolve()
    return interpreter


def trusted_interpreter() -> Path:
    interpreter = base_interpreter()
    library = Path(os.__file__).resolve().parent
    shared = library.parent.glob("libpython*")
    problems = [
        f"{place} is out of the service's sight"
        for place in (interpreter, library)
        if any(place.is_relative_to(folder) for folder in _UNSEEN_BY_THE_UNIT)
    ] or untrusted([interpreter, *shared, *_library_files(library)])
    if problems:
        raise Failure(
            f"the service cannot run on this Python: {problems[0]}. Install Turnout with the "
            "system's own (`/usr/bin/python3 -m venv`), and run that copy's `service install`"
        )
    return interpreter


def install_program(target: Path, interpreter: Path, with_python: bool = False) -> None:
    """Builds beside `target` and tries the result, so that a failure keeps the earlier copy.

    `with_python` is for macOS, and copies the interpreter too.
    """
    draft, former = (target.with_name(f".{target.name}.{age}") for age in ("new", "old"))
    try:
        for leftover in (draft, former):
            shutil.rmtree(leftover, ignore_errors=True)
        _build(draft, interpreter, with_python)
        if target.exists():
            target.rename(former)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(former, ignore_errors=True)


def is_our_copy(folder: Path) -> bool:
    return (folder / STAMP).is_file()


def is_our_link(link: Path) -> bool:
    return link.is_symlink() and link.readlink() == PROGRAM


def _library_files(library: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(library):
        subfolders[:] = set(subfolders) - {"site-packages", "dist-packages", "test"}
        yield Path(folder)
        yield from (Path(folder, name) for name in files)


def _build(folder: Path, interpreter: Path, with_python: bool) -> None:
    packages = Path(sysconfig.get_path("purelib", "posix_venv", {"base": str(folder)}))
    packages.mkdir(parents=True)
    command = folder / PROGRAM.relative_to(PROGRAM_FOLDER)
    command.parent.mkdir()
    command.write_text(launcher(PROGRAM_FOLDER))
    command.chmod(0o755)
    for distribution in _distributions():
        _copy_distribution(distribution, packages)
    python, settings = command.with_name("python"), folder / "pyvenv.cfg"
    if with_python:
        interpreter = copy_python(interpreter, folder / "python", packages)
    python.symlink_to(os.path.relpath(interpreter, python.parent) if with_python else interpreter)
    settings.write_text(virtualenv_config(interpreter))
    (folder / STAMP).touch()
    _seal(folder)
    # The service cannot write bytecode later: its copy is read-only to it.
    trial = (
        f"import turnout.daemon.main, turnout.gateway.{sys.platform}.host, turnout.ui.cli.service"
    )
    if with_python:
        trial += _STAYS_INSIDE
    # Only the trial's status counts: a package may hold files that are not meant to compile.
    commands.run(str(python), "-I", "-m", "compileall", "-qq", str(packages), seconds=CHECK_SECONDS)
    done = commands.run(str(python), "-I", "-c", trial, seconds=CHECK_SECONDS)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise Failure(f"the copy of the program does not start: {cause}")
    if with_python:
        settings.write_text(virtualenv_config(PROGRAM_FOLDER / interpreter.relative_to(folder)))


def _distributions() -> list[metadata.Distribution]:
    """Turnout and what it needs. A conditional requirement counts if it is installed."""
    found: dict[str, metadata.Distribution] = {}
    waiting, seen = [("turnout", "xray", True)], set()
    while waiting:
        if (wanted := waiting.pop()) in seen:
            continue
        seen.add(wanted)
        name, extras, needed = wanted
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            if needed:
                raise Failure(f"cannot copy the program: {name} is not installed") from None
            continue
        found[distribution.name] = distribution
        for requirement in _requirements(distribution):
            text, _, marker = requirement.partition(";")
            extra, parts = _EXTRA.search(marker), _REQUIREMENT.match(text)
            if parts and (not extra or extra[1] in extras.replace(" ", "").split(",")):
                waiting.append((parts[1], parts[2] or "", not marker))
    return list(found.values())


def _requirements(distribution: metadata.Distribution) -> list[str]:
    """An editable install's record dates from its installation, and its checkout may be ahead."""
    if checkout := _checkout(distribution):
        with contextlib.suppress(OSError, ValueError, KeyError):
            project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
            return list(project["dependencies"]) + [
                f"{requirement.partition(';')[0]}; extra == '{extra}'"
                for extra, requirements in project.get("optional-dependencies", {}).items()
                for requirement in requirements
            ]
    return distribution.requires or []


def _checkout(distribution: metadata.Distribution) -> Path | None:
    """The folder that an editable install runs from."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    editable = origin.get("dir_info", {}).get("editable")
    return Path(unquote(urlsplit(origin["url"]).path)) if editable else None


def _copy_distribution(distribution: metadata.Distribution, packages: Path) -> None:
    if distribution.read_text("RECORD") and not _checkout(distribution):
        for file in distribution.files or ():
            source = Path(str(file.locate()))
            if not file.is_absolute() and ".." not in file.parts and source.is_file():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                _copy_file(source, packages / file)
        return
    # Editable, or from a system package: no record lists its files, so they are found by import.
    stem = re.sub(r"[-.]", "_", distribution.name)
    modules = (distribution.read_text("top_level.txt") or stem.lower()).split()
    for spec in filter(None, map(util.find_spec, modules)):
        for location in spec.submodule_search_locations or ():
            shutil.copytree(
                location,
                packages / spec.name,
                ignore=_BUILD_LEFTOVERS,
                copy_function=_copy_file,
                dirs_exist_ok=True,
            )
        if spec.origin and not spec.submodule_search_locations:
            _copy_file(spec.origin, packages / Path(spec.origin).name)
    record = packages / f"{stem}-{distribution.version}.dist-info"
    record.mkdir()
    fields = ["Metadata-Version: 2.1", f"Name: {distribution.name}"]
    fields.append(f"Version: {distribution.version}")
    fields += [f"Requires-Dist: {each}" for each in _requirements(distribution)]
    (record / "METADATA").write_text("\n".join(fields) + "\n")
    (record / "top_level.txt").write_text("\n".join(modules) + "\n")


def _copy_file(source: Path | str, target: Path | str) -> None:
    """Keeps the time, which bytecode is checked against, and no permission but execution."""
    found = os.stat(source)
    shutil.copyfile(source, target)
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
    os.chmod(target, 0o755 if found.st_mode & 0o100 else 0o644)


def _seal(folder: Path) -> None:
    """`copytree` gives each folder the mode of its source."""
    for each, _, _ in os.walk(folder):
        os.chmod(each, 0o755)
