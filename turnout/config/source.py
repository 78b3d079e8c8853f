"""Reads and writes the configuration file as text, however an editor saved it.

Nothing else touches the file. `STARTER` is the text for someone who has not written one yet.
"""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from turnout.config.errors import ConfigError, StaleRevision
from turnout.core.text import decode_text
from turnout.storage.files import FileChanged, write_atomically, write_unless_changed
from turnout.storage.keys import keychain
from turnout.storage.private import witness_of
from turnout.storage.sealing import OVERHEAD, Key, SealError, header_of, is_sealed

STARTER = """\
# Turnout's configuration. Edit it by hand and run `turnout reload`, or use the
# commands, which keep your comments. `turnout check` validates it.
version: 1

# Point programs at these ports. false turns one off.
proxy:
  address: 127.0.0.1
  socks_port: 1080
  http_port: 8080

# true captures every program on this machine, and turns the kill switch on. It needs root.
gateway:
  enabled: false

# The servers that carry tunnel traffic: turnout node add home 'vless://...'
nodes: {}

split_tunnel:
  # inclusive: only what the rules list takes the tunnel.
  # exclusive: everything takes the tunnel but what the rules list.
  mode: inclusive
  # The first rule that matches wins. Some to try:
  #   turnout st add video.example
  #   turnout st add ads.example --via block
  #   turnout st add 192.0.2.0/24 --via direct
  rules: []
"""

MAX_FILE_BYTES = 16 * 2**20

# For writing: Python's codecs that add a mark would change the byte order to this machine's.
_CODEC_AFTER_MARK = {
    "\ufeff".encode(codec): codec
    for codec in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
}
_TOO_LARGE = f"a configuration may have at most {MAX_FILE_BYTES // 2**20} MiB"


@dataclass(frozen=True, slots=True)
class Content:
    data: bytes = field(repr=False)  # decrypted
    key: Key | None = None
    stored: bytes | None = field(default=None, repr=False, compare=False)  # the file, as read


@dataclass(frozen=True, slots=True)
class Source:
    text: str = field(default=STARTER, repr=False)
    encoding: str = "utf-8"
    mark: bytes = b""
    key: Key | None = None
    stored: bytes | None = field(default=None, repr=False, compare=False)  # the file, as read

    def encode(self, path: Path) -> bytes:
        codec = _CODEC_AFTER_MARK.get(self.mark, self.encoding)
        data = self.mark + self.text.encode(codec)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError.at(path, None, _TOO_LARGE)
        return data


def read_source(path: Path) -> Source:
    content = read_content(path)
    return replace(decode_source(content.data, path), key=content.key, stored=content.stored)


def read_leniently(path: Path) -> Source:
    """For repairing a file: bytes that are not text read as U+FFFD."""
    content = read_content(path)
    source = decode_source(content.data, path, errors="replace")
    return replace(source, key=content.key, stored=content.stored)


def read_content(path: Path) -> Content:
    """A missing file reads as the starter, unless an encrypted one stood there."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + OVERHEAD + 1)
    except FileNotFoundError:
        _refuse_if_it_was_encrypted(path, "is gone")
        return Content(STARTER.encode())
    except OSError as error:
        raise ConfigError.at(path, None, f"cannot be read: {error.strerror}") from None
    if is_sealed(data):
        try:
            key = keychain.unlock(header_of(data), path)
            return Content(key.open(data), key, data)
        except SealError as error:
            raise ConfigError.at(path, None, str(error)) from None
    _refuse_if_it_was_encrypted(path, "is damaged or was replaced")
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError.at(path, None, _TOO_LARGE)
    return Content(data, stored=data)


def decode_source(data: bytes, path: Path, errors: str = "strict") -> Source:
    encoding = json.detect_encoding(data)
    try:
        return Source(decode_text(data, errors), encoding, data[: len("".encode(encoding))])
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        cause = f"this is not {error.encoding.upper()} text: save the file as UTF-8"
        raise ConfigError.at(path, line, cause) from None


def write_source(path: Path, source: Source, *, overwrite: bool = False) -> None:
    content = Content(source.encode(path), source.key, source.stored)
    write_content(path, content, overwrite=overwrite)


def write_content(path: Path, content: Content, *, overwrite: bool = False) -> None:
    """Replaces the file. Without `overwrite`, raises `StaleRevision` unless it is as it was read.

    The order never leaves the witness beside a plain file.
    """
    if len(content.data) > MAX_FILE_BYTES:
        raise ConfigError.at(path, None, _TOO_LARGE)
    key, stored = content.key, content.stored
    data = key.seal(content.data) if key else content.data
    if key is None:
        witness_of(path).unlink(missing_ok=True)
    try:
        if overwrite:
            write_atomically(path, data)
        else:
            write_unless_changed(path, data, stored)
    except FileChanged as change:
        if key is None and stored and is_sealed(stored):
            write_atomically(witness_of(path), header_of(stored).encode())
        raise StaleRevision(f"{path} {change}; the edit was not saved") from None
    if key is not None:
        write_atomically(witness_of(path), key.header.encode())


def _refuse_if_it_was_encrypted(path: Path, what: str) -> None:
    if os.path.exists(witness := witness_of(path)):
        cause = (
            f"the encrypted file {what}: `turnout restore` a backup, or delete {witness} to go on "
            "without encryption"
        )
        raise ConfigError.at(path, None, cause)
