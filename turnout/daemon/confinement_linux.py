"""Gives up every capability that this run will not need. It must precede the first thread."""

import logging
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from turnout.apps.lineage import events_linux
from turnout.core.errors import Failure
from turnout.privileges import capabilities_linux as capabilities
from turnout.privileges.capabilities_linux import NONE, PARENTING, Cap
from turnout.privileges.child_linux import can_leave_root

log = logging.getLogger(__name__)

# A reload can turn on the gateway, a low port or an app rule, and nothing dropped comes back.
_NETWORK = Cap.NET_ADMIN | Cap.NET_RAW | Cap.NET_BIND_SERVICE
_WRITING_FOR_OTHERS = Cap.CHOWN | Cap.DAC_OVERRIDE | Cap.FOWNER


def confine(config: Path, state: Path) -> None:
    held, is_root = capabilities.held(), os.geteuid() == 0
    if held:
        if len(os.listdir("/proc/self/task")) > 1:
            raise Failure("cannot give up privileges: something in this Python started a thread")
        events_linux.reserve()
    needed = _NETWORK | Cap.SYS_PTRACE | capabilities.reading()
    if is_root:
        needed |= PARENTING | Cap.SETPCAP
    if not all(map(_is_own, _written(config, state))):
        needed |= _WRITING_FOR_OTHERS
    kept = needed & held
    try:
        capabilities.bound(kept)
        # Root's children get its capabilities at exec. Another user's must be handed them.
        capabilities.assign(kept, kept, passed_on=NONE if is_root else kept)
    except OSError as error:
        raise Failure(f"cannot give up privileges: {error.strerror}") from None
    if is_root and not can_leave_root():
        log.warning(
            "engines will run as root, and other users' own applications may go unlisted: that"
            " takes CAP_SETUID, CAP_SETGID and CAP_KILL. For the service, install it again"
        )


def _written(config: Path, state: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(config))
    yield from (target, target.parent, config.parent, state)
    with suppress(OSError):
        yield from state.iterdir()


def _is_own(path: Path) -> bool:
    try:
        found = path.stat()
    except OSError:
        return True
    is_closed = stat.S_ISDIR(found.st_mode) and not found.st_mode & stat.S_IWUSR
    return (found.st_uid, found.st_gid) == (os.geteuid(), os.getegid()) and not is_closed
