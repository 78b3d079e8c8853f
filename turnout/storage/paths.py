"""Where the configuration and the state live."""

import os
import sys
from functools import cache
from pathlib import Path

SYSTEM_CONFIG = Path("/etc/turnout/config.yaml")
SYSTEM_STATE = Path("/var/lib/turnout")
WEB_SESSIONS = "web-sessions.json"  # in the state folder
WEB_PAIRINGS = "web-pairings.json"  # likewise
WEB_CERTIFICATE = "web-certificate.json"  # likewise
LINEAGE = "lineage.json"  # in the state folder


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


def is_closed(path: Path) -> bool:
    """Whether the file is there, or may be, and this user cannot read it."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return not os.access(path, os.R_OK)


def sudo_user() -> int | None:
    """The ordinary user who made this process root."""
    uid = os.environ.get("SUDO_UID", "")
    if sys.platform == "win32" or os.geteuid() or not uid.isdecimal():
        return None
    return int(uid) or None


def passed_over_config(used: Path) -> Path | None:
    """The configuration of whoever ran sudo, if root's own is `used` in its place."""
    if (uid := sudo_user()) is None:
        return None
    roots = home_paths()
    theirs = _paths_of(uid, *roots) if used == roots[0] else None
    return theirs[0] if theirs and theirs[0] != used else None


def home_paths() -> tuple[Path, Path]:
    """This user's usual configuration file and state folder."""
    import platformdirs

    config = platformdirs.user_config_path("turnout", appauthor=False) / "config.yaml"
    return config, platformdirs.user_state_path("turnout", appauthor=False)


def _user_paths() -> tuple[Path, Path]:
    (config, state), uid = home_paths(), sudo_user()
    return (config, state) if uid is None else _behind_sudo(uid, config, state)


@cache  # a daemon's folders must not move while it runs
def _behind_sudo(uid: int, config: Path, state: Path) -> tuple[Path, Path]:
    """sudo changes the home, but `sudo turnout` means the user's files unless root has its own."""
    if os.path.exists(config) or os.path.exists(state):
        return config, state
    return _paths_of(uid, config, state) or (config, state)


def _paths_of(uid: int, config: Path, state: Path) -> tuple[Path, Path] | None:
    """The same places as root's in that user's home, if a configuration is there."""
    if sys.platform == "win32":
        return None
    import pwd

    try:
        roots, users = pwd.getpwuid(0).pw_dir, Path(pwd.getpwuid(uid).pw_dir)
        theirs = users / config.relative_to(roots), users / state.relative_to(roots)
    except (KeyError, ValueError):  # no such user, or the environment chose the folders
        return None
    return theirs if os.path.exists(theirs[0]) else None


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
