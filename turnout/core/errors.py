"""Errors that reach the user as a message, never as a traceback."""

import errno


class Failure(Exception):
    """Something could not be done. Commands exit with status 1."""


class NeedsRoot(Failure):
    """The process that tried it lacks the privileges."""


class BadInput(Exception):
    """The request itself is wrong. Commands exit with status 2."""


def is_shortage(error: OSError) -> bool:
    """Having no descriptor or memory left says nothing about the file that was wanted."""
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
