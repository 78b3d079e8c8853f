"""Moves a user's configuration to the service, and back."""

import itertools
import os
import pwd
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from turnout.config.compiled import build_classifier
from turnout.config.document import Document, Keys
from turnout.config.errors import ConfigError
from turnout.config.files import write_atomically
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.source import Source, read_source, write_source
from turnout.config.tree import Value
from turnout.system.layout import Layout

FILES = "files"  # beside the configuration: what it refers to


@dataclass(frozen=True, slots=True)
class User:
    name: str
    uid: int
    home: Path

    @property
    def config(self) -> Path:
        return self.home / ".config/turnout/config.yaml"


@dataclass(frozen=True, slots=True)
class Adopted:
    config: Config
    source: Source
    files: dict[str, Path] = field(default_factory=dict)  # by their new, relative names


def invoking_user(layout: Layout) -> User:
    try:
        entry = pwd.getpwnam(os.environ.get("SUDO_USER") or os.environ["DOAS_USER"])
    except KeyError:
        entry = pwd.getpwuid(os.getuid())
    return User(entry.pw_name, entry.pw_uid, layout.at(Path("/", entry.pw_dir)))


def prepare(origin: Path, target: Path, user: User) -> Adopted:
    """Validates `origin` and rewrites it to stand at `target`. Nothing is written yet."""
    source = read_source(origin)
    located, moved = Document(source.text, origin), Document(source.text, origin)
    files: dict[str, Path] = {}
    for keys, written, line in list(_references(located)):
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
    config = parse_config(located.text, origin)
    build_classifier(config)
    if user.uid and not {user.name, str(user.uid)} & set(config.control.users):
        keys = ["control", "users"]
        if _is_scalar(moved.get(keys)):
            moved.set(keys, [*config.control.users, user.name])
        else:
            moved.insert(keys, len(config.control.users), user.name)
    return Adopted(config, replace(source, text=moved.text), files)


def write(adopted: Adopted, target: Path) -> None:
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, path in adopted.files.items():
        write_atomically(target.parent / name, path.read_bytes())
    write_source(target, adopted.source)


def set_aside(config: Path) -> Path:
    kept = _unused(config.parent, f"{config.name}.old")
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
        target = _unused(target, "from-service")
    for name, path in files.items():
        if not os.path.lexists(target / name):
            write_atomically(target / name, path.read_bytes())
    return target


def _references(document: Document) -> Iterator[tuple[Keys, str, int]]:
    """Each value that names a file."""
    places: list[Keys] = [["geosite"], ["geoip"]]
    for section in ("nodes", "lists"):
        if (entries := document.get([section])) and isinstance(entries.data, dict):
            for name in entries.data:
                places += [[section, name], [section, name, "url"]]
    for keys in places:
        value = document.get(keys)
        if value and isinstance(value.data, str) and _is_scalar(value) and "://" not in value.data:
            yield keys, value.data, value.line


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


def _unused(folder: Path, stem: str) -> Path:
    paths = (folder / (f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _same(one: Path, other: Path) -> bool:
    return one.is_file() and one.read_bytes() == other.read_bytes()
