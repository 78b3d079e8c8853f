"""Input that a command line names: a file, or `-` for stdin."""

import sys
from pathlib import Path

from turnout.core.errors import BadInput


def label_of(file: str) -> Path:
    """What messages call it."""
    return Path("stdin" if file == "-" else file)


def read_bytes(file: str, limit: int) -> bytes:
    """Up to one byte past `limit`, so that the caller can tell that there is too much."""
    if file == "-":
        return sys.stdin.buffer.read(limit + 1)
    with open(file, "rb") as opened:
        return opened.read(limit + 1)


def read_input(file: str, limit: int) -> bytes:
    """Its error repeats `file`, which must therefore be no secret."""
    try:
        return read_bytes(file, limit)
    except OSError as error:
        raise BadInput(f"{label_of(file)}: cannot be read: {error.strerror}") from None


def at_terminal() -> bool:
    """Whether a question can be asked and answered."""
    return sys.stdin.isatty() and sys.stderr.isatty()
