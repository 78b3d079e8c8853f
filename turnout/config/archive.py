"""Packs the configuration, the small files that it names and private state into one backup.

Restoring puts all of a backup's files in place, or none.
"""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from turnout.config import node_files
from turnout.config.changes import ChangeLog, keep_file
from turnout.config.document import Document
from turnout.config.encryption import OLD, give_service_its_key, seal_changes, state_files
from turnout.config.errors import ConfigError
from turnout.config.loader import config_from_tree
from turnout.config.model import Config
from turnout.config.references import references
from turnout.config.revision import revision_of
from turnout.config.source import decode_source, read_leniently, read_source
from turnout.config.store import ConfigStore
from turnout.core.errors import Failure
from turnout.storage.files import unused_name, write_atomically
from turnout.storage.keys import keychain, service_key_file
from turnout.storage.learned import learned_file
from turnout.storage.paths import LINEAGE, WEB_PAIRINGS, WEB_SESSIONS
from turnout.storage.private import is_encrypted, is_private, read_private, tag_private, witness_of
from turnout.storage.sealing import Key, SealError, is_sealed

VERSION = 1
MAX_NAMED_FILE_BYTES = 4 << 20  # larger ones are data sets, which can be fetched again
MAX_BACKUP_BYTES = 512 << 20
MAX_NAME_BYTES = 200

# These describe one machine, and steer what root does to its network.
_MACHINE_STATE = ("instance", "control.sock", "undo.json", "boot-policy.json", "exec.json")


class Named(msgspec.Struct, frozen=True):
    data: bytes
    is_private: bool  # sealed wherever the configuration is


class Archive(msgspec.Struct, frozen=True):
    backup_version: int
    config: bytes
    was_encrypted: bool
    files: dict[str, Named]  # by their names relative to the configuration
    state: dict[str, bytes]


class _Versioned(msgspec.Struct):
    backup_version: int


def is_inner_name(name: str) -> bool:
    """A relative name that stays inside its folder on every system, and is not hidden."""
    fits = name.isprintable() and len(name.encode()) <= MAX_NAME_BYTES
    return fits and not {*name} & {*"\\:~"} and all(p and p[0] != "." for p in name.split("/"))


def _is_alias(name: str) -> bool:
    """Whether Windows would take the name for a device, or for one without its last dot."""
    return sys.platform == "win32" and any(
        part.endswith((".", " ")) or Path(part).is_reserved() for part in name.split("/")
    )


def collect(config: Path, state: Path) -> tuple[Archive, list[str]]:
    """The archive and warnings. A file from outside the folder gets a name inside it."""
    source = read_source(config)
    document, files, warnings = Document(source.text, config), {}, []
    for reference in list(references(document)):
        name, path = reference.written, node_files.locate(reference.written, config)
        if not os.path.isfile(path):  # the value stays unquoted: it may be a mangled link
            raise ConfigError.at(config, reference.line, f"{reference.keys[-1]}: no such file")
        if path.stat().st_size > MAX_NAMED_FILE_BYTES:
            warnings.append(f"{path} is too large for a backup; copy it yourself")
            continue
        stored = path.read_bytes()
        try:
            data = keychain.open(stored, path)
        except SealError as error:
            raise ConfigError.at(path, None, str(error)) from None
        if not is_inner_name(name):
            digest = hashlib.sha256(data).hexdigest()[:12]
            suffix = path.suffix if path.suffix[1:].isalnum() else ""
            copy = node_files.copy_name(digest, reference.is_links)
            name = copy if reference.is_secret else f"files/{digest}{suffix}"
            document.set(reference.keys, name)
        files[name] = Named(data, is_sealed(stored) or node_files.is_copy(Path(name).name))
    learned = {}
    for path in state_files(state):
        if any(suffix.startswith(OLD) for suffix in path.suffixes):
            continue
        try:
            learned[path.relative_to(state).as_posix()] = read_private(path)
        except OSError as error:
            warnings.append(f"{path} is left out: {error.strerror}")
    text = replace(source, text=document.text).encode(config)
    return Archive(VERSION, text, source.key is not None, files, learned), warnings


def pack(archive: Archive, key: Key) -> bytes:
    sealed = key.seal(msgspec.msgpack.encode(archive))
    if len(sealed) > MAX_BACKUP_BYTES:
        raise Failure(f"a backup may have at most {MAX_BACKUP_BYTES >> 20} MiB")
    return sealed


def unpack(path: Path) -> Archive:
    try:
        with path.open("rb") as file:
            sealed = file.read(MAX_BACKUP_BYTES)
        content = keychain.open(sealed, path) if is_sealed(sealed) else b""
        if msgspec.msgpack.decode(content, type=_Versioned).backup_version == VERSION:
            return msgspec.msgpack.decode(content, type=Archive)
        cause = "this backup is from a newer version: upgrade Turnout"
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except SealError as error:
        cause = str(error)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        cause = "this is not a Turnout backup, or it is damaged"
    raise ConfigError.at(path, None, cause)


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
            and not _is_alias(name)
            and path.resolve().is_relative_to(folder.resolve())
            and (path.is_file() or not os.path.lexists(path))
            and path not in (config, *entries)
            and not any(path.is_relative_to(state / own) for own in _MACHINE_STATE)
        ):
            raise ConfigError.at(backup, None, f"it holds {name!r}, which may not be written here")
        return path

    nodes = {}
    links = {name: file.data for name, file in archive.files.items()}
    for name, file in archive.files.items():
        entries[place(config.parent, name, name in named)] = Entry(file.data, file.is_private)
        if named[name].is_node:
            path = backup / name
            nodes[name] = node_files.parse_node_file(
                node_files.decode_node_file(file.data, path), path
            )
    for name, data in archive.state.items() if with_state else ():
        if name.lower() in (WEB_SESSIONS, WEB_PAIRINGS):  # it would undo a sign-out
            continue
        if name.lower() == LINEAGE:  # it would replace the records of running processes
            continue
        path = place(state, name, True)
        replaceable = not path.exists() or is_private(path) or path == learned_file(state)
        entries[place(state, name, replaceable)] = Entry(data, is_state=True)
    try:
        loaded = config_from_tree(document.root, config, revision_of(text), nodes, links)
    except ConfigError as error:
        raise ConfigError.listing(p._replace(path=backup) for p in error.problems) from None
    return Plan(loaded, entries | {config: Entry(archive.config)})


@contextmanager
def restored(plan: Plan, key: Key | None, keep: bool) -> Iterator[list[Path]]:
    """Yields the copies of what was replaced. If the block raises, everything is put back."""
    config, kept = plan.config.path, []
    with ExitStack() as recorded, ExitStack() as undo:

        def write(path: Path, data: bytes) -> None:
            _remember(path, undo)
            write_atomically(path, data)

        with ConfigStore(config).locked():
            recorded.enter_context(_recording(plan, key))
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


@contextmanager
def _recording(plan: Plan, key: Key | None) -> Iterator[None]:
    """Lets `undo` take the restore back, if the file that it replaces can be read."""
    config, before = plan.config.path, None
    changes, loses_key = ChangeLog(config), key is None and is_encrypted(config)
    if key and not is_encrypted(config):
        seal_changes(config, key)
    if config.exists() and not loses_key:
        with suppress(ConfigError):
            before = read_leniently(config).text
    if before is None:
        yield
        if loses_key and (records := changes.records()):
            changes.forget_from(records[0])
        return
    named = {p: e.data for p, e in plan.entries.items() if not e.is_state and p != config}
    files = [keep_file(path, config, data) for path, data in named.items()]
    created = [path for path in named if not path.exists()]
    after = decode_source(plan.entries[config].data, config).text
    with ConfigStore(config).recording(["Restored a backup"], before, after, key, files, created):
        yield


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
