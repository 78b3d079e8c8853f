"""Installs and removes the service. Each step is reported once it is done."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from turnout.config.errors import ConfigError
from turnout.config.model import Config
from turnout.core.errors import Failure
from turnout.service import adoption, program_copy
from turnout.service.layout import (
    COMMAND_LINK,
    PACKAGE_FOLDER,
    PACKAGE_PROGRAM,
    PROGRAM,
    PROGRAM_FOLDER,
    Layout,
)
from turnout.service.program_copy import is_our_copy, is_our_link
from turnout.storage.private import is_encrypted
from turnout.storage.trust import untrusted
from turnout.upstream.engine.installed import unusable_nodes


class Manager(Protocol):
    """The part of the work that is systemd's or launchd's. Staged, it changes only files."""

    config_folder: str  # a user's, within their home
    search_path: str  # the service's PATH
    folder: Path  # of the manager's job files
    files: list[Path]  # all of ours that it may hold

    def is_installed(self) -> bool: ...

    def rival_pid(self) -> int | None:
        """A daemon other than the service's that is in its way."""

    def enable(self) -> Iterator[str]:
        """Writes the files and starts or restarts the daemon, never lifting the kill switch."""

    def stop(self) -> Iterator[str]:
        """Also puts the network back."""

    def forget(self) -> None:
        """Follows the removal of the files."""


def install(
    manager: Manager, layout: Layout, chosen: Path | None, replace_config: bool
) -> Iterator[str]:
    """Everything that can be refused is checked before the first change."""
    _require_root("install")
    os.umask(0o022)
    user, target = adoption.invoking_user(layout, manager.config_folder), layout.config
    origin = _origin(target, chosen, user.config, replace_config)
    adopted = adoption.prepare(origin, target, user)
    if layout.packaged and not layout.staged and not PACKAGE_FOLDER.samefile(sys.prefix):
        raise Failure(
            f"Turnout's package is installed: run `sudo {PACKAGE_PROGRAM} service install`, or "
            "remove the package for the service to run this copy"
        )
    interpreter = None if layout.packaged else program_copy.trusted_interpreter()
    program, units = layout.at(PROGRAM_FOLDER if interpreter else PACKAGE_FOLDER), manager.folder
    if not layout.staged and (problems := untrusted([program, target, layout.state, units])):
        raise Failure(f"others could take over the service: {'; '.join(problems)}")
    if interpreter and program.exists() and any(program.iterdir()) and not is_our_copy(program):
        raise Failure(f"{program} holds something else; move it away first")
    if running := manager.rival_pid():
        raise Failure(f"another Turnout is running (pid {running}); stop it first")

    if interpreter:
        program_copy.install_program(program, interpreter)
        yield f"Copied the program to {program}."
        yield _link_command(layout.at(COMMAND_LINK))
    if origin != target and target.exists():
        yield f"Kept the service's earlier configuration as {adoption.set_aside(target)}."
    notes = adoption.write(adopted, target, layout.state)
    if origin == target:
        yield f"Kept {target}; --replace-config takes yours instead."
    elif origin.exists():
        yield f"Adopted {origin} as {target}, which commands use from now on."
    else:
        yield f"Wrote a starter configuration to {target}."
    for name, path in adopted.files.items():
        yield f"Copied {path} to {target.parent / name}."
    yield from notes
    if user.uid:
        yield f"{user.name} is in control.users, and can steer the service without sudo."
    yield from unfit_engines(adopted.config, manager.search_path)
    if "/usr/local/bin" not in manager.search_path.split(":"):
        yield "The service ignores /usr/local/bin, since others than root can change it."
    yield from manager.enable()


def uninstall(manager: Manager, layout: Layout) -> Iterator[str]:
    """The program goes last, so that a run that was cut short can be repeated."""
    _require_root("uninstall")
    program = layout.at(PROGRAM_FOLDER)
    if not (manager.is_installed() or is_our_copy(program)):
        yield "The service is not installed."
        return
    yield from manager.stop()
    if (folder := layout.config.parent).is_dir():
        kept = adoption.hand_back(folder, adoption.invoking_user(layout, manager.config_folder))
        yield f"The service's configuration is now in {kept}."
        if key_file := adoption.hand_back_key(layout.config, kept):
            yield f"Its key is now {key_file}: keep it apart from the configuration."
    link = layout.at(COMMAND_LINK)
    for path in (
        *manager.files,
        folder,
        layout.state,
        *([link] if is_our_link(link) else []),
        *([program] if is_our_copy(program) else []),
    ):
        if os.path.lexists(path):
            _remove(path)
            yield f"Removed {path}."
    manager.forget()


def _origin(target: Path, chosen: Path | None, usual: Path, replace_config: bool) -> Path:
    """The configuration that the service is to run."""
    if chosen is not None and not chosen.exists():
        raise ConfigError.at(chosen, None, "no such file")
    if not (target.exists() or is_encrypted(target)):
        return chosen or usual
    if chosen is None and not replace_config:
        return target
    origin = chosen or usual
    if not origin.exists():
        raise ConfigError.at(origin, None, "no such file")
    if target.exists() and origin.samefile(target):
        return target
    if not replace_config:
        raise Failure(f"{target} exists; --replace-config puts {origin} in its place")
    return origin


def _link_command(link: Path) -> str:
    if not is_our_link(link):
        if os.path.lexists(link):
            return f"Left {link} alone, as it is not the service's; {PROGRAM} is."
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(PROGRAM)
    return f"Linked {link} to it."


def unfit_engines(config: Config, search_path: str) -> Iterator[str]:
    """Names the nodes for which the service will find no engine, or only one that is too old."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in unusable_nodes(config.nodes, search_path).items():
        names_by_reason.setdefault(reason, []).append(name)
    for reason, (first, *others) in names_by_reason.items():
        more = f" (and {len(others)} more)" if others else ""
        yield f"In the service, node {first}{more} will be down: {reason}."
    if names_by_reason:
        yield f"The service's PATH is {search_path}."


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _require_root(verb: str) -> None:
    if os.geteuid() != 0:
        raise Failure(f"this needs root: run `sudo turnout service {verb}`")
