"""Finds the key of an encrypted file. A key that was found is held until the process ends."""

import contextlib
import os
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from turnout.core.errors import BadInput
from turnout.core.terminal import is_terminal
from turnout.core.text import printable
from turnout.storage.paths import SYSTEM_CONFIG
from turnout.storage.sealing import Header, Key, Kind, SealError, header_of, is_sealed

CREDENTIAL = "turnout.key"
OWN_KEY_FOLDER = "turnout-key"  # in /etc; the unit lets the daemon write there
MAX_SECRET_BYTES = 2**16
PROMPTS = 3
KEYRING_SECONDS = 30.0
ATTENDED_KEYRING_SECONDS = 90.0  # time to type into the keyring's own dialogue

_PASSPHRASE_WAYS = "run this at a terminal, set $TURNOUT_PASSPHRASE or give --passphrase-file"
_KEY_FILE_WAYS = f"give --key-file, $TURNOUT_KEY_FILE or the systemd credential {CREDENTIAL}"


class Keychain:
    def __init__(self) -> None:
        self.key_file: str | None = None
        self.passphrase_file: str | None = None
        self.passphrase: str | None = None
        self.may_ask = False  # the keyring, or the user at a terminal
        self._keys: dict[Header, Key] = {}
        self._secrets: dict[str, bytes] = {}

    def take_environment(self) -> None:
        """Removes the variables too, so that no child inherits them."""
        self.passphrase = os.environ.pop("TURNOUT_PASSPHRASE", None) or self.passphrase
        from_environment = os.environ.pop("TURNOUT_KEY_FILE", None)
        self.key_file = self.key_file or from_environment or None

    @property
    def keyring_seconds(self) -> float:
        return ATTENDED_KEYRING_SECONDS if self._is_attended() else KEYRING_SECONDS

    def hold(self, key: Key) -> Key:
        self._keys[key.header] = key
        return key

    def open(self, data: bytes, path: Path, is_log: bool = False) -> bytes:
        """The content of a file that may or may not be sealed."""
        return self.unlock(header_of(data), path).open(data, is_log) if is_sealed(data) else data

    def held(self, header: Header) -> Key | None:
        return self._keys.get(header)

    def unlock(self, header: Header, path: Path) -> Key:
        if key := self.held(header):
            return key
        problem = None
        for secret in self._given(path):
            if key := Key.fitting(header, secret):
                return self.hold(key)
            problem = "wrong passphrase" if header.kind is Kind.PASSPHRASE else "wrong key"
        if self.may_ask and header.kind is Kind.KEYRING:
            from turnout.storage import system_keyring  # keeps subprocess out of start-up

            try:
                if key := Key.fitting(header, system_keyring.fetch(header, self.keyring_seconds)):
                    return self.hold(key)
                problem = "wrong key in the keyring"
            except SealError as error:
                if problem is None:
                    raise SealError(
                        f"it is encrypted with a key from a keyring, but {error}; where that "
                        "keyring is, `turnout config export-key FILE` makes a --key-file"
                    ) from None
        if self._is_attended() and header.kind is Kind.PASSPHRASE:
            for attempt in range(PROMPTS):
                secret = _prompt(f"{'Wrong. ' * bool(attempt)}Passphrase for {path}: ")
                if key := Key.fitting(header, secret):
                    return self.hold(key)
            problem = "wrong passphrase"
        if problem:
            raise SealError(f"cannot be decrypted: {problem}")
        if header.kind is Kind.PASSPHRASE:
            raise SealError(f"it is encrypted and needs its passphrase: {_PASSPHRASE_WAYS}")
        raise SealError(f"it is encrypted and needs its key: {_KEY_FILE_WAYS}")

    def new_passphrase(self, path: Path) -> bytes:
        if self.passphrase_file:
            return self.read(self.passphrase_file)
        if self.passphrase:
            return _normal(os.fsencode(self.passphrase))
        if not self._is_attended():
            raise BadInput(f"{path} needs a passphrase: {_PASSPHRASE_WAYS}")
        if not (secret := _prompt(f"New passphrase for {path}: ")):
            raise BadInput("the passphrase is empty; nothing was changed")
        if secret != _prompt("Once more: "):
            raise BadInput("the passphrases differ; nothing was changed")
        return secret

    def read(self, name: str) -> bytes:
        """Each file is read once, since it may be a pipe."""
        if name not in self._secrets:
            try:
                with open(os.path.expanduser(name), "rb") as file:
                    data = file.read(MAX_SECRET_BYTES + 1)
            except OSError as error:
                raise SealError(f"cannot read the key from {name}: {error.strerror}") from None
            if len(data) > MAX_SECRET_BYTES or not _normal(data):
                raise SealError(f"{name} is empty, or too large for a key or a passphrase")
            self._secrets[name] = _normal(data)
        return self._secrets[name]

    def _given(self, path: Path) -> Iterator[bytes]:
        self.take_environment()
        for name in filter(None, (self.key_file, self.passphrase_file)):
            yield self.read(name)
        if self.passphrase:
            yield _normal(os.fsencode(self.passphrase))
        credentials = os.environ.get("CREDENTIALS_DIRECTORY")
        for place in (credentials and Path(credentials, CREDENTIAL), *service_key_files(path)):
            if place and os.access(place, os.R_OK):
                self._secrets.pop(str(place), None)  # the key may have changed since
                yield self.read(str(place))

    def _is_attended(self) -> bool:
        return self.may_ask and is_terminal(sys.stdin)


keychain = Keychain()


def service_key_files(config: Path) -> list[Path]:
    """Where the service's key may be. There is no such place for any other configuration.

    Both are outside the service's folder, so that a copy of that folder does not carry its key.
    The second is for a key that the daemon stores: it may not write among other services' keys.
    """
    if config.parts[-3:] != SYSTEM_CONFIG.parts[-3:]:
        return []
    return [config.parent.parent / name / CREDENTIAL for name in ("credstore", OWN_KEY_FOLDER)]


def service_key_file(config: Path) -> Path | None:
    """Where this process puts a new key for the service."""
    places = service_key_files(config)
    return next(filter(may_create, places), places[-1] if places else None)


def may_create(path: Path) -> bool:
    return os.access(next(filter(os.path.isdir, path.parents)), os.W_OK)


def _prompt(question: str) -> bytes:
    import getpass

    try:
        return _normal(os.fsencode(getpass.getpass(printable(question))))
    except EOFError:
        raise SealError("no passphrase was given") from None


def _normal(secret: bytes) -> bytes:
    """The same words make the same key, whichever system or editor they came through.

    Not `decode_text`: these bytes are part of the file format. Any that are not UTF-8, such as a
    random key that looks like UTF-16, must stay as they are for older files to open.
    """
    with contextlib.suppress(UnicodeDecodeError):
        return unicodedata.normalize("NFC", secret.decode("utf-8-sig")).rstrip("\r\n").encode()
    return secret
