"""A lock between processes: a file that Windows deletes when its holder closes it or dies."""

import os
import sys
from pathlib import Path

assert sys.platform == "win32"


def try_lock(folder: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None while another has it."""
    try:
        return os.open(folder / ".turnout.lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
    except (FileExistsError, PermissionError):  # the latter while it is being deleted
        return None
