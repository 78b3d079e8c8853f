"""Lets one thread of a root process reach only the files that a given user can."""

import codecs
import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_NO_GROUP = 65534


@contextmanager
def file_rights_of(uid: int) -> Iterator[None]:
    for encoding in ("cp1252", "utf-16-le"):
        codecs.lookup(encoding)  # loaded now, as Python's own files may be closed to that user
    # Unlike seteuid, these two leave the other threads alone.
    libc = ctypes.CDLL(None)
    group = libc.setfsgid(_NO_GROUP)
    user = libc.setfsuid(uid)
    try:
        yield
    finally:
        libc.setfsuid(user)
        libc.setfsgid(group)
