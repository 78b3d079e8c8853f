"""Encrypts or decrypts a configuration together with all that is as private as it is.

Files are converted one by one. Each is readable in either form, and the configuration holds the
key's header for as long as any other file needs it, so a run that was cut short can be repeated.
"""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from turnout.config import node_files
from turnout.config.changes import ChangeLog
from turnout.config.document import Document
from turnout.config.errors import ConfigError
from turnout.config.references import references
from turnout.config.source import Source, read_source, write_source
from turnout.config.store import ConfigStore
from turnout.storage.files import remove_drafts, write_atomically
from turnout.storage.keys import keychain, may_create, service_key_file, service_key_files
from turnout.storage.learned import learned_file
from turnout.storage.private import (
    LOG_SUFFIX,
    is_encrypted,
    private_files,
    tag_private,
    writers_waiting,
)
from turnout.storage.sealing import Key, SealError, is_sealed

OLD = ".old"  # marks the earlier version of a file that was replaced whole
UNSAVED = ".unsaved"


def encrypt(config: Path, state: Path, key: Key) -> list[str]:
    """Returns warnings."""
    keychain.hold(key)
    with ConfigStore(config).locked(), writers_waiting():
        source = read_source(config)
        nodes = _node_files(source, config)
        if source.key is None:
            give_service_its_key(config, key)
        write_source(config, replace(source, key=key))
        remove_drafts(config)
        copies = [path for path in nodes if _is_ours(path, config)]
        warnings = [*seal_all([*copies, *kept_copies(config), *state_files(state)], key)]
        warnings += seal_changes(config, key)
    return warnings + plain_key_warnings(source, config)


def decrypt(config: Path, state: Path) -> list[str]:
    """Returns warnings."""
    with ConfigStore(config).locked(), writers_waiting():
        source = read_source(config)
        paths = [*_node_files(source, config), *kept_copies(config), *state_files(state)]
        warnings = [*seal_all(paths, None), *seal_changes(config, None)]
        write_source(config, replace(source, key=None))
        give_service_its_key(config, None)
    return warnings


def give_service_its_key(config: Path, key: Key | None) -> None:
    """The service has neither a terminal nor a keyring. Does nothing for any other file."""
    if key is None:
        for each in filter(may_create, service_key_files(config)):
            each.unlink(missing_ok=True)
    elif path := service_key_file(config):
        write_atomically(path, key.export())


def remove_unused_service_key(config: Path) -> None:
    """After the daemon has decrypted: it cannot delete a key that lies outside its sandbox."""
    with ConfigStore(config).locked():
        if not is_encrypted(config):
            give_service_its_key(config, None)


def plain_key_warnings(source: Source, config: Path) -> list[str]:
    return [
        f"{path} is your own file, and its keys stay unencrypted; to change that, "
        "remove the node, `turnout node add NAME FILE` it again and delete the file"
        for path in _node_files(source, config)
        if not is_sealed(path.read_bytes())
    ]


def state_files(state: Path) -> list[Path]:
    if learned_file(state).is_file():  # it may date from before there were tags
        tag_private(learned_file(state))
    return private_files(state)


def kept_copies(config: Path) -> list[Path]:
    """What was set aside beside the configuration, and the store's copies that it names."""
    pattern = re.compile(rf"({re.escape(OLD)}|{re.escape(UNSAVED)})(-\d+)?")
    found = config.parent.glob(f"{glob.escape(config.name)}.*")
    versions = [path for path in found if pattern.fullmatch(path.name.removeprefix(config.name))]
    copies = []
    for path in versions:
        try:
            named = _node_files(read_source(path), config)
        except ConfigError:
            continue  # converting it reports why
        copies += [each for each in named if _is_ours(each, config)]
    return versions + copies


def seal_changes(config: Path, key: Key | None) -> list[str]:
    """Converts what `undo` keeps, and returns warnings."""
    changes = ChangeLog(config)
    changes.remove_drafts()
    return [*seal_all(changes.records(), key)]


def seal_all(paths: list[Path], key: Key | None) -> Iterator[str]:
    """With no key, unseals. Yields a warning for each file that has to stay as it is."""
    for path in dict.fromkeys(paths):
        remove_drafts(path)
        data = path.read_bytes()
        try:
            content = keychain.open(data, path, is_log=LOG_SUFFIX in path.suffixes)
        except SealError as error:
            yield f"{path} was left as it is: {error}"
            continue
        if key or is_sealed(data):
            write_atomically(path, key.seal(content) if key else content)


def _node_files(source: Source, config: Path) -> list[Path]:
    named = (each.written for each in references(Document(source.text, config)) if each.is_secret)
    paths = (node_files.locate(written, config) for written in named)
    return [path for path in paths if os.path.isfile(path)]


def _is_ours(node_file: Path, config: Path) -> bool:
    """All that the service's folder holds is a copy."""
    inside = node_file.resolve().is_relative_to(config.parent.resolve())
    return node_files.is_copy(node_file.name) or (inside and bool(service_key_file(config)))
