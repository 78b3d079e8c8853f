"""The service's job, and launchctl."""

import plistlib
import subprocess
import time
from pathlib import Path

from turnout.core.errors import Failure
from turnout.service import commands
from turnout.service.layout import PROGRAM
from turnout.storage.paths import SYSTEM_CONFIG, SYSTEM_STATE
from turnout.storage.trust import untrusted

LABEL = "turnout"
TARGET = f"system/{LABEL}"
JOB_FILE = Path(f"/Library/LaunchDaemons/{LABEL}.plist")
LOG = SYSTEM_STATE / "launchd.log"
EXIT_SECONDS = 20
LAUNCHCTL_SECONDS = 60
# python.org's OpenSSL has no roots at first. Homebrew's takes roots, settings and plug-ins from
# folders that a user can write.
OPENSSL_VARIABLES = {
    "SSL_CERT_FILE": "/etc/ssl/cert.pem",
    "SSL_CERT_DIR": "/var/empty",
    "OPENSSL_CONF": "/dev/null",
    "OPENSSL_MODULES": "/var/empty",
    "OPENSSL_ENGINES": "/var/empty",
}

_LAUNCHCTL = "/bin/launchctl"
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_LOCAL_PROGRAMS = Path("/usr/local/bin")


def service_path() -> str:
    """Homebrew hands /usr/local/bin to a user, who could then choose what root runs."""
    return _SYSTEM_PATH if untrusted([_LOCAL_PROGRAMS]) else f"{_SYSTEM_PATH}:{_LOCAL_PROGRAMS}"


def job() -> bytes:
    return plistlib.dumps(
        {
            "Label": LABEL,
            "ProgramArguments": [str(PROGRAM), "run"],
            "EnvironmentVariables": {
                "PATH": service_path(),
                "TURNOUT_CONFIG": str(SYSTEM_CONFIG),
                "TURNOUT_STATE": str(SYSTEM_STATE),
                # launchd restarts with SIGTERM, which would otherwise open the kill switch.
                "TURNOUT_SIGTERM": "restart",
                **OPENSSL_VARIABLES,
            },
            "RunAtLoad": True,
            "KeepAlive": True,
            "ThrottleInterval": 2,
            "ExitTimeOut": EXIT_SECONDS,
            "ProcessType": "Interactive",  # any other kind has its processor time throttled
            "Umask": 0o077,
            "StandardOutPath": str(LOG),
            "StandardErrorPath": str(LOG),
        }
    )


def is_loaded() -> bool:
    return _run("print", TARGET).returncode == 0


def load() -> None:
    for arguments in (("enable", TARGET), ("bootstrap", "system", str(JOB_FILE))):
        commands.output_of(_LAUNCHCTL, *arguments, seconds=LAUNCHCTL_SECONDS)


def unload() -> bool:
    """False if it was not loaded. `bootout` may return, even with an error, as the job ends."""
    if not is_loaded():
        return False
    done = _run("bootout", TARGET)
    deadline = time.monotonic() + EXIT_SECONDS + 5
    while is_loaded():
        if time.monotonic() > deadline:
            raise Failure(f"launchd does not stop {TARGET}: {done.stderr.strip() or 'timed out'}")
        time.sleep(0.1)
    return True


def _run(*arguments: str) -> subprocess.CompletedProcess[str]:
    return commands.run(_LAUNCHCTL, *arguments, seconds=LAUNCHCTL_SECONDS)
