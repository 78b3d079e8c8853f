"""Asks macOS about sockets, processes and users, through sysctl and libproc.

Only `Kernel` makes calls. The functions above it parse the records, whose layouts are xnu's:
netinet/in_pcb.h and sys/socketvar.h, which pack to four bytes, and sys/proc_info.h.
"""

import ctypes
import errno
import os
import pwd
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

from turnout.apps.process_model import Events, Program, Socket, Status, script_in, shorten
from turnout.core.addresses import Endpoint, unpack
from turnout.core.facts import Transport

MAX_ARGUMENTS = 64
MAX_PATH_LENGTH = 1024

_GENERATION_BYTES = 24  # xinpgen, which opens and closes the table
_HEADER = struct.Struct("<II")  # every record's length and kind
_XSO_SOCKET, _XSO_INPCB = 0x1, 0x10
_INPCB = struct.Struct(">16xHH24xB3x16s16s")  # fport, lport, vflag, faddr, laddr
_SOCKET = struct.Struct("<64xIii")  # so_uid, so_last_pid, so_e_pid
_INP_IPV4, _INP_IPV6 = 1, 2
_BSD_INFO = struct.Struct("<4xI8xII76xI16xQQ")  # status, ppid, uid, pgid, start time
_SZOMB = 5
_FOLDER_AT = 152  # pvi_cdir.vip_path

BSD_INFO_BYTES = _BSD_INFO.size
FOLDERS_BYTES = 2 * (_FOLDER_AT + MAX_PATH_LENGTH)

MAX_ATTEMPTS = 4
MAX_REPLY_BYTES = 64 << 20

_CTL_KERN, _KERN_PROCARGS2 = 1, 49
_PROC_PIDTBSDINFO, _PROC_PIDVNODEPATHINFO = 3, 9
_PROC_PIDPATHINFO_MAXSIZE = 4096
_SPARE_PIDS = 256  # for those that start between the two calls


class Holder(NamedTuple):
    uid: int
    pid: int  # the last to use the socket
    delegator: int  # the process that it was opened for, or 0


class ProcessInfo(NamedTuple):
    parent: int
    uid: int
    group: int
    started: int  # microseconds


def holder_in(
    table: bytes, transport: Transport, local: Endpoint, remote: Endpoint | None
) -> Holder | None:
    """From a `pcblist_n` table. None if no socket fits, or those that fit best disagree."""
    by_fit: dict[tuple[bool, bool], set[Holder]] = {}
    is_ipv6 = ":" in local[0]
    for inpcb, holder in _sockets_on(table, local[1]):
        far_port, _, families, far, near = _INPCB.unpack_from(inpcb)
        if not families & (_INP_IPV6 if is_ipv6 else _INP_IPV4):
            continue
        address = _address(near, is_ipv6)
        is_bound, is_connected = address == local[0], far_port != 0
        if not is_bound and address not in ("0.0.0.0", "::"):
            continue
        if transport == "tcp" and not is_connected:  # a listener sends nothing
            continue
        if remote and is_connected and (_address(far, is_ipv6), far_port) != remote:
            continue
        by_fit.setdefault((is_connected and remote is not None, is_bound), set()).add(holder)
    best = by_fit[max(by_fit)] if by_fit else set()
    return best.pop() if len(best) == 1 else None


def _sockets_on(table: bytes, port: int) -> Iterator[tuple[bytes, Holder]]:
    """Goes by each record's own length, since releases have added fields."""
    at, inpcb = _GENERATION_BYTES, None
    while len(table) - at > _GENERATION_BYTES:
        length, kind = _HEADER.unpack_from(table, at)
        needed = _INPCB if kind == _XSO_INPCB else _SOCKET if kind == _XSO_SOCKET else _HEADER
        if not needed.size <= length <= len(table) - at:
            raise OSError(errno.EBADMSG, "the kernel's table of sockets has an unknown layout")
        if kind == _XSO_INPCB:
            inpcb = table[at : at + length] if _INPCB.unpack_from(table, at)[1] == port else None
        elif kind == _XSO_SOCKET and inpcb:
            holder = Holder(*_SOCKET.unpack_from(table, at))
            if holder.pid > 0:  # else the record is blank, and its uid is not root's
                yield inpcb, holder
            inpcb = None
        at += (length + 7) & ~7


def _address(field: bytes, is_ipv6: bool) -> str:
    if not is_ipv6:
        return unpack(field[12:])
    if field.startswith(b"\xfe\x80"):  # the kernel keeps the link's index in the next two bytes
        field = field[:2] + bytes(2) + field[4:]
    return unpack(field)


def process_in(record: bytes) -> ProcessInfo | None:
    """From `proc_bsdinfo`. None if the process has ended."""
    if len(record) < _BSD_INFO.size:
        return None
    state, parent, uid, group, seconds, microseconds = _BSD_INFO.unpack_from(record)
    if state == _SZOMB:
        return None
    return ProcessInfo(parent, uid, group, seconds * 10**6 + microseconds)


def folder_in(record: bytes) -> str:
    """The working folder, from `proc_vnodepathinfo`."""
    return os.fsdecode(record[_FOLDER_AT : _FOLDER_AT + MAX_PATH_LENGTH].partition(b"\0")[0])


def arguments_in(record: bytes) -> list[str]:
    """KERN_PROCARGS2 has a count, the executable, padding, the arguments and the environment."""
    count = min(int.from_bytes(record[:4], "little"), MAX_ARGUMENTS)
    words = record[4:].partition(b"\0")[2].lstrip(b"\0").split(b"\0", count)
    return [os.fsdecode(word[:MAX_PATH_LENGTH]) for word in words[:-1]]


def program_of(executable: str, arguments: Sequence[str], folder: str) -> Program:
    """Whatever lies inside a bundle is also known by the outermost one."""
    name, path = os.path.basename(executable), executable
    names, paths = {name}, {path}
    head, is_bundled, _ = executable.partition(".app/")
    if is_bundled:
        name = os.path.basename(head)
        names |= {name, f"{name}.app"}
        paths.add(f"{head}.app")
    interpreter = os.path.basename(executable).lower()  # a framework's is called `Python`
    if script := script_in(arguments, interpreter, shorten(interpreter)):
        name = os.path.basename(script)
        names.add(name)
        if os.path.isabs(located := os.path.join(folder, script)):
            path = os.path.normpath(located)
            paths.add(path)
    return Program(name, path, executable, frozenset(names), frozenset(paths))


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


class DarwinSystem:
    """The kernel's table names each socket's process, so a `Socket`'s inode is that pid."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._resolver_uid = self.uid_of("_mdnsresponder")

    def socket(
        self, transport: Transport, local: Endpoint, remote: Endpoint | None
    ) -> Socket | None:
        holder = holder_in(self._kernel.sockets(transport), transport, local, remote)
        if holder is None:
            return None
        # The resolver asks for one app, but then gives the answer to all.
        if holder.delegator <= 0 or holder.uid == self._resolver_uid:
            return Socket(holder.pid, holder.uid)
        delegator = process_in(self._kernel.process(holder.delegator))
        return Socket(holder.delegator, delegator.uid if delegator else holder.uid)

    def socket_at(self, transport: Transport, local: Endpoint) -> Socket | None:
        return self.socket(transport, local, None)

    def ping_socket(self, is_ipv6: bool, identifier: int) -> Socket | None:
        """A ping's identifier is the program's own choice, and no table has it."""
        return None

    def likely_holder(self, inode: int) -> int | None:
        return inode

    def holders(self, inodes: Collection[int]) -> dict[int, tuple[int, int]]:
        """A search could find no more than `likely_holder` did."""
        return {}

    def remember_holder(self, pid: int, descriptor: int) -> None:
        """Every look-up names the holder afresh."""

    def pids(self) -> list[int]:
        return self._kernel.pids()

    def status(self, pid: int) -> Status | None:
        if pid <= 0 or not (found := process_in(self._kernel.process(pid))):
            return None
        try:
            session = os.getsid(pid)
        except OSError:
            return None
        layout = self._kernel.executable(pid)
        return Status(found.parent, found.group, session, found.started, layout)

    def program(self, pid: int) -> Program | None:
        if not (executable := self._kernel.executable(pid)):
            return None
        arguments = arguments_in(self._kernel.arguments(pid))
        folder = folder_in(self._kernel.folders(pid))
        return program_of(executable, arguments, folder)

    def events(self) -> Events:
        raise OSError(errno.ENOTSUP, "macOS announces them only to programs that Apple entitles")

    def uid_of(self, user: str) -> int | None:
        try:
            return pwd.getpwnam(user).pw_uid
        except KeyError:
            return None

    def active_uids(self) -> set[int]:
        processes = (process_in(self._kernel.process(pid)) for pid in self.pids())
        return {process.uid for process in processes if process}

    def close(self) -> None:
        """Nothing is held open."""
