"""The full paths of `#!` scripts as they start, from fanotify. Opening it takes CAP_SYS_ADMIN.

Without it, a script that is gone before /proc can be read leaves only its short name.
"""

import ctypes
import os
import re
import struct
from collections import deque
from contextlib import suppress

from turnout.apps.process_linux import DELETED, read_text

MAX_PROCESSES = 4096
MAX_FILES_EACH = 32
MAX_READS = 256

_CLOSE_ON_EXEC, _NONBLOCK, _ADD, _FILESYSTEM, _OPEN_EXEC, _CWD = 1, 2, 1, 0x100, 0x1000, -100
_EVENT = struct.Struct("=16xii")
_EVENTS_PER_READ = 64  # each comes with an open descriptor
_LOCAL = re.compile(r"ext[234]|xfs|btrfs|f2fs|zfs|bcachefs|tmpfs|overlay|squashfs|erofs|ntfs3?")
_LOADER = re.compile(r".*/ld(64)?[-.][^/]*")


class ExecutedFiles:
    def __init__(self) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = libc.fanotify_init(
            _CLOSE_ON_EXEC | _NONBLOCK, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
        )
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._opened: dict[int, deque[tuple[str, int]]] = {}
        points = {b"/"}
        for line in read_text("/proc/self/mounts").splitlines():
            fields = line.split(" ")
            if len(fields) > 2 and _LOCAL.fullmatch(fields[2]):
                points.add(os.fsencode(fields[1].replace("\\040", " ")))
        for point in points:
            mask = ctypes.c_uint64(_OPEN_EXEC)
            libc.fanotify_mark(self.descriptor, _ADD | _FILESYSTEM, mask, _CWD, point)

    def collect(self, keep: bool = True) -> None:
        if not keep:
            self._opened.clear()
        for _ in range(MAX_READS):
            try:
                data = os.read(self.descriptor, _EVENT.size * _EVENTS_PER_READ)
            except OSError:
                return
            for descriptor, pid in _EVENT.iter_unpack(data):
                if descriptor >= 0:
                    if keep:
                        with suppress(OSError):
                            self._note(pid, descriptor)
                    os.close(descriptor)

    def _note(self, pid: int, descriptor: int) -> None:
        path = os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(DELETED)
        if _LOADER.fullmatch(path):
            return
        # Inode 0 marks a binary, which only separates one exec's scripts from the next's.
        inode = os.fstat(descriptor).st_ino if os.pread(descriptor, 2, 0) == b"#!" else 0
        self._opened.setdefault(pid, deque(maxlen=MAX_FILES_EACH)).append((path, inode))
        if len(self._opened) > MAX_PROCESSES:
            del self._opened[next(iter(self._opened))]

    def scripts(self, pid: int, executable: str) -> list[tuple[str, int]]:
        """Paths and inodes of the scripts that led this process to the executable."""
        opened = self._opened.get(pid)
        found: list[tuple[str, int]] = []
        if not opened or (executable, 0) not in opened:
            return found
        while (file := opened.popleft()) != (executable, 0):
            found = [*found, file] if file[1] else []
        if not opened:
            del self._opened[pid]
        return found

    def close(self) -> None:
        os.close(self.descriptor)
