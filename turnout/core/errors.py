"""Errors that reach the user as a message, never as a traceback."""


class Failure(Exception):
    """Something could not be done. Commands exit with status 1."""


class BadInput(Exception):
    """The request itself is wrong. Commands exit with status 2."""
