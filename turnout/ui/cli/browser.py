"""Starts a browser of its own, which cannot hand the page to one that is already running."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from turnout.core.addresses import Endpoint, show_endpoint
from turnout.core.errors import BadInput, Failure
from turnout.storage.paths import sudo_user
from turnout.ui.cli import output

_FIREFOXES = ("firefox", "firefox-esr", "librewolf")
_CHROMES = ("chromium", "chromium-browser", "google-chrome", "brave-browser", "microsoft-edge")
_CLOSING_SECONDS = 5


def find_browser(wanted: str | None) -> str:
    named = wanted or os.environ.get("BROWSER", "").partition(os.pathsep)[0]
    for name in [named] if named else (*_FIREFOXES, *_CHROMES):
        if path := shutil.which(name):
            return path
    raise Failure(f"cannot find {named or 'Firefox or Chromium'}; name a browser with --browser")


def run_browser(
    program: str, page: str, socks: Endpoint | None, seconds: float, environment: dict[str, str]
) -> None:
    """The proxy port is used if there is one, so that look-ups skip the system's resolver."""
    if page.startswith("-"):
        raise BadInput(f"{page!r} is not a URL")
    user = invoking_user(environment)
    with tempfile.TemporaryDirectory(
        prefix="turnout-portal-", ignore_cleanup_errors=True
    ) as folder:
        options = _options(Path(program).name, Path(folder), socks)
        if socks is not None:
            environment |= {"ALL_PROXY": f"socks5h://{show_endpoint(*socks)}"}
        if sys.platform != "win32" and user:
            for path in [Path(folder), *Path(folder).iterdir()]:
                os.chown(path, user["user"], user["group"])
        try:
            browser = subprocess.Popen([program, *options, page], env=environment, **user)
        except OSError as error:
            raise Failure(f"cannot start {program}: {error.strerror}") from None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if browser.wait(seconds):
                    raise Failure(f"{program} ended with status {browser.returncode}")
        finally:
            browser.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                browser.wait(_CLOSING_SECONDS)


def _options(name: str, profile: Path, socks: Endpoint | None) -> list[str]:
    if name.startswith(_FIREFOXES):
        settings: dict[str, object] = {"network.trr.mode": 5, "browser.aboutwelcome.enabled": False}
        if socks is not None:
            proxy = {"type": 1, "socks": socks[0], "socks_port": socks[1], "socks_remote_dns": True}
            settings |= {f"network.proxy.{key}": value for key, value in proxy.items()}
        lines = (f'user_pref("{key}", {json.dumps(value)});\n' for key, value in settings.items())
        (profile / "user.js").write_text("".join(lines))
        return ["--new-instance", "--profile", str(profile)]
    if name.startswith(_CHROMES):
        options = [
            f"--user-data-dir={profile}",
            "--no-first-run",
            "--disable-background-networking",
        ]
        return options + ([f"--proxy-server=socks5://{show_endpoint(*socks)}"] if socks else [])
    output.warn(f"if {name} hands the page to a window that is already open, that stays shut out")
    return []


def invoking_user(environment: dict[str, str]) -> dict[str, Any]:
    """Under sudo the browser runs as whoever typed the command."""
    if sys.platform == "win32" or (uid := sudo_user()) is None:
        return {}
    import pwd

    user = pwd.getpwuid(uid)
    environment |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
