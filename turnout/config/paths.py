"""Where the configuration and the state live."""

import os
import sys
from functools import cache
from pathlib import Path

SYSTEM_CONFIG = Path("/etc/turnout/config.yaml")
SYSTEM_STATE = Path("/var/lib/turnout")
WEB_SESSIONS = "web-sessions.json"  # in the state folder


def config_path(option: Path | None) -> Path:
    if chosen := option or os.environ.get("TURNOUT_CONFIG"):
        return _absolute(chosen)
    if _service_installed():
        return SYSTEM_CONFIG
    return _user_paths()[0]


def state_dir() -> Path:
    if chosen := os.environ.get("TURNOUT_STATE"):
        return _absolute(chosen)
    if _service_installed():
        return SYSTEM_STATE
    return _user_paths()[1]


def control_socket() -> Path:
    return state_dir() / "control.sock"


def sudo_user() -> int | None:
    """The ordinary user who made this process root."""
    uid = os.environ.get("SUDO_UID", "")
    if sys.platform == "win32" or os.geteuid() or not uid.isdecimal():
        return None
    return int(uid) or None


def _user_paths() -> tuple[Path, Path]:
    import platformdirs

    config = platformdirs.user_config_path("turnout", appauthor=False) / "config.yaml"
    state = platformdirs.user_state_path("turnout", appauthor=False)
    uid = sudo_user()
    return (config, state) if uid is None else _behind_sudo(uid, config, state)


@cache  # a daemon's folders must not move while it runs
def _behind_sudo(uid: int, config: Path, state: Path) -> tuple[Path, Path]:
    """sudo changes the home, but `sudo turnout` means the user's files unless root has its own."""
    if sys.platform == "win32" or os.path.exists(config) or os.path.exists(state):
        return config, state
    import pwd

    try:
        roots, users = pwd.getpwuid(0).pw_dir, Path(pwd.getpwuid(uid).pw_dir)
        theirs = users / config.relative_to(roots), users / state.relative_to(roots)
    except (KeyError, ValueError):  # no such user, or the environment chose the folders
        return config, state
    return theirs if os.path.exists(theirs[0]) else (config, state)


def _absolute(path: Path | str) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def _service_installed() -> bool:
    try:
        SYSTEM_CONFIG.stat()
    except PermissionError:
        return True  # its folder is closed to this user
    except OSError:
        return False
    return True
