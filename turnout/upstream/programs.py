"""Finding the programs that run as children. The working directory has no say in it."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Literal

# What a child must be able to do: nothing, mark its sockets, or run a WireGuard link.
Role = Literal["plain", "marking", "link", "link-low-port"]


def find_program(name: str) -> str | None:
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
