"""A user's own service, under their instance of systemd."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from turnout.control.instance import running_pid
from turnout.core.errors import Failure
from turnout.service import systemd
from turnout.service.layout import SERVICE, USER_ENABLING_LINK, USER_UNIT_FOLDER, Layout
from turnout.storage.files import write_atomically

# The user's manager starts before the desktop, and without their shell's profile.
_KEPT_VARIABLES = ("PATH", "XDG_CURRENT_DESKTOP")


class UserSystemd:
    def __init__(self, layout: Layout, state: Path) -> None:
        self._is_staged, self._state = layout.staged, state
        folder = layout.at(platformdirs.user_config_path() / USER_UNIT_FOLDER)
        self._unit, self._link = folder / SERVICE, folder / USER_ENABLING_LINK

    def is_installed(self) -> bool:
        return os.path.lexists(self._unit) or os.path.lexists(self._link)

    def rival_pid(self) -> int | None:
        if self._is_staged:
            return None
        try:
            own = _systemctl("show", "-P", "MainPID", SERVICE)
        except Failure as error:
            raise Failure(
                f"{error}\nYour own service needs a login session under systemd. For the "
                "machine's, run `sudo turnout service install`"
            ) from None
        running = running_pid(self._state)
        return None if str(running) == own else running

    def enable(self, options: list[str]) -> Iterator[str]:
        variables = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
        variables["TURNOUT_STATE"] = str(self._state)
        text = systemd.user_unit([sys.executable, "-P", "-m", "turnout"], options, variables)
        self._link.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._unit, os.fsencode(text), 0o644)
        self._link.unlink(missing_ok=True)
        self._link.symlink_to(Path("..", SERVICE))
        yield f"Wrote {self._unit}, and enabled it."
        if self._is_staged:
            yield "Started nothing: --root was given."
            return
        _systemctl("daemon-reload")
        try:
            _systemctl("restart", SERVICE)
        except Failure as error:
            _systemctl("stop", SERVICE)  # or it would be tried again without end
            raise Failure(f"{error}\n`journalctl --user -u turnout` says why") from None
        yield f"Started your own {SERVICE}."
        yield "It starts when you log in; after `loginctl enable-linger`, with the machine."

    def remove(self) -> Iterator[str]:
        if not self._is_staged and self._unit.exists():
            _systemctl("stop", SERVICE)
            yield f"Stopped your own {SERVICE}."
        for path in filter(os.path.lexists, (self._link, self._unit)):
            path.unlink()
            yield f"Removed {path}."
        if not self._is_staged:
            _systemctl("daemon-reload")


def _systemctl(*arguments: str) -> str:
    return systemd.systemctl("--user", *arguments)
