"""`turnout down`: stops the daemon and puts the network back."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from turnout.control.instance import running_pid
from turnout.core.errors import Failure

PATIENCE = 8.0


class Outcome(NamedTuple):
    stopped: bool
    restored: bool


def take_down(state: Path) -> Outcome:
    finders: list[Callable[[], int | None]] = [lambda: running_pid(state)]
    if sys.platform != "linux":
        return Outcome(_stop(finders[0]), restored=True)
    from turnout.system import down_linux

    stopped = down_linux.stop_service(running_pid(state) or down_linux.gateway_pid())
    # A daemon with another state folder holds the network all the same.
    for find in (*finders, down_linux.gateway_pid):
        stopped |= _stop(find)
    return Outcome(stopped, down_linux.undo(state))


def _stop(find: Callable[[], int | None]) -> bool:
    pid = find()
    if pid is None:
        return False
    steps = [[signal.SIGTERM]]
    if sys.platform != "win32":
        steps = [[signal.SIGTERM, signal.SIGCONT], [signal.SIGKILL]]
    for signals in steps:
        try:
            with contextlib.suppress(ProcessLookupError):
                for each in signals:
                    os.kill(pid, each)
        except PermissionError:
            raise Failure(f"the daemon (pid {pid}) is another user's. Run it with sudo") from None
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            if find() != pid:
                return True
            time.sleep(0.02)
    raise Failure(f"the daemon (pid {pid}) does not stop")
