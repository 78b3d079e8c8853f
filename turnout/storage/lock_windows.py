"""A lock between processes, on a file's first byte. Windows drops it when its holder ends.

The file stays, and means nothing by being there: a power cut would leave it behind.
"""

import ctypes
import os
import sys
from pathlib import Path

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_ERROR_LOCK_VIOLATION = 33
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)


def try_lock(folder: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None while another has it."""
    descriptor = os.open(folder / ".turnout.lock", os.O_CREAT | os.O_RDWR)
    if _kernel.LockFile(ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), 0, 0, 1, 0):
        return descriptor
    code = ctypes.get_last_error()
    os.close(descriptor)
    if code != _ERROR_LOCK_VIOLATION:
        raise ctypes.WinError(code)
    return None
