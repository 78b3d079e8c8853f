"""Lets one thread of a root process reach only the files that a given user can."""

import codecs
import ctypes
import errno
from collections.abc import Iterator
from contextlib import contextmanager

_NO_GROUP = 65534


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
