"""Runs the daemon without a window, and starts it again after a crash.

    pythonw -m turnout.service.supervisor_windows [--state FOLDER] [OPTION of `turnout run`]...

It stays in memory, so it imports little.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from turnout.control.instance import running_pid, sole_instance
from turnout.core.errors import Failure
from turnout.storage.paths import home_paths

assert sys.platform == "win32"

LOG = "service.log"  # in the state folder
CRASHED = "The daemon ended with status"
MAX_LOG_BYTES = 1 << 20  # a larger one is set aside at the daemon's next start
POLL_SECONDS = 0.25
MAX_PAUSE_SECONDS = 30.0
STOP_SECONDS = 30.0

_FOLDER = "supervisor"  # in the state folder: its lock, and these two requests
_STOP, _RESTART = "stop", "restart"


def arguments(state: Path, options: list[str]) -> list[str]:
    """Leaves out the usual paths, since the command must be short."""
    usual_config, usual_state = home_paths()
    if options[:2] == ["--config", str(usual_config)]:
        options = options[2:]
    return options if state == usual_state else ["--state", str(state), *options]


def is_running(state: Path) -> bool:
    return running_pid(state / _FOLDER) is not None


def stop(state: Path, for_restart: bool = False) -> bool:
    """Ends the supervisor and its daemon. False if none ran.

    For a restart the daemon gets no chance to put the desktop's proxy setting back.
    """
    if not is_running(state):
        return False
    (state / _FOLDER / (_RESTART if for_restart else _STOP)).touch()
    deadline = time.monotonic() + 3 * STOP_SECONDS
    while is_running(state):
        if time.monotonic() > deadline:
            raise Failure(f"the service (pid {running_pid(state / _FOLDER)}) does not stop")
        time.sleep(0.05)
    return True


class Supervisor:
    def __init__(self, state: Path, options: list[str]) -> None:
        self._state, self._options, self._log = state, options, state / LOG
        self._stop, self._restart = state / _FOLDER / _STOP, state / _FOLDER / _RESTART

    def run(self) -> None:
        with sole_instance(self._state / _FOLDER):
            for request in (self._stop, self._restart):
                request.unlink(missing_ok=True)
            pause = 1.0
            while not self._is_asked_to_end():
                began = time.monotonic()
                if not (status := self._attend(self._start())):
                    return
                if time.monotonic() - began > MAX_PAUSE_SECONDS:
                    pause = 1.0
                with contextlib.suppress(OSError), self._log.open("a", encoding="utf-8") as log:
                    print(f"{CRASHED} {status}, and starts again in {pause:.0f} s.", file=log)
                self._wait(pause)
                pause = min(2 * pause, MAX_PAUSE_SECONDS)

    def _start(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(OSError):
            if self._log.stat().st_size > MAX_LOG_BYTES:
                self._log.replace(f"{self._log}.old")
        # Not pythonw: each engine would open a window, for want of a hidden console to share.
        python = Path(sys.executable).with_name("python.exe")
        with self._log.open("ab") as log:
            return subprocess.Popen(
                [python, "-Pm", "turnout", "run", *self._options],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TURNOUT_STATE": str(self._state), "PYTHONIOENCODING": "utf-8"},
                creationflags=subprocess.CREATE_NO_WINDOW,
            )

    def _attend(self, daemon: subprocess.Popen[bytes]) -> int:
        """The daemon's exit status, or 0 if it was ended on request."""
        while not self._is_asked_to_end():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return daemon.wait(POLL_SECONDS)
        if self._stop.exists():
            from turnout.control.client import ControlClient

            with contextlib.suppress(Failure, subprocess.TimeoutExpired):
                ControlClient(self._state / "control.sock").stop()
                daemon.wait(STOP_SECONDS)
        daemon.kill()
        daemon.wait()
        # In a virtualenv that was only a stub, which the daemon outlives by a moment.
        deadline = time.monotonic() + STOP_SECONDS
        while running_pid(self._state) and time.monotonic() < deadline:
            time.sleep(0.05)
        return 0

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._is_asked_to_end():
            time.sleep(POLL_SECONDS)

    def _is_asked_to_end(self) -> bool:
        return self._stop.exists() or self._restart.exists()


def main(given: list[str]) -> None:
    if given[:1] == ["--state"]:
        Supervisor(Path(given[1]), given[2:]).run()
    else:
        Supervisor(home_paths()[1], given).run()


if __name__ == "__main__":
    main(sys.argv[1:])
