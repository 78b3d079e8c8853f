"""The service under launchd."""

import contextlib
import os
import time
from collections.abc import Iterator

from turnout.control.client import ControlClient
from turnout.control.instance import running_pid
from turnout.core.errors import Failure
from turnout.service import launchd
from turnout.service.down import take_down
from turnout.service.layout import Layout
from turnout.storage.files import write_atomically
from turnout.storage.paths import state_dir

START_SECONDS = 90


class Launchd:
    config_folder = "Library/Application Support/turnout"
    copies_python = True

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._job = layout.at(launchd.JOB_FILE)
        self.folder = self._job.parent
        self.files = [self._job]
        self.search_path = launchd.service_path()

    def is_installed(self) -> bool:
        return os.path.lexists(self._job)

    def rival_pid(self) -> int | None:
        if self._layout.staged or launchd.is_loaded():
            return None
        return running_pid(state_dir())

    def enable(self) -> Iterator[str]:
        # launchd opens the log before the daemon could make its folder.
        self._layout.state.parent.mkdir(parents=True, exist_ok=True)
        self._layout.state.mkdir(mode=0o700, exist_ok=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._job, launchd.job(), 0o644)
        yield f"Wrote {self._job}."
        if self._layout.staged:
            yield "Started nothing: --root was given."
            return
        try:
            launchd.unload()  # launchd reads a job's file only as it loads it
            launchd.load()
            self._await_daemon()
        except Failure as error:
            raise Failure(
                f"{error}\nThe kill switch may be closed. `sudo turnout doctor` and {launchd.LOG} "
                "say why it failed, and `sudo turnout down` opens the network"
            ) from None
        yield f"Started {launchd.TARGET}."

    def stop(self) -> Iterator[str]:
        if self._layout.staged:
            return
        if launchd.unload():
            yield f"Stopped {launchd.TARGET}."
        take_down(self._layout.state)
        yield "Put the network back as it was."

    def forget(self) -> None:
        """launchd keeps nothing of a job that is unloaded."""

    def _await_daemon(self) -> None:
        """launchd counts a job as started even if it exits at once."""
        client = ControlClient(self._layout.state / "control.sock")
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(Failure):
                client.status()
                return
            time.sleep(0.2)
        raise Failure(f"the daemon did not answer within {START_SECONDS} s")
