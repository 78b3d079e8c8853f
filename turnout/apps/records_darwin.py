"""Reads the records that macOS's kernel gives about sockets and processes. It makes no calls.

The layouts are xnu's: netinet/in_pcb.h and sys/socketvar.h, which pack to four bytes, and
sys/proc_info.h.
"""

import errno
import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from turnout.apps.process_arguments import script_in
from turnout.apps.process_model import Program, shorten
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
