"""Points systemd-resolved at our link, and empties the system's DNS caches. No file is edited."""

import asyncio
import contextlib
import logging
import os
import subprocess
from pathlib import Path

from turnout.core.text import printable

log = logging.getLogger(__name__)

RESOLVED_SOCKET = "/run/systemd/resolve/io.systemd.Resolve"
COMMAND_SECONDS = 30.0
_NSCD_SOCKETS = ("/run/nscd/socket", "/var/run/nscd/socket")
_INVOCATION = "/run/systemd/units/invocation:systemd-resolved.service"
_ACCEPTS_CONNECTIONS = "00010000"


async def claim(link: str, server: str) -> bool:
    """Makes `server` on `link` the resolver for every name. The settings vanish with the link.

    Returns False if resolved was too slow to answer, and should be asked again.
    """
    if not runs_here():
        return True
    # The server comes last, so that it is never tried with the machine's default of DoT.
    for verb, value in (
        ("dnsovertls", "no"),
        ("dnssec", "no"),
        ("llmnr", "no"),
        ("mdns", "no"),
        ("domain", "~."),
        ("default-route", "yes"),
        ("dns", server),
    ):
        if not await _run("resolvectl", verb, link, value):
            return False
    return True


async def flush_caches() -> None:
    """Answers from before a change of policy would keep their names out of our sight."""
    listening = _listening()
    if RESOLVED_SOCKET in listening:
        await _run("resolvectl", "flush-caches")
    if listening.intersection(_NSCD_SOCKETS):
        await _run("nscd", "-i", "hosts")


def generation() -> object:
    """Changes when resolved starts or restarts. Cheap enough to ask every second."""
    marks: list[object] = []
    with contextlib.suppress(OSError):
        found = os.stat(RESOLVED_SOCKET)
        marks += [found.st_ino, found.st_ctime_ns]
    with contextlib.suppress(OSError):  # a socket that systemd holds outlives the service
        marks.append(os.readlink(_INVOCATION))
    return tuple(marks)


def runs_here() -> bool:
    """Whether resolved serves our network namespace: a link's number means nothing in another."""
    return RESOLVED_SOCKET in _listening()


def _listening() -> set[str]:
    """The kernel lists only the Unix sockets that were made in our network namespace."""
    try:
        table = Path("/proc/thread-self/net/unix").read_text(errors="replace")
    except OSError:
        return set()
    rows = (line.split(maxsplit=7) for line in table.splitlines())
    return {row[7] for row in rows if len(row) == 8 and row[3] == _ACCEPTS_CONNECTIONS}


async def _run(*command: str) -> bool:
    """Logs a failure, and returns whether the command finished in time."""
    in_time = True
    try:
        done = await asyncio.to_thread(
            subprocess.run,
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=COMMAND_SECONDS,
        )
    except OSError as error:
        problem = str(error.strerror)
    except subprocess.TimeoutExpired:
        problem, in_time = "it did not finish", False
    else:
        if not done.returncode:
            return True
        problem = done.stderr.decode(errors="replace").strip() or f"status {done.returncode}"
    log.warning("`%s` failed: %s", " ".join(command), printable(problem[:200]))
    return in_time
