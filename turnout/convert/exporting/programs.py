"""The forms in which a rule names a program."""

import re

_PACKAGE = re.compile(r"[A-Za-z]\w*(\.[A-Za-z]\w*)+", re.ASCII)


def is_package(value: str) -> bool:
    return bool(_PACKAGE.fullmatch(value)) and not value.lower().endswith(".exe")


def is_path(program: str) -> bool:
    return "/" in program or "\\" in program


def with_exe(program: str) -> str:
    """A Windows program's name or path. A folder stays as it is."""
    return program if program.lower().endswith((".exe", ".com", "/", "\\")) else f"{program}.exe"
