"""A lock between processes, held on the folder: the file in it is replaced by every edit."""

import fcntl
import os
from pathlib import Path


def try_lock(folder: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None while another has it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor
