"""One daemon for each state folder."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from turnout.config.files import make_folder
from turnout.core.errors import Failure

if sys.platform == "win32":
    from turnout.config.lock_windows import try_lock
else:
    from turnout.config.lock_posix import try_lock


class AlreadyRunning(Failure):
    pass


@contextlib.contextmanager
def sole_instance(state: Path) -> Iterator[None]:
    # A folder of its own, since the state folder may be the one that config edits lock.
    folder = state / "instance"
    try:
        make_folder(folder)
        lock = try_lock(folder)
    except OSError as error:
        raise Failure(f"cannot use the state folder {state}: {error.strerror}") from None
    if lock is None:
        raise AlreadyRunning(f"another Turnout is running with the state folder {state}")
    try:
        yield
    finally:
        os.close(lock)
