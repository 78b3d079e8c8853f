"""How many descriptors macOS gives a process."""

import ctypes

OPEN_MAX = 10240  # from sys/syslimits.h


def most_descriptors() -> int:
    """The kernel stops at this number, even though it accepts and reports a higher limit."""
    value = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    failed = ctypes.CDLL(None).sysctlbyname(
        b"kern.maxfilesperproc", ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return OPEN_MAX if failed else value.value
