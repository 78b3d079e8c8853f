"""A user's own service on Windows: an entry among the programs that start when they sign in."""

import contextlib
import subprocess
import sys
import time
import winreg
from collections.abc import Iterator
from pathlib import Path

from turnout.control.client import ControlClient
from turnout.control.instance import running_pid
from turnout.core.errors import Failure
from turnout.core.text import decode_text
from turnout.service import supervisor_windows as supervisor
from turnout.service.down import take_down

assert sys.platform == "win32"

ENTRY = "Turnout"
RUN_KEY = r"Software\Microsoft\Windows\CurrentVersion\Run"
# Where Task Manager notes the entries that the user has switched off.
APPROVAL_KEY = r"Software\Microsoft\Windows\CurrentVersion\Explorer\StartupApproved\Run"
MAX_COMMAND = 260  # Windows' limit for an entry, in characters
START_SECONDS = 3600  # only for a hang: big lists take a slow machine many minutes


class SignInEntry:
    def __init__(self, state: Path) -> None:
        self._state, self._log = state, state / supervisor.LOG

    def is_installed(self) -> bool:
        try:
            with winreg.OpenKey(winreg.HKEY_CURRENT_USER, RUN_KEY) as key:
                winreg.QueryValueEx(key, ENTRY)
        except FileNotFoundError:
            return supervisor.is_running(self._state)
        return True

    def rival_pid(self) -> int | None:
        return None if supervisor.is_running(self._state) else running_pid(self._state)

    def enable(self, options: list[str]) -> Iterator[str]:
        windowless = Path(sys.executable).with_name("pythonw.exe")
        command = subprocess.list2cmdline(
            [windowless, "-Pm", supervisor.__name__, *supervisor.arguments(self._state, options)]
        )
        if len(command) > MAX_COMMAND:
            raise Failure(
                f"Windows starts no command of over {MAX_COMMAND} characters at sign-in. Move "
                f"Turnout or its files to shorter paths: {command}"
            )
        supervisor.stop(self._state, for_restart=True)
        self._start(command)
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, RUN_KEY) as key:
            winreg.SetValueEx(key, ENTRY, 0, winreg.REG_SZ, command)
        _delete_entry(APPROVAL_KEY)
        yield f"Started Turnout in the background. It logs to {self._log}."
        yield "It starts whenever you sign in, and again after a crash."

    def remove(self) -> Iterator[str]:
        for key in (RUN_KEY, APPROVAL_KEY):
            _delete_entry(key)
        yield "Turnout no longer starts when you sign in."
        if not self.rival_pid() and take_down(self._state).stopped:
            yield "Stopped Turnout."

    def _start(self, command: str) -> None:
        """Runs the entry's own command, so that one which cannot work is never registered."""
        with contextlib.suppress(OSError):  # a viewer may hold it open
            self._log.unlink()
        earlier = len(self._logged())
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=Path.home(),
            creationflags=subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP,
        )
        client = ControlClient(self._state / "control.sock")
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(Failure):
                client.status()
                return
            if supervisor.CRASHED in self._logged()[earlier:]:
                break
            time.sleep(0.2)
        supervisor.stop(self._state)
        said = self._logged()[earlier:].partition(supervisor.CRASHED)[0].strip()
        cause = said.rpartition("\n")[2] or "it gave no reason"
        raise Failure(f"Turnout did not start: {cause}. Its log is {self._log}")

    def _logged(self) -> str:
        try:
            return decode_text(self._log.read_bytes(), "replace")
        except OSError:
            return ""


def _delete_entry(name: str) -> None:
    with (
        contextlib.suppress(FileNotFoundError),
        winreg.OpenKey(winreg.HKEY_CURRENT_USER, name, access=winreg.KEY_SET_VALUE) as key,
    ):
        winreg.DeleteValue(key, ENTRY)
