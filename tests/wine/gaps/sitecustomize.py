"""Gives psutil a process's program by another call, since Wine 8 refuses the one that it makes."""

import ctypes
from ctypes import wintypes

from psutil import _psutil_windows

QUERY_LIMITED_INFORMATION = 0x1000
kernel32 = ctypes.WinDLL("kernel32")
kernel32.OpenProcess.restype = wintypes.HANDLE


def program_of(pid):
    process = wintypes.HANDLE(kernel32.OpenProcess(QUERY_LIMITED_INFORMATION, False, pid))
    path = ctypes.create_unicode_buffer(4096)
    size = wintypes.DWORD(len(path))
    try:
        if not kernel32.QueryFullProcessImageNameW(process, 0, path, ctypes.byref(size)):
            raise ProcessLookupError(pid)
        return path.value
    finally:
        kernel32.CloseHandle(process)


_psutil_windows.proc_exe = program_of
