"""A backup: the configuration, the small files that it names and private state, in one file."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

import msgspec

from turnout.config import node_files
from turnout.config.document import Document
from turnout.config.errors import ConfigError
from turnout.config.references import references
from turnout.config.source import read_source
from turnout.core.errors import Failure
from turnout.storage.encryption import OLD, state_files
from turnout.storage.keys import keychain
from turnout.storage.private import read_private
from turnout.storage.sealing import Key, SealError, is_sealed

VERSION = 1
MAX_NAMED_FILE_BYTES = 4 << 20  # larger ones are data sets, which can be fetched again
MAX_BACKUP_BYTES = 512 << 20
MAX_NAME_BYTES = 200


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
            name = node_files.copy_name(digest) if reference.is_node else f"files/{digest}{suffix}"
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
