"""Finds the desktop's user, and runs the desktop's own tools as that user."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from turnout.core.errors import Failure
from turnout.storage.paths import sudo_user

TOOL_SECONDS = 20


def desktop_state(state: Path) -> Path:
    """The state folder of the desktop's user, which is not `state` if that is root's service's."""
    if sys.platform != "linux":
        return state
    import pwd

    import platformdirs

    uid = sudo_user() or os.geteuid()
    try:
        if uid == 0 or state.stat().st_uid == uid:
            return state
    except FileNotFoundError:
        return state
    except PermissionError:
        pass
    if uid == os.geteuid():
        return platformdirs.user_state_path("turnout", appauthor=False)
    try:
        return Path(pwd.getpwuid(uid).pw_dir, ".local/state/turnout")
    except KeyError:
        return state


class Session:
    def __init__(self, state: Path) -> None:
        """The desktop is that of the user who owns `state`."""
        self._state = state

    def run(self, *command: str) -> str:
        """Returns the output. An error leaves the arguments out, since one may hold a password."""
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=TOOL_SECONDS,
                **self._as_user(),
            )
        except subprocess.TimeoutExpired:
            raise Failure(f"`{command[0]}` does not answer") from None
        except OSError as error:
            raise Failure(f"cannot run `{command[0]}`: {error.strerror}") from None
        if done.returncode:
            raise Failure(f"`{command[0]}` failed: {(done.stderr or done.stdout).strip()}")
        return str(done.stdout).removesuffix("\n")

    def _as_user(self) -> dict[str, Any]:
        if sys.platform != "linux":
            return {}
        import pwd

        text = {"LC_ALL": "C.UTF-8"}  # or the tools print `?` for other letters
        if os.geteuid() or not (uid := self._state.stat().st_uid):
            return {"env": os.environ | text}
        try:
            user = pwd.getpwuid(uid)
        except KeyError:
            raise Failure(f"{self._state} belongs to no known user") from None
        environment = text | {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": user.pw_dir,
            "XDG_RUNTIME_DIR": f"/run/user/{uid}",  # the session bus is found there
        }
        return {"user": uid, "group": user.pw_gid, "extra_groups": [], "env": environment}
