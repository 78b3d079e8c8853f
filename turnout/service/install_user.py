"""The service of one user, which runs their own program and configuration without root."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from turnout.config.compiled import build_classifier
from turnout.config.model import Config
from turnout.config.store import ConfigStore
from turnout.core.errors import Failure
from turnout.storage.keys import keychain
from turnout.storage.private import config_header
from turnout.storage.sealing import Kind


class UserManager(Protocol):
    """The part of the work that is systemd's or Windows'."""

    def is_installed(self) -> bool: ...

    def rival_pid(self) -> int | None:
        """A daemon that was started by hand with the same state folder."""

    def enable(self, options: list[str]) -> Iterator[str]:
        """Starts or restarts `turnout run` with these options, now and at each login."""

    def remove(self) -> Iterator[str]:
        """Also stops the daemon."""


def install(manager: UserManager, path: Path, config: Config) -> Iterator[str]:
    """Everything that can be refused is checked before the first change."""
    if config.gateway.enabled or config.kill_switch != "off":
        need = "need root: run `sudo turnout service install`"
        if sys.platform == "win32":
            need = "do not work on Windows: switch them off"
        raise Failure(f"the gateway and the kill switch {need}")
    build_classifier(config)
    options = ["--config", str(path), *_key_options(path)]
    if running := manager.rival_pid():
        raise Failure(f"another Turnout is running (pid {running}); stop it first")
    if ConfigStore(path).ensure():
        yield f"Wrote a starter configuration to {path}."
    yield from manager.enable(options)
    yield "It serves the proxy ports, so it covers only the programs that use them."


def uninstall(manager: UserManager) -> Iterator[str]:
    if not manager.is_installed():
        yield "The service is not installed."
        return
    yield from manager.remove()
    yield "Kept your configuration."


def _key_options(path: Path) -> list[str]:
    """How a daemon that can ask nobody opens the configuration. They name files, never a secret."""
    if (header := config_header(path)) is None:
        return []
    files = {"--key-file": keychain.key_file, "--passphrase-file": keychain.passphrase_file}
    options = []
    for option, name in files.items():
        if name and (file := Path(os.path.expanduser(name)).resolve()).is_file():
            options += [option, str(file)]
    if not options and header.kind is not Kind.KEYRING:
        raise Failure(
            f"the service cannot ask for the key of {path}: give --key-file or --passphrase-file "
            "with a file that stays, or keep the key in the system's keyring"
        )
    return options
