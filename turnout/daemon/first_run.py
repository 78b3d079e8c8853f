"""What this daemon could switch on, and encrypting its files while it runs. All of it blocks."""

import ctypes
import os
import sys
import threading
import time
from functools import lru_cache
from pathlib import Path

from turnout.config import encryption, system_keyring
from turnout.config.errors import ConfigError
from turnout.config.host_support import HAS_HOST, unsupported
from turnout.config.keys import ATTENDED_KEYRING_SECONDS, service_key_file
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.config.private import is_encrypted
from turnout.config.sealing import Key, Kind, SealError
from turnout.config.source import read_source
from turnout.control.setup_messages import Setup
from turnout.core.errors import Failure

KEYRING_PROBE_SECONDS = 4.0  # less than a client waits for a report
KEYRING_MEMORY_SECONDS = 60  # asking takes a child process

_NEEDS_ROOT = "the gateway needs root: stop Turnout and run `sudo turnout service install`"
_USE_A_PASSPHRASE = "stop Turnout, run `turnout config encrypt --passphrase` and start it again"

_encrypting = threading.Lock()  # two at once would each make a key


def setup_of(config: Config) -> Setup:
    has_rules = any(each.rules for each in (config.split_tunnel, *config.profiles.values()))
    setup = Setup(
        fresh=not (config.nodes or config.subscriptions or has_rules),
        encrypted=is_encrypted(config.path),
        gateway_problem=None if config.gateway.enabled else _gateway_problem(),
    )
    if not setup.encrypted:
        is_service = service_key_file(config.path) is not None
        problem = _encryption_problem(config.path)
        if problem is None and not is_service:
            problem = _keyring_problem(time.monotonic() // KEYRING_MEMORY_SECONDS)
        setup.encryption_problem = problem
        if problem is None:
            setup.encryption_key = "service" if is_service else "keyring"
    return setup


def encrypt(config: Path, state: Path) -> tuple[str, list[str]]:
    """What was done, and warnings. The key is stored before anything needs it."""
    with _encrypting:
        source = read_source(config)
        if not config.exists() or not source.text.strip():
            raise ConfigError.at(config, None, "the file is gone or empty; nothing was encrypted")
        if key := source.key:
            done = f"{config} is already encrypted"
        else:
            parse_config(source.text, config)
            key, place = _new_key(config)
            done = f"Encrypted {config} with a key in {place}. Without it, nothing can be recovered"
        try:
            return done, encryption.encrypt(config, state, key)
        except OSError as error:
            raise Failure(
                f"encrypting stopped at {error.filename or config}: {error.strerror}. "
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
        if os.access(next(filter(os.path.isdir, key_file.parents)), os.W_OK):
            return None
        return (
            f"the service may not write to {key_file.parent}: run `sudo systemctl stop turnout; "
            "sudo turnout config encrypt; sudo systemctl start turnout`"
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


def _gateway_problem() -> str | None:
    if not HAS_HOST:
        return unsupported("the gateway")
    if sys.platform == "darwin":
        return _NEEDS_ROOT if os.geteuid() else None
    if sys.platform != "linux":
        return "the gateway works only on Linux and macOS"
    from turnout.firewall.privileges_linux import missing_capabilities

    if missing_capabilities():
        return _NEEDS_ROOT
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "the gateway needs /dev/net/tun: run `sudo modprobe tun`"
    try:
        ctypes.CDLL("libnftables.so.1")
    except OSError:
        return "the gateway needs nftables (on Debian: `sudo apt install nftables`)"
    return None
