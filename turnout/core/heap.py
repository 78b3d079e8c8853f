"""Keeps the daemon's memory small, and its garbage collections short."""

import asyncio
import ctypes
import gc
import sys

TRIM_SECONDS = 60.0


def settle() -> None:
    """Call once started: what exists by then is mostly modules, which need no more scanning."""
    gc.unfreeze()  # what the entry point set aside
    gc.collect()
    gc.freeze()
    _trim()
    asyncio.get_running_loop().call_later(TRIM_SECONDS, _trim_now_and_then)


def trim_soon() -> None:
    asyncio.get_running_loop().run_in_executor(None, _trim)


def _trim_now_and_then() -> None:
    """A burst of flows would otherwise keep its memory until the next reload."""
    asyncio.get_running_loop().call_later(TRIM_SECONDS, _trim_now_and_then)
    trim_soon()


def _trim() -> None:
    """Returns freed memory to the system, which glibc does only when asked."""
    if sys.platform == "linux" and (malloc_trim := getattr(_libc, "malloc_trim", None)):
        malloc_trim(0)


_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
