"""Finding, starting and ending the programs that run as children."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal

# What a child must be able to do: nothing, mark its sockets, or run a WireGuard link.
Role = Literal["plain", "marking", "link", "link-low-port"]

SLOW_START: Final = 10.0  # after this, a child's nodes count as down until it is ready
START_TIMEOUT: Final = 600.0  # after this, it is taken for hung and is started again


def find_program(name: str) -> str | None:
    """The working directory has no say in it."""
    return shutil.which(name, path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))


def environment_for(role: Role, withheld: str = "(?!)") -> dict[str, str]:
    """Ours, without the variables whose names match `withheld`."""
    kept = {k: v for k, v in os.environ.items() if not re.fullmatch(withheld, k)}
    return kept | {"TURNOUT_ROLE": role}


def launcher_command(*arguments: str) -> list[str]:
    if sys.platform == "win32" and arguments[0] == "program":
        return list(arguments[1:])  # there is no exec, and the daemon's job ties the child to it
    launcher = Path(__file__).with_name("launcher.py")
    return [sys.executable, "-I", "-S", str(launcher), str(os.getpid()), *arguments]


def kill(child: subprocess.Popen[bytes]) -> None:
    """No child keeps state to save. Its whole group goes, in case it is a wrapper."""
    if child.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                child.kill()
            else:
                os.killpg(child.pid, signal.SIGKILL)


async def reap(child: subprocess.Popen[bytes]) -> int:
    """The status of a child that has been killed."""
    while (status := child.poll()) is None:
        await asyncio.sleep(0.005)
    return status
