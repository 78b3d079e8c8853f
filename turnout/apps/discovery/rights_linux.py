"""Keeps a root process to the files that a given user can reach.

`file_rights_of` takes that user's id for one thread. `read_as` checks each step of a path itself,
so it needs no right to change ids.
"""

import codecs
import ctypes
import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager

assert sys.platform == "linux"

_NO_GROUP = 65534

MAX_LINKS = 16

_STEP = os.O_PATH | os.O_NOFOLLOW  # which opens no device and waits on no pipe
_READ, _SEARCH = 4, 1
_ACL = "system.posix_acl_access"


@contextmanager
def file_rights_of(uid: int) -> Iterator[None]:
    """Raises PermissionError rather than go on with root's rights."""
    for encoding in ("cp1252", "utf-16-le"):
        codecs.lookup(encoding)  # loaded now, as Python's own files may be closed to that user
    # Unlike seteuid, these two leave the other threads alone.
    libc = ctypes.CDLL(None)
    group = libc.setfsgid(_NO_GROUP)
    user = libc.setfsuid(uid)
    try:
        # Neither call reports a failure, but each returns the id in force.
        if (libc.setfsuid(-1) & 0xFFFFFFFF, libc.setfsgid(-1)) != (uid, _NO_GROUP):
            raise PermissionError(errno.EPERM, "it takes CAP_SETUID and CAP_SETGID")
        yield
    finally:
        libc.setfsuid(user)
        libc.setfsgid(group)


def read_as(uid: int | None, path: str, limit: int, wanted: int) -> bytes | None:
    """The first `wanted` bytes of a regular file of at most `limit`. None is this process's user.

    Each step of the path is judged by its descriptor, so nothing can be swapped meanwhile.
    Links are followed as text, which takes the magic from those in /proc.
    """
    held = os.open("/", _STEP)
    steps, links = path.split("/")[::-1], 0
    try:
        while steps:
            if not (name := steps.pop()):
                continue
            if not _may(uid, held, _SEARCH):
                return None
            found = os.open(name, _STEP, dir_fd=held)
            if not stat.S_ISLNK(os.fstat(found).st_mode):
                held = _in_place_of(held, found)
                continue
            os.close(found)
            if (links := links + 1) > MAX_LINKS:
                return None
            target = os.readlink(name, dir_fd=held)
            steps += target.split("/")[::-1]
            if target.startswith("/"):
                held = _in_place_of(held, os.open("/", _STEP))
        status = os.fstat(held)
        # The files of /proc, some of which block or are used up by a read, claim to be empty.
        if not (stat.S_ISREG(status.st_mode) and 0 < status.st_size <= limit):
            return None
        if not _may(uid, held, _READ):
            return None
        with open(os.open(_alias(held), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(wanted)
    except (OSError, ValueError):
        return None
    finally:
        os.close(held)


def _may(uid: int | None, descriptor: int, right: int) -> bool:
    """Rights that come only from a group or an access list do not count."""
    if uid in (None, 0, os.geteuid()):
        return True
    status = os.fstat(descriptor)
    if status.st_uid == uid:
        return bool(status.st_mode >> 6 & right)
    return bool(status.st_mode >> 3 & status.st_mode & right) and not _has_acl(descriptor)


def _has_acl(descriptor: int) -> bool:
    try:
        return bool(os.getxattr(_alias(descriptor), _ACL))
    except OSError:
        return False


def _alias(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _in_place_of(old: int, new: int) -> int:
    os.close(old)
    return new
