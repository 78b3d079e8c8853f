"""`turnout down`: stops the daemon and puts the network back."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from turnout.control import loopback
from turnout.control.client import ControlClient
from turnout.control.instance import running_pid
from turnout.core.errors import AS_ROOT, Failure
from turnout.storage.paths import control_socket, state_dir

TIMEOUT = 8.0


class Outcome(NamedTuple):
    stopped: bool
    restored: bool


def take_down(state: Path) -> Outcome:
    own_pid = partial(running_pid, state)
    if sys.platform == "darwin":
        from turnout.service import down_darwin

        stopped = down_darwin.stop_service(state) | _stop(own_pid)
        return Outcome(stopped, down_darwin.undo(state))
    if sys.platform == "win32":
        from turnout.service import supervisor_windows

        return Outcome(supervisor_windows.stop(state) | _stop(own_pid), restored=True)
    if sys.platform != "linux":
        return Outcome(_stop(own_pid), restored=True)
    from turnout.service import down_linux

    stopped = down_linux.stop_service(running_pid(state) or down_linux.gateway_pid())
    # A daemon with another state folder holds the network all the same.
    for find in (own_pid, down_linux.gateway_pid):
        stopped |= _stop(find)
    return Outcome(stopped, down_linux.undo(state))


def _stops_when_asked(pid: int, find: Callable[[], int | None]) -> bool:
    """Windows has no signal that lets a process clean up."""
    if not loopback.is_offered(state := state_dir()) or running_pid(state) != pid:
        return False
    try:
        ControlClient(control_socket()).stop()
    except Failure:
        return False
    return _ends(pid, find)


def _ends(pid: int, find: Callable[[], int | None]) -> bool:
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        if find() != pid:
            return True
        time.sleep(0.02)
    return False


def _stop(find: Callable[[], int | None]) -> bool:
    pid = find()
    if pid is None:
        return False
    if _stops_when_asked(pid, find):
        return True
    steps = [[signal.SIGTERM]]
    if sys.platform != "win32":
        steps = [[signal.SIGTERM, signal.SIGCONT], [signal.SIGKILL]]
    for signals in steps:
        try:
            with contextlib.suppress(ProcessLookupError):
                for each in signals:
                    os.kill(pid, each)
        except PermissionError:
            raise Failure(f"the daemon (pid {pid}) is another user's. Run it {AS_ROOT}") from None
        if _ends(pid, find):
            return True
    raise Failure(f"the daemon (pid {pid}) does not stop")
