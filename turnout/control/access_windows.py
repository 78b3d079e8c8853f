"""Private folders on Windows, where a file's mode means nothing."""

import ctypes
import sys
from pathlib import Path

assert sys.platform == "win32"

# Inherits nothing; full access for the owner and the system, passed on to new files.
_OWNER_ONLY = "D:P(A;OICI;FA;;;OW)(A;OICI;FA;;;SY)"
_SDDL_REVISION = 1
_DACL_SECURITY_INFORMATION = 4


def keep_to_owner(folder: Path) -> None:
    security = ctypes.WinDLL("advapi32", use_last_error=True)
    descriptor = ctypes.c_void_p()
    if not security.ConvertStringSecurityDescriptorToSecurityDescriptorW(
        _OWNER_ONLY, _SDDL_REVISION, ctypes.byref(descriptor), None
    ):
        raise ctypes.WinError(ctypes.get_last_error())
    try:
        if not security.SetFileSecurityW(str(folder), _DACL_SECURITY_INFORMATION, descriptor):
            raise ctypes.WinError(ctypes.get_last_error())
    finally:
        ctypes.WinDLL("kernel32").LocalFree(descriptor)
