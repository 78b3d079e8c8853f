"""Tells whether a person can be at the other end of a stream."""

import sys
from typing import TextIO


def is_terminal(stream: TextIO | None) -> bool:
    """`isatty`, which on Windows holds for NUL too."""
    if stream is None or not stream.isatty():
        return False
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        handle, mode = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno())), ctypes.c_ulong()
        return bool(ctypes.WinDLL("kernel32").GetConsoleMode(handle, ctypes.byref(mode)))
    return True
