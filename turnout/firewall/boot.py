"""What the kill switch lets through from boot until the daemon runs. It holds no secrets."""

from pathlib import Path

import msgspec

from turnout.config.files import write_atomically
from turnout.core.errors import Failure
from turnout.firewall.policy import Guests, Policy, Range

VERSION = 1
FILE_NAME = "boot-policy.json"


class _Record(msgspec.Struct):
    version: int
    guests: Guests
    private: tuple[Range, ...]


def save_boot_policy(state: Path, policy: Policy | None) -> None:
    """Writes only what has changed. None, or a policy with no kill switch, removes the file."""
    path = state / FILE_NAME
    try:
        if policy is None or not policy.kill_switch:
            path.unlink(missing_ok=True)
            return
        data = msgspec.json.encode(_Record(VERSION, policy.guests, policy.private))
        if not path.exists() or path.read_bytes() != data:
            write_atomically(path, data)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None


def load_boot_policy(state: Path) -> Policy | None:
    """None when none was saved."""
    path = state / FILE_NAME
    try:
        record = msgspec.json.decode(path.read_bytes(), type=_Record)
        if record.version != VERSION:
            raise ValueError(f"version {record.version} is not {VERSION}")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise Failure(f"{path} cannot be read: {error}") from None
    return Policy(kill_switch=True, guests=record.guests, private=record.private)
