"""The calling thread's capability sets. Threads and children that it starts later inherit them."""

import ctypes
import os
from enum import IntFlag
from itertools import count

_VERSION = 0x20080522
_KEEP_CAPS, _BOUNDING_READ, _BOUNDING_DROP, _NO_NEW_PRIVS, _AMBIENT = 8, 23, 24, 38, 47
_RAISE = 2
_libc = ctypes.CDLL(None, use_errno=True)


class Cap(IntFlag):
    CHOWN = 1 << 0
    DAC_OVERRIDE = 1 << 1
    DAC_READ_SEARCH = 1 << 2
    FOWNER = 1 << 3
    KILL = 1 << 5
    SETGID = 1 << 6
    SETUID = 1 << 7
    SETPCAP = 1 << 8
    NET_BIND_SERVICE = 1 << 10
    NET_ADMIN = 1 << 12
    NET_RAW = 1 << 13
    SYS_PTRACE = 1 << 19


NONE = Cap(0)
# To start a child as another user, and still be able to end it.
PARENTING = Cap.SETUID | Cap.SETGID | Cap.KILL


def held() -> Cap:
    """The permitted set."""
    sets = (ctypes.c_uint32 * 6)()
    _check(_libc.capget((ctypes.c_uint32 * 2)(_VERSION, 0), sets))
    return Cap(sets[1] | sets[4] << 32)


def effective_of(process: int | str = "self") -> Cap:
    """Of a process's main thread. Raises `OSError` if it has gone."""
    with open(f"/proc/{process}/status", "rb") as status:
        return Cap(int(status.read().partition(b"\nCapEff:")[2].split()[0], 16))


def reading() -> Cap:
    """What reads any file. Containers often have only the stronger of the two."""
    return Cap.DAC_READ_SEARCH if Cap.DAC_READ_SEARCH in held() else Cap.DAC_OVERRIDE


def assign(permitted: Cap, effective: Cap, passed_on: Cap = NONE) -> None:
    """`passed_on` is inheritable and ambient: what a user other than root keeps through exec."""
    sets = [int(each) for each in (effective, permitted, passed_on)]
    words = [each >> shift & 0xFFFFFFFF for shift in (0, 32) for each in sets]
    _check(_libc.capset((ctypes.c_uint32 * 2)(_VERSION, 0), (ctypes.c_uint32 * 6)(*words)))
    for bit in range(passed_on.bit_length()):
        if passed_on >> bit & 1:
            _check(_prctl(_AMBIENT, _RAISE, bit))


def bound(kept: Cap) -> None:
    """No later exec gains anything, even where the bounding set cannot be narrowed."""
    _check(_prctl(_NO_NEW_PRIVS, 1))
    if Cap.SETPCAP in (permitted := held()):
        assign(permitted, permitted)
        for bit in count():
            if _prctl(_BOUNDING_READ, bit) < 0:  # past this kernel's last
                break
            if not kept >> bit & 1:
                _check(_prctl(_BOUNDING_DROP, bit))


def keep_through_change_of_user() -> None:
    _check(_prctl(_KEEP_CAPS, 1))


def _prctl(option: int, first: int, second: int = 0) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
