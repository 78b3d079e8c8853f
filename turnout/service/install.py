"""Installs and removes the service, moving the user's configuration to it and back.

Each step is reported once it is done.
"""

import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from turnout.config.changes import ChangeLog
from turnout.config.compiled import build_classifier
from turnout.config.document import Document
from turnout.config.encryption import OLD, give_service_its_key, kept_copies, seal_all, state_files
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.references import references
from turnout.config.source import Source, read_source, write_source
from turnout.config.tree import Value
from turnout.core.errors import Failure
from turnout.service import program_copy
from turnout.service.layout import (
    COMMAND_LINK,
    PACKAGE_FOLDER,
    PACKAGE_PROGRAM,
    PROGRAM,
    PROGRAM_FOLDER,
    USER_ENABLING_LINK,
    USER_UNIT_FOLDER,
    Layout,
)
from turnout.service.program_copy import is_our_copy, is_our_link
from turnout.storage.files import unused_name, write_atomically
from turnout.storage.keys import service_key_file, service_key_files
from turnout.storage.private import config_header, is_encrypted
from turnout.storage.sealing import Header, Key, Kind, SealError, is_sealed
from turnout.storage.trust import untrusted
from turnout.upstream.engine.installed import unusable_nodes

FILES = "files"  # beside the configuration: what it refers to


@dataclass(frozen=True, slots=True)
class User:
    name: str
    uid: int
    home: Path
    config_folder: str = ".config/turnout"

    @property
    def config(self) -> Path:
        return self.home / self.config_folder / "config.yaml"


@dataclass(frozen=True, slots=True)
class Adopted:
    config: Config
    source: Source
    files: dict[str, Path] = field(default_factory=dict)  # by their new, relative names
    node_files: frozenset[str] = frozenset()  # those of them that hold keys


def invoking_user(layout: Layout, config_folder: str) -> User:
    if sys.platform == "win32":
        raise Failure("Windows has only a user's own service")
    import pwd

    try:
        entry = pwd.getpwnam(os.environ.get("SUDO_USER") or os.environ["DOAS_USER"])
    except KeyError:
        entry = pwd.getpwuid(os.getuid())
    return User(entry.pw_name, entry.pw_uid, layout.at(Path("/", entry.pw_dir)), config_folder)


def prepare_adoption(origin: Path, target: Path, user: User) -> Adopted:
    """Validates `origin` and rewrites it to stand at `target`. Nothing is written yet."""
    source = read_source(origin)
    located, moved = Document(source.text, origin), Document(source.text, origin)
    files: dict[str, Path] = {}
    node_files = set()
    for keys, written, line in list(references(located)):
        # Under sudo, `~` would be root's home.
        own = user.home / written[2:] if written.startswith("~/") else os.path.expanduser(written)
        path = origin.parent / own
        if not os.path.isfile(path):  # the value stays unquoted: it may be a mangled link
            raise ConfigError.at(origin, line, f"{keys[-1]}: there is no such file")
        if written.startswith("~"):
            located.set(keys, str(path))
        if not path.resolve().is_relative_to(target.parent.resolve()) or origin != target:
            name = _free_name(path, target.parent, files)
            files[name] = path
            moved.set(keys, name)
            if keys[0] in ("nodes", "subscriptions"):
                node_files.add(name)
    config = parse_config(located.text, origin)
    build_classifier(config)
    if user.uid and not {user.name, str(user.uid)} & set(config.control.users):
        keys = ["control", "users"]
        if _is_scalar(moved.get(keys)):
            moved.set(keys, [*config.control.users, user.name])
        else:
            moved.insert_items(keys, {len(config.control.users): [user.name]})
    return Adopted(config, replace(source, text=moved.text), files, frozenset(node_files))


def write_adopted(adopted: Adopted, target: Path, state: Path) -> list[str]:
    """Returns what there is to say about encryption."""
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    key, key_file, notes = adopted.source.key, service_key_file(target), []
    for name, path in adopted.files.items():
        data = path.read_bytes()
        needs_seal = name in adopted.node_files and not is_sealed(data)
        write_atomically(target.parent / name, key.seal(data) if key and needs_seal else data)
    # A service that has this key without the file takes it from a credential.
    if key and key.header != _header_or_none(target):
        if key_file and key_file.exists():
            notes.append(f"Kept the service's earlier key as {set_aside(key_file)}.")
        give_service_its_key(target, key)
        notes.append(f"The configuration stays encrypted; the service's key is {key_file}.")
    write_source(target, adopted.source, overwrite=adopted.config.path != target)
    if key:
        plain = [*kept_copies(target), *ChangeLog(target).records(), *state_files(state)]
        notes += seal_all([path for path in plain if not is_sealed(path.read_bytes())], key)
    return notes


def _header_or_none(config: Path) -> Header | None:
    try:
        return config_header(config)
    except SealError:
        return None


def set_aside(config: Path) -> Path:
    kept = unused_name(config.parent, config.name + OLD)
    write_atomically(kept, config.read_bytes())
    return kept


def hand_back(folder: Path, user: User) -> Path:
    """Copies the service's folder to the user's, or into it if that would replace anything."""
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    target = user.config.parent
    if any(
        os.path.lexists(target / name) and not _same(target / name, path)
        for name, path in files.items()
    ):
        target = unused_name(target, "from-service")
    for name, path in files.items():
        if not os.path.lexists(target / name):
            write_atomically(target / name, path.read_bytes())
    return target


def hand_back_key(config: Path, folder: Path) -> Path | None:
    """Moves the service's key to `folder` if it may be the only copy, and else deletes it."""
    kept, header, places = None, _header_or_none(config), service_key_files(config)
    for key_file in filter(Path.exists, places):
        data = key_file.read_bytes()
        is_in_use = header is not None and Key.fitting(header, data) is not None
        if header is None or header.kind is Kind.KEY_FILE or not is_in_use:
            write_atomically(copy := unused_name(folder, key_file.name), data)
            kept = copy if is_in_use or kept is None else kept
        key_file.unlink()
    for own in places[1:]:
        with contextlib.suppress(OSError):
            own.parent.rmdir()
    return kept


def _is_scalar(value: Value | None) -> bool:
    return value is not None and isinstance(value.data, str) and not value.null


def _free_name(path: Path, folder: Path, taken: dict[str, Path]) -> str:
    """Two nodes may each have a `wg0.conf`, and an earlier configuration may have left one."""
    names = (f"{FILES}/{f'{n}-' if n > 1 else ''}{path.name}" for n in itertools.count(1))
    return next(
        name
        for name in names
        if taken.get(name, path) == path
        and (not os.path.lexists(folder / name) or _same(folder / name, path))
    )


def _same(one: Path, other: Path) -> bool:
    return one.is_file() and one.read_bytes() == other.read_bytes()


class Manager(Protocol):
    """The part of the work that is systemd's or launchd's. Staged, it changes only files."""

    config_folder: str  # a user's, within their home
    copies_python: bool  # or else refuses one that others can change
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
    user, target = invoking_user(layout, manager.config_folder), layout.config
    origin = _origin(target, chosen, user.config, replace_config)
    adopted = prepare_adoption(origin, target, user)
    if layout.packaged and not layout.staged and not PACKAGE_FOLDER.samefile(sys.prefix):
        raise Failure(
            f"Turnout's package is installed: run `sudo {PACKAGE_PROGRAM} service install`, or "
            "remove the package for the service to run this copy"
        )
    if os.path.lexists(user.home / ".config" / USER_UNIT_FOLDER / USER_ENABLING_LINK):
        raise Failure(
            f"{user.name}'s own service would take the same ports: first run "
            "`turnout service uninstall --user`, without sudo"
        )
    find = (
        program_copy.base_interpreter if manager.copies_python else program_copy.trusted_interpreter
    )
    interpreter = None if layout.packaged else find()
    program, units = layout.at(PROGRAM_FOLDER if interpreter else PACKAGE_FOLDER), manager.folder
    if not layout.staged and (problems := untrusted([program, target, layout.state, units])):
        raise Failure(f"others could take over the service: {'; '.join(problems)}")
    if interpreter and program.exists() and any(program.iterdir()) and not is_our_copy(program):
        raise Failure(f"{program} holds something else; move it away first")
    if running := manager.rival_pid():
        raise Failure(f"another Turnout is running (pid {running}); stop it first")

    if interpreter:
        program_copy.install_program(program, interpreter, manager.copies_python)
        yield f"Copied the program to {program}."
        yield _link_command(layout.at(COMMAND_LINK))
    if origin != target and target.exists():
        yield f"Kept the service's earlier configuration as {set_aside(target)}."
    notes = write_adopted(adopted, target, layout.state)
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
        kept = hand_back(folder, invoking_user(layout, manager.config_folder))
        yield f"The service's configuration is now in {kept}."
        if key_file := hand_back_key(layout.config, kept):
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
