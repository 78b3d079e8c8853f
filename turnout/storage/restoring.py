"""Puts a backup's files in place, all of them or none."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from turnout.config import node_files
from turnout.config.document import Document
from turnout.config.errors import ConfigError
from turnout.config.loader import config_from_tree
from turnout.config.model import Config
from turnout.config.paths import LINEAGE, WEB_SESSIONS
from turnout.config.references import references
from turnout.config.revision import revision_of
from turnout.config.source import decode_source
from turnout.config.store import ConfigStore
from turnout.storage.archive import Archive, is_inner_name
from turnout.storage.encryption import OLD, give_service_its_key
from turnout.storage.files import unused_name, write_atomically
from turnout.storage.keys import keychain, service_key_file
from turnout.storage.learned import learned_file
from turnout.storage.private import is_private, tag_private, witness_of
from turnout.storage.sealing import Key, SealError, is_sealed

# These describe one machine, and steer what root does to its network.
_MACHINE_STATE = ("instance", "control.sock", "undo.json", "boot-policy.json", "exec.json")


@dataclass(frozen=True, slots=True)
class Entry:
    data: bytes = field(repr=False)
    is_private: bool = True
    is_state: bool = False


@dataclass(frozen=True, slots=True)
class Plan:
    config: Config
    entries: dict[Path, Entry]  # in the order of writing: the configuration is last


def plan(archive: Archive, backup: Path, config: Path, state: Path, with_state: bool) -> Plan:
    """Validates the backup, and writes nothing."""
    text = decode_source(archive.config, backup).text
    document = Document(text, backup)
    named = {each.written: each for each in references(document)}
    entries: dict[Path, Entry] = {}

    def place(folder: Path, name: str, allowed: bool) -> Path:
        path = folder / name
        if not (
            allowed
            and is_inner_name(name)
            and path.resolve().is_relative_to(folder.resolve())
            and (path.is_file() or not os.path.lexists(path))
            and path not in (config, *entries)
            and not any(path.is_relative_to(state / own) for own in _MACHINE_STATE)
        ):
            raise ConfigError.at(backup, None, f"it holds {name!r}, which may not be written here")
        return path

    nodes = {}
    for name, file in archive.files.items():
        entries[place(config.parent, name, name in named)] = Entry(file.data, file.is_private)
        if named[name].is_node:
            path = backup / name
            nodes[name] = node_files.parse_node_file(
                node_files.decode_node_file(file.data, path), path
            )
    for name, data in archive.state.items() if with_state else ():
        if name == WEB_SESSIONS:  # it would undo a sign-out
            continue
        if name == LINEAGE:  # it would replace the records of running processes
            continue
        path = place(state, name, True)
        replaceable = not path.exists() or is_private(path) or path == learned_file(state)
        entries[place(state, name, replaceable)] = Entry(data, is_state=True)
    try:
        loaded = config_from_tree(document.root, config, revision_of(text), nodes)
    except ConfigError as error:
        raise ConfigError.listing(p._replace(path=backup) for p in error.problems) from None
    return Plan(loaded, entries | {config: Entry(archive.config)})


@contextmanager
def restored(plan: Plan, key: Key | None, keep: bool) -> Iterator[list[Path]]:
    """Yields the copies of what was replaced. If the block raises, everything is put back."""
    config, kept = plan.config.path, []
    with ExitStack() as undo:

        def write(path: Path, data: bytes) -> None:
            _remember(path, undo)
            write_atomically(path, data)

        with ConfigStore(config).locked():
            if key and not witness_of(config).exists() and (place := service_key_file(config)):
                _remember(place, undo)
                give_service_its_key(config, key)
            for path, entry in plan.entries.items():
                sealing = key if entry.is_private else None
                if keep and (earlier := _earlier(path, entry, sealing)) is not None:
                    kept.append(unused_name(path.parent, path.name + OLD))
                    write(kept[-1], earlier)
                    if entry.is_state:
                        tag_private(kept[-1])
                if entry.is_state:
                    tag_private(path)
                write(path, sealing.seal(entry.data) if sealing else entry.data)
            if key:
                write(witness_of(config), key.header.encode())
            else:
                _remember(witness_of(config), undo)
                witness_of(config).unlink(missing_ok=True)
        yield kept
        undo.pop_all()


def _earlier(path: Path, entry: Entry, key: Key | None) -> bytes | None:
    """What to keep of the file that `entry` replaces, if it says anything else."""
    if not path.exists():
        return None
    data = path.read_bytes()
    try:
        if (key or not is_sealed(data)) and keychain.open(data, path) == entry.data:
            return None
    except SealError:
        return data
    return key.seal(data) if key and not is_sealed(data) else data


def _remember(path: Path, undo: ExitStack) -> None:
    if path.exists():
        undo.callback(write_atomically, path, path.read_bytes())
    else:
        undo.callback(path.unlink, missing_ok=True)
