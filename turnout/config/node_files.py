"""wg-quick files and files of links, and the copies that the store keeps of added ones."""

import os
import re
import secrets
import stat
from pathlib import Path

from turnout.config.errors import ConfigError
from turnout.core.text import decode_text
from turnout.nodes.wireguard import MAX_FILE_BYTES, WgQuickError, WireGuard, parse_wg_quick
from turnout.storage.keys import keychain
from turnout.storage.sealing import OVERHEAD, SealError

_COPY_NAME = re.compile(r"turnout-node-[0-9a-f]{12}\.(?:conf|txt)")


def new_copy_name(is_links: bool = False) -> str:
    return copy_name(secrets.token_hex(6), is_links)


def copy_name(digits: str, is_links: bool = False) -> str:
    return f"turnout-node-{digits}.{'txt' if is_links else 'conf'}"


def is_copy(written: str) -> bool:
    return bool(_COPY_NAME.fullmatch(written))


def locate(written: str, config: Path) -> Path:
    return config.absolute().parent / os.path.expanduser(written.strip())


def read_node_file(path: Path) -> WireGuard:
    """Raises OSError if it cannot be read, and ConfigError for what it holds."""
    return parse_node_file(decode_node_file(read_secret_file(path, MAX_FILE_BYTES), path), path)


def read_secret_file(path: Path, limit: int) -> bytes:
    """Decrypted, and cut a little past `limit`. Raises OSError, or ConfigError without its key."""
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise OSError(0, "Not a regular file")
    with path.open("rb") as file:
        data = file.read(limit + OVERHEAD + 1)
    try:
        return keychain.open(data, path)
    except SealError as error:
        raise ConfigError.at(path, None, str(error)) from None


def decode_node_file(data: bytes, path: Path) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError.at(path, None, f"a node's file may have {MAX_FILE_BYTES // 1024} KiB")
    # Only comments go beyond ASCII, so a legacy code page does no harm.
    return decode_text(data, "replace")


def parse_node_file(text: str, path: Path) -> WireGuard:
    try:
        return parse_wg_quick(text)
    except WgQuickError as error:
        raise ConfigError.at(path, error.line, str(error)) from None
