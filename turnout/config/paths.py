"""Where the configuration and the state live."""

import os
from pathlib import Path

SYSTEM_CONFIG = Path("/etc/turnout/config.yaml")
SYSTEM_STATE = Path("/var/lib/turnout")


def config_path(option: Path | None) -> Path:
    if chosen := option or os.environ.get("TURNOUT_CONFIG"):
        return _absolute(chosen)
    if _service_installed():
        return SYSTEM_CONFIG
    import platformdirs

    return platformdirs.user_config_path("turnout", appauthor=False) / "config.yaml"


def state_dir() -> Path:
    if chosen := os.environ.get("TURNOUT_STATE"):
        return _absolute(chosen)
    if _service_installed():
        return SYSTEM_STATE
    import platformdirs

    return platformdirs.user_state_path("turnout", appauthor=False)


def control_socket() -> Path:
    return state_dir() / "control.sock"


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
