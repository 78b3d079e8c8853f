"""Errors that reach the user as a message, never as a traceback."""

import errno
import os
import sys

WINSOCK_BASE = 10_000  # Windows numbers the errors of sockets from here
AS_ROOT = "as an administrator" if sys.platform == "win32" else "with sudo"


class Failure(Exception):
    """Something could not be done. Commands exit with status 1."""


class NeedsRoot(Failure):
    """The process that tried it lacks the privileges."""


class BadInput(Exception):
    """The request itself is wrong. Commands exit with status 2."""


def describe_errno(code: int) -> str:
    """`os.strerror`, which on Windows knows none of a socket's errors."""
    if sys.platform == "win32" and code >= WINSOCK_BASE:
        import ctypes

        return ctypes.FormatError(code).rstrip(".")
    return os.strerror(code)


def is_shortage(error: OSError) -> bool:
    """Having no descriptor or memory left says nothing about the file that was wanted."""
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
