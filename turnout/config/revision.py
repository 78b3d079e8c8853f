"""Names one text of the configuration, without letting anyone test a guess at its secrets.

Someone in `control.users` sees the revision, and all of the text but the secrets. So the digest has
a key, which the daemon keeps in its state folder.
"""

import contextlib
import hmac
import os
from pathlib import Path

from turnout.storage.files import write_atomically
from turnout.storage.paths import state_dir

KEY_FILE = "revision.key"
KEY_BYTES = 32

_held_key = b""


def revision_of(text: str) -> str:
    """Outside the daemon there may be no key, but whoever asks has the whole text then."""
    key = _held_key or _stored_key(state_dir())
    return hmac.digest(key, text.encode(), "sha256").hex()[:16]


def hold_revision_key(state: Path) -> None:
    """For the daemon. It stores the key so that revisions outlast a restart."""
    global _held_key
    _held_key = _stored_key(state)
    if len(_held_key) != KEY_BYTES:
        _held_key = os.urandom(KEY_BYTES)
        with contextlib.suppress(OSError):  # a full disk must not keep it from starting
            write_atomically(state / KEY_FILE, _held_key)


def _stored_key(state: Path) -> bytes:
    try:
        with (state / KEY_FILE).open("rb") as file:
            return file.read(KEY_BYTES)
    except OSError:
        return b""
