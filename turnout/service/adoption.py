"""Moves a user's configuration to the service, and back."""

import contextlib
import itertools
import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from turnout.config.compiled import build_classifier
from turnout.config.document import Document
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.references import references
from turnout.config.source import Source, read_source, write_source
from turnout.config.tree import Value
from turnout.core.errors import Failure
from turnout.service.layout import Layout
from turnout.storage.encryption import OLD, give_service_its_key, kept_copies, seal_all, state_files
from turnout.storage.files import unused_name, write_atomically
from turnout.storage.keys import service_key_file, service_key_files
from turnout.storage.private import config_header
from turnout.storage.sealing import Header, Key, Kind, SealError, is_sealed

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
        raise Failure("Windows has no Turnout service")
    import pwd

    try:
        entry = pwd.getpwnam(os.environ.get("SUDO_USER") or os.environ["DOAS_USER"])
    except KeyError:
        entry = pwd.getpwuid(os.getuid())
    return User(entry.pw_name, entry.pw_uid, layout.at(Path("/", entry.pw_dir)), config_folder)


def prepare(origin: Path, target: Path, user: User) -> Adopted:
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
            if keys[0] == "nodes":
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


def write(adopted: Adopted, target: Path, state: Path) -> list[str]:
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
        plain = [*kept_copies(target), *state_files(state)]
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
