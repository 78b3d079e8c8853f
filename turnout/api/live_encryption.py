"""Encrypts and decrypts the files of a daemon that runs. All of it blocks."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from turnout.config import encryption
from turnout.config.errors import ConfigError
from turnout.config.loader import parse_config
from turnout.config.source import Source, read_source
from turnout.core.errors import BadInput, Failure
from turnout.storage import system_keyring
from turnout.storage.keys import ATTENDED_KEYRING_SECONDS, may_create, service_key_file
from turnout.storage.sealing import Key, Kind, SealError

KEYRING_PROBE_SECONDS = 4.0  # less than a client waits for a report
KEYRING_MEMORY_SECONDS = 60  # asking takes a child process

_USE_A_PASSPHRASE = "run `turnout config encrypt --passphrase`"

_encrypting = threading.Lock()  # two at once would each make a key


def obstacle(config: Path) -> str | None:
    """Why `encrypt` would fail, with what to do instead."""
    problem = _encryption_problem(config)
    if problem is None and service_key_file(config) is None:
        return _keyring_problem(time.monotonic() // KEYRING_MEMORY_SECONDS)
    return problem


def encrypt(config: Path, state: Path, chosen: Key | None = None) -> tuple[str, list[str]]:
    """What was done, and warnings. The key is stored before anything needs it."""
    with _converting(config, "encrypt") as source:
        if key := source.key:
            if chosen not in (None, key):
                raise BadInput(f"{config} is already encrypted, with another key")
            return f"{config} is already encrypted", encryption.encrypt(config, state, key)
        parse_config(source.text, config)
        if chosen is None:
            key, place = _new_key(config)
            done = f"Encrypted {config} with a key in {place}. Without it, nothing can be recovered"
        elif not (key_file := service_key_file(config)):
            key, done = chosen, f"Encrypted {config}"
        elif problem := _encryption_problem(config):
            raise Failure(problem)
        else:
            key, done = chosen, f"The service reads the key from {key_file}"
        return done, encryption.encrypt(config, state, key)


def decrypt(config: Path, state: Path, key: Key) -> tuple[str, list[str]]:
    """What was done, and warnings. The caller shows `key`, as it would have to with no daemon."""
    with _converting(config, "decrypt") as source:
        if source.key is None:
            return f"{config} is not encrypted", []
        if source.key != key:
            raise BadInput(f"{config} cannot be decrypted: wrong key")
        return f"Decrypted {config}", encryption.decrypt(config, state)


@contextlib.contextmanager
def _converting(config: Path, verb: str) -> Iterator[Source]:
    with _encrypting:
        source = read_source(config)
        if not config.exists() or not source.text.strip():
            raise ConfigError.at(config, None, f"the file is gone or empty; nothing was {verb}ed")
        try:
            yield source
        except OSError as error:
            raise Failure(
                f"{verb}ing stopped at {error.filename or config}: {error.strerror}. "
                "Nothing is lost, and it can be repeated"
            ) from None


def _new_key(config: Path) -> tuple[Key, str]:
    if problem := _encryption_problem(config):
        raise Failure(problem)
    secret = os.urandom(32).hex().encode()
    if key_file := service_key_file(config):
        return Key.new(Kind.KEY_FILE, secret), str(key_file)
    key = Key.new(Kind.KEYRING, secret)
    try:
        system_keyring.store(key, ATTENDED_KEYRING_SECONDS)
    except SealError as error:
        raise Failure(f"{error}, so nothing was encrypted: {_USE_A_PASSPHRASE}") from None
    return key, "the system keyring"


def _encryption_problem(config: Path) -> str | None:
    if key_file := service_key_file(config):
        if may_create(key_file):
            return None
        return (
            f"the service may not write to {key_file.parent}, so its unit is out of date: run "
            "`sudo turnout service install`"
        )
    if sys.platform != "win32" and config.exists() and config.stat().st_uid != os.geteuid():
        # The key would go to root's keyring, where the file's owner could never find it.
        return f"Turnout runs as another user than the file's owner: {_USE_A_PASSPHRASE}"
    return None


@lru_cache(maxsize=1)
def _keyring_problem(_period: float) -> str | None:
    try:
        system_keyring.probe(KEYRING_PROBE_SECONDS)
    except SealError as error:
        return f"{error}: {_USE_A_PASSPHRASE}"
    return None
