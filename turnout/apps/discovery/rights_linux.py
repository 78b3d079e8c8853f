"""Lets one thread of a root process reach only the files that a given user can."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_NO_GROUP = 65534


@contextmanager
def file_rights_of(uid: int) -> Iterator[None]:
    # Unlike seteuid, these two leave the other threads alone.
    libc = ctypes.CDLL(None)
    group = libc.setfsgid(_NO_GROUP)
    user = libc.setfsuid(uid)
    try:
        yield
    finally:
        libc.setfsuid(user)
        libc.setfsgid(group)
