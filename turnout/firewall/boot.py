"""The kill switch while the machine boots and shuts down, when no daemon runs.

The saved policy says what may pass meanwhile. It holds no secrets.
"""

import os
import subprocess
from pathlib import Path

import msgspec

from turnout.core.errors import Failure
from turnout.firewall.policy import Guests, Policy, Range
from turnout.storage.files import write_atomically

VERSION = 1
FILE_NAME = "boot-policy.json"
SYSTEMD_FOLDER = Path("/run/systemd/system")  # exists while systemd runs the machine
ASKING_SECONDS = 60

_STAYING_UP = {"initializing", "starting", "running", "degraded"}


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


def is_shutting_down() -> bool:
    """Asks systemd, and blocks. Rescue mode counts, and so does no answer: both must not leak."""
    if not SYSTEMD_FOLDER.is_dir():
        return False
    try:
        asked = subprocess.run(
            ["systemctl", "is-system-running"],
            stdin=subprocess.DEVNULL,
            # With that variable it would report its own exit to systemd, as if it were the daemon.
            env={name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"},
            capture_output=True,
            text=True,
            timeout=ASKING_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return True
    return asked.stdout.strip() not in _STAYING_UP
