"""Finding the programs that run as children. The working directory has no say in it."""

import os
import shutil
import sys
from pathlib import Path


def find_program(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))


def launcher_command(*arguments: str) -> list[str]:
    if sys.platform == "win32" and arguments[0] == "program":
        return list(arguments[1:])  # there is no exec, and the daemon's job ties the child to it
    launcher = Path(__file__).with_name("launcher.py")
    return [sys.executable, "-I", "-S", str(launcher), str(os.getpid()), *arguments]
