"""The sysctl and libproc calls behind owners on macOS."""

import ctypes
import errno
import os
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from turnout.apps.records_darwin import BSD_INFO_BYTES, FOLDERS_BYTES
from turnout.core.facts import Transport

MAX_ATTEMPTS = 4
MAX_REPLY_BYTES = 64 << 20

_CTL_KERN, _KERN_PROCARGS2 = 1, 49
_PROC_PIDTBSDINFO, _PROC_PIDVNODEPATHINFO = 3, 9
_PROC_PIDPATHINFO_MAXSIZE = 4096
_SPARE_PIDS = 256  # for those that start between the two calls


class Kernel:
    """What is asked about one process is empty if it is gone or hidden. Safe in any thread."""

    def __init__(self) -> None:
        self._libc = libc = ctypes.CDLL("/usr/lib/libSystem.B.dylib", use_errno=True)
        libc.sysctl.argtypes = (c_void_p, c_uint, c_void_p, c_void_p, c_void_p, c_size_t)
        libc.sysctlbyname.argtypes = (c_char_p, c_void_p, c_void_p, c_void_p, c_size_t)
        libc.proc_listallpids.argtypes = (c_void_p, c_int)
        libc.proc_pidinfo.argtypes = (c_int, c_int, c_uint64, c_void_p, c_int)
        libc.proc_pidpath.argtypes = (c_int, c_void_p, c_uint)

    def sockets(self, transport: Transport) -> bytes:
        name = f"net.inet.{transport}.pcblist_n".encode()
        return _fetch(lambda reply, size: self._libc.sysctlbyname(name, reply, size, None, 0))

    def pids(self) -> list[int]:
        pids = (c_int * (self._libc.proc_listallpids(None, 0) + _SPARE_PIDS))()
        count = self._libc.proc_listallpids(pids, ctypes.sizeof(pids))
        return [pid for pid in pids[:count] if pid > 0]

    def process(self, pid: int) -> bytes:
        return self._info(pid, _PROC_PIDTBSDINFO, BSD_INFO_BYTES)

    def folders(self, pid: int) -> bytes:
        return self._info(pid, _PROC_PIDVNODEPATHINFO, FOLDERS_BYTES)

    def executable(self, pid: int) -> str:
        path = ctypes.create_string_buffer(_PROC_PIDPATHINFO_MAXSIZE)
        return os.fsdecode(path.value) if self._libc.proc_pidpath(pid, path, len(path)) else ""

    def arguments(self, pid: int) -> bytes:
        name = (c_int * 3)(_CTL_KERN, _KERN_PROCARGS2, pid)
        try:
            return _fetch(lambda reply, size: self._libc.sysctl(name, 3, reply, size, None, 0))
        except OSError:
            return b""

    def _info(self, pid: int, flavour: int, size: int) -> bytes:
        record = ctypes.create_string_buffer(size)
        return record.raw if self._libc.proc_pidinfo(pid, flavour, 0, record, size) == size else b""


def _fetch(sysctl: Callable[[object, object], int]) -> bytes:
    """Asks for the size and then the value, which may have outgrown it meanwhile."""
    for _ in range(MAX_ATTEMPTS):
        size = c_size_t()
        if sysctl(None, ctypes.byref(size)):
            break
        size.value = min(size.value, MAX_REPLY_BYTES)
        reply = ctypes.create_string_buffer(size.value)
        if not sysctl(reply, ctypes.byref(size)):
            return ctypes.string_at(reply, size.value)
        if ctypes.get_errno() != errno.ENOMEM:
            break
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
