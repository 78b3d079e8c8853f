"""Finding Xray as a program or as bindings, learning its version, and reading its output."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Final

from turnout.core.errors import Failure
from turnout.engines import xray
from turnout.engines.common import ChildUser, Json, Need, Version, minimum, sample_config, too_old
from turnout.nodes.model import Node
from turnout.upstream.engine.builds import Build, build_of, output_of
from turnout.upstream.engine.child import Engine
from turnout.upstream.programs import find_program, launcher_command

# The bindings that the `xray` extra pins, and the Xray in them. Others are started to learn it.
PINNED_BINDINGS: Final = "xray_core-1.8.26.13.dist-info"
PINNED_VERSION: Final = Version(26, 10, 10)

_READY: Final = re.compile(r"Xray (\S+) started")
_EXTRA: Final = "install Turnout with its xray extra (pip install '.[xray]' in the checkout)"
_NOT_INSTALLED: Final = f"Xray is not installed: put `xray` on PATH, or {_EXTRA}"


def find_xray() -> list[str]:
    """The command that starts an Xray of any version: the program, or else the bindings."""
    return (XRAY if find_program("xray") else XRAY_BINDINGS).command()


def xray_engines(search_path: str | None = None) -> tuple[Engine, Engine]:
    """The program on `search_path`, which is PATH by default, and the bindings."""

    def find() -> str | None:
        return shutil.which("xray", path=search_path) if search_path else find_program("xray")

    def program() -> str:
        if path := find():
            return path
        raise Failure("there is no `xray` on PATH" if _find_bindings() else _NOT_INSTALLED)

    def bindings() -> Path:
        if package := _find_bindings():
            return package
        raise Failure(f"for another Xray, {_EXTRA}" if find() else _NOT_INSTALLED)

    run = ("run", "-config", "stdin:", "-format", "json")
    return (
        _engine(
            lambda: launcher_command("program", program(), *run),
            lambda node: _shortcoming(node, program_build(path := program()), f"at {path}"),
        ),
        _engine(
            lambda: launcher_command("bindings", str(bindings().parent)),
            lambda node: _shortcoming(node, _bindings_build(bindings()), "in the bindings"),
        ),
    )


def program_build(path: str) -> Build | None:
    def ask() -> Build | None:
        output = output_of(launcher_command("program", path, "version"))
        return _build(re.search(r"(?m)^Xray (\S+)", output))

    return build_of(path, path, ask)


def lack_of(build: Build | None, needs: Collection[Need], place: str) -> str | None:
    """Why the build will not do for these needs."""
    if build is None or build.version is None:
        return f"the Xray {place} fails to tell its version: install {minimum(needs)} or later"
    lack = too_old(build.version, needs)
    return lack and f"Xray {build.version} {place} {lack}"


def _find_bindings() -> Path | None:
    """The package's folder. The working directory has no say in it."""
    here = ""
    with suppress(FileNotFoundError):
        here = os.getcwd()
    libraries = [path for path in sys.path if os.path.isabs(path) and path != here]
    spec = PathFinder.find_spec("xray", libraries)
    is_package = spec and spec.submodule_search_locations
    return Path(spec.origin).parent if is_package and spec and spec.origin else None


def _bindings_build(package: Path) -> Build | None:
    def ask() -> Build | None:
        names = (name.lower() for name in os.listdir(package.parent))
        if [name for name in names if name.startswith("xray_core-")] == [PINNED_BINDINGS]:
            return Build(PINNED_VERSION)
        # Their own version is not Xray's, which shows only once it runs.
        command = launcher_command("bindings", str(package.parent))
        return _build(_READY.search(output_of(command, b"{}", until=_READY)))

    return build_of("the Xray in the bindings", str(package / "__init__.py"), ask)


def _build(found: re.Match[str] | None) -> Build | None:
    version = Version.parse(found[1]) if found else None
    return Build(version) if version else None


def _shortcoming(node: Node, build: Build | None, place: str) -> str | None:
    return lack_of(build, xray.needs(sample_config(xray.child_config, node)), place)


def _child_config(users: Sequence[ChildUser], port: int, mark: int | None) -> Json:
    """`xray` may be a script, and the program behind it may have been replaced unseen."""
    return xray.with_minimum(xray.child_config(users, port, mark))


def _engine(command: Callable[[], list[str]], shortcoming: Callable[[Node], str | None]) -> Engine:
    return Engine(
        name="Xray",
        command=command,
        objection=xray.objection,
        shortcoming=shortcoming,
        child_config=_child_config,
        ready=_READY,
        complaint=re.compile(r"\[Error\]|Failed to start|^panic|^fatal|^\w*Error"),
        chatter=re.compile(rb".*\[Warning\].* deprecated"),
        bad_config_statuses=(2, 23),  # a panic, and Xray's own status for a config it refuses
    )


XRAY, XRAY_BINDINGS = xray_engines()
