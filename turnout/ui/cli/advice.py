"""Adds what only the command line needs to messages that every front end shows."""

import os
import shlex
import shutil
import sys

from turnout.ui.cli import output

_FLAGS = {"or replace it": "--force", "Give an address.": "--ip", "Name an app.": "--app"}
_SUDO_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def with_flag(message: str) -> str:
    for ending, flag in _FLAGS.items():
        if message.endswith(ending):
            stop = "." if ending.endswith(".") else ""
            return f"{message.removesuffix(stop)} with {flag}{stop}"
    return message


def hint_at_sudo(*messages: str) -> None:
    """sudo has a PATH of its own, which holds no virtualenv."""
    asks = any(words in text for text in messages for words in ("sudo turnout", "with sudo"))
    program = os.path.abspath(sys.argv[0])
    if asks and os.access(program, os.X_OK) and not shutil.which("turnout", path=_SUDO_PATH):
        sys.stdout.flush()
        output.hint(f"sudo needs the full path here: sudo {shlex.quote(program)} ...")
