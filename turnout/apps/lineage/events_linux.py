"""Reports every fork, exec and exit, from perf's side-band records.

Unlike the proc connector they reach any network namespace, and they name the executable, so a
launcher is known even if it is gone before we wake.

The full paths of `#!` scripts come from fanotify, which takes CAP_SYS_ADMIN. Without it, a script
that is gone before /proc can be read leaves only its short name.
"""

import asyncio
import ctypes
import errno
import mmap
import os
import re
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter

from turnout.apps.process_linux import DELETED, read_text
from turnout.apps.process_model import (
    Event,
    Executed,
    Exited,
    Forked,
    Loaded,
    Lost,
    Program,
    Renamed,
    shorten,
)

MAX_PROCESSES = 4096
MAX_FILES_EACH = 32
MAX_READS = 256

_FANOTIFY_CLOSE_ON_EXEC, _NONBLOCK, _ADD, _FILESYSTEM, _OPEN_EXEC, _CWD = (
    1,
    2,
    1,
    0x100,
    0x1000,
    -100,
)
_EVENT = struct.Struct("=16xii")
_EVENTS_PER_READ = 64  # each comes with an open descriptor
_LOCAL = re.compile(r"ext[234]|xfs|btrfs|f2fs|zfs|bcachefs|tmpfs|overlay|squashfs|erofs|ntfs3?")
_LOADER = re.compile(r".*/ld(64)?[-.][^/]*")

MAX_PASSES = 8
MAX_LOADING = 4096

_SYSCALLS = {
    "x86_64": 298,
    "aarch64": 241,
    "riscv64": 241,
    "loongarch64": 241,
    "ppc64le": 319,
    "i686": 336,
    "armv7l": 364,
    "armv6l": 364,
    "s390x": 331,
}
_SOFTWARE, _DUMMY, _SAMPLE_TIME, _CLOSE_ON_EXEC, _MONOTONIC = 1, 9, 4, 8, 1
# mmap, comm, task, watermark, sample_id_all, mmap2, comm_exec, use_clockid
_FLAGS = sum(1 << bit for bit in (8, 9, 13, 14, 18, 23, 24, 25))
_ATTRIBUTES = struct.Struct("=IIQQQQQI40xi")
_LOST, _COMM, _EXIT, _FORK, _MMAP2 = 2, 3, 4, 7, 10
_COMM_EXEC = 1 << 13
_HEAD, _TAIL = 128, 129  # in 64-bit words of the first page
_HEADER = struct.Struct("=IHH")
_IDS = struct.Struct("=II")
_TASK = struct.Struct("=III")
_NUMBER = struct.Struct("=Q")
_INODE_AT, _FILE_AT = 40, 64
_LARGEST_RECORD = 4096 + 128


class ExecutedFiles:
    def __init__(self) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = libc.fanotify_init(
            _FANOTIFY_CLOSE_ON_EXEC | _NONBLOCK, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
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


_Record = tuple[int, int, int, bytes]  # time, type, flags, body


class _Reserved:
    """Sources that were opened while the process still had the right to. They stay open."""

    events: list[int] | None = None
    files: ExecutedFiles | None = None
    is_in_use = False


def reserve() -> None:
    with suppress(OSError):
        _Reserved.events = _open_events()
        _Reserved.files = ExecutedFiles()


def tend_reserved(loop: asyncio.AbstractEventLoop) -> None:
    """A report that nobody reads would keep its file system from being unmounted."""
    if files := _Reserved.files:
        loop.add_reader(files.descriptor, lambda: files.collect(keep=_Reserved.is_in_use))


def _open_events() -> list[int]:
    """One for each processor. It records nothing until it is mapped."""
    number = _SYSCALLS.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, "perf events are not supported on this processor")
    attributes = _ATTRIBUTES.pack(
        _SOFTWARE, _ATTRIBUTES.size, _DUMMY, 0, _SAMPLE_TIME, 0, _FLAGS, 1, _MONOTONIC
    )
    descriptors: list[int] = []
    for cpu in range(os.sysconf("SC_NPROCESSORS_CONF")):
        descriptor = ctypes.CDLL(None, use_errno=True).syscall(
            ctypes.c_long(number),
            ctypes.create_string_buffer(attributes),
            *map(ctypes.c_long, (-1, cpu, -1, _CLOSE_ON_EXEC)),
        )
        if descriptor >= 0:
            descriptors.append(descriptor)
        elif (code := ctypes.get_errno()) != errno.ENODEV:  # an offline processor
            for each in descriptors:
                os.close(each)
            raise OSError(code, os.strerror(code))
    return descriptors


class _Ring:
    def __init__(self, event: int, size: int) -> None:
        self.descriptor = os.dup(event)
        try:
            self._memory = mmap.mmap(self.descriptor, mmap.PAGESIZE + size)
        except OSError:
            os.close(self.descriptor)
            raise
        self._size = size
        self._words = memoryview(self._memory).cast("Q")

    def has_records(self) -> bool:
        return self._words[_HEAD] != self._words[_TAIL]

    def take(self) -> Iterator[_Record]:
        head, tail = self._words[_HEAD], self._words[_TAIL]
        start = mmap.PAGESIZE + tail % self._size
        data = self._memory[start : start + head - tail]
        data += self._memory[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(data)]
        self._words[_TAIL] = head
        at = time = 0
        while at + _HEADER.size <= len(data):
            kind, flags, size = _HEADER.unpack_from(data, at)
            if size < _HEADER.size + _NUMBER.size or at + size > len(data):
                break
            at += size
            time = _NUMBER.unpack_from(data, at - _NUMBER.size)[0]
            yield time, kind, flags, data[at - size + _HEADER.size : at - _NUMBER.size]
        # The kernel reports a loss only with this processor's next record, which may be late.
        if at < len(data) or len(data) > self._size - _LARGEST_RECORD:
            yield time, _LOST, 0, b""

    def close(self) -> None:
        self._words.release()
        self._memory.close()
        os.close(self.descriptor)


class PerfEvents:
    def __init__(self) -> None:
        self._rings: list[_Ring] = []
        self._files: ExecutedFiles | None = None
        self._loading: dict[int, str] = {}  # short names, between an exec and its first mapping
        events = _Reserved.events or _open_events()
        size = (512 if len(events) <= 4 else 128 if len(events) <= 32 else 64) * 1024
        try:
            for event in events:
                self._rings.append(_Ring(event, size))
        except OSError:
            self.close()
            raise
        finally:
            for event in () if _Reserved.events else events:
                os.close(event)
        _Reserved.is_in_use = True
        with suppress(OSError):
            self._files = _Reserved.files or ExecutedFiles()

    def descriptors(self) -> list[int]:
        return [ring.descriptor for ring in self._rings]

    def drain(self) -> Sequence[Event]:
        records: list[_Record] = []
        # Until all are empty at once, so that no exec is taken without the fork before it.
        for _ in range(MAX_PASSES):
            ready = [ring for ring in self._rings if ring.has_records()]
            if not ready:
                break
            for ring in ready:
                records += ring.take()
        if not records:
            return ()
        if self._files:
            self._files.collect()
        records.sort(key=itemgetter(0))
        return [event for record in records if (event := self._event(*record[1:])) is not None]

    def _event(self, kind: int, flags: int, body: bytes) -> Event | None:
        if kind == _LOST:
            self._loading.clear()
            return Lost()
        if kind in (_FORK, _EXIT):
            pid, parent, thread = _TASK.unpack_from(body)
            if pid != thread or not pid:  # 0 is outside our pid namespace
                return None
            self._loading.pop(pid, None)
            return Forked(pid, parent) if kind == _FORK else Exited(pid)
        pid, thread = _IDS.unpack_from(body)
        if kind == _COMM and pid == thread and pid:
            if not flags & _COMM_EXEC:
                return Renamed(pid)
            if len(self._loading) < MAX_LOADING:
                self._loading[pid] = _text(body[_IDS.size :])
            return Executed(pid)
        if kind == _MMAP2 and pid in self._loading:
            path = _text(body[_FILE_AT:]).removesuffix(DELETED)
            if path.startswith("/") and not path.startswith("//"):  # not an executable stack
                return Loaded(pid, self._program(pid, path, *_NUMBER.unpack_from(body, _INODE_AT)))
        return None

    def _program(self, pid: int, executable: str, inode: int) -> Program:
        short_name = self._loading.pop(pid)
        scripts = self._files.scripts(pid, executable) if self._files else []
        files = [*scripts, (executable, inode)]
        names = [os.path.basename(path) for path, _ in files]
        return Program(
            name=names[0],
            path=files[0][0],
            executable=executable,
            names=frozenset(names),
            paths=frozenset(path for path, number in files if _is_hosts(path, number)),
            short_name="" if short_name in map(shorten, names) else short_name,
        )

    def close(self) -> None:
        for ring in self._rings:
            ring.close()
        _Reserved.is_in_use = False
        if self._files and self._files is not _Reserved.files:
            self._files.close()


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])


def _is_hosts(path: str, inode: int) -> bool:
    for root in ("", "/proc/1/root"):
        with suppress(OSError):
            if os.stat(root + path).st_ino == inode:
                return True
    return False
