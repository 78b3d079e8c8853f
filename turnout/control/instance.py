"""One daemon for each state folder."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from turnout.core.errors import AS_ROOT, Failure
from turnout.storage.files import make_folder

if sys.platform == "win32":
    from turnout.storage.lock_windows import try_lock
else:
    from turnout.storage.lock_posix import try_lock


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
        raise Failure(f"another Turnout is running with the state folder {state}")
    try:
        with contextlib.suppress(OSError):  # a full disk is no reason not to run
            (folder / "pid").unlink(missing_ok=True)
            with (folder / "pid").open("x") as file:
                file.write(str(os.getpid()))
        yield
    finally:
        os.close(lock)


def running_pid(state: Path) -> int | None:
    folder = state / "instance"
    try:
        if (lock := try_lock(folder)) is not None:
            os.close(lock)
            return None
        pid = int((folder / "pid").read_text())
    except PermissionError:
        raise Failure(f"{state} is another user's. Run it {AS_ROOT}") from None
    except (OSError, ValueError):
        return None
    return pid if pid > 1 else None
