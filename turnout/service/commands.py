"""Runs another program to its end, within a time."""

import os
import subprocess

from turnout.core.errors import Failure


def run(*command: str, seconds: float | None) -> subprocess.CompletedProcess[str]:
    """Raises `Failure` if it cannot start or does not end. Its status is the caller's to judge."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _failure(command, str(error)) from None


def output_of(*command: str, seconds: float | None) -> str:
    """Raises `Failure` unless it succeeds."""
    done = run(*command, seconds=seconds)
    if done.returncode:
        raise _failure(command, done.stderr.strip())
    return done.stdout.strip()


def _failure(command: tuple[str, ...], cause: str) -> Failure:
    shown = " ".join([os.path.basename(command[0]), *command[1:]])
    return Failure(f"`{shown}` failed: {cause}")
