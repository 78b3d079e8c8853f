"""Finds the script or Windows program in a process's arguments."""

import ntpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from turnout.apps.process_model import shorten
from turnout.core.conditions import is_windows_path


class _Syntax(NamedTuple):
    inline: str  # options after which there is no script file
    valued: str  # options that take the next argument


_SHELL = _Syntax(r"-[a-zA-Z]*[cs][a-zA-Z]*", r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file")
_NODE = _Syntax(r"-[ep]|--eval|--print", r"-r|--require|--import|--loader|run")
_JAVA = _Syntax(r"-m|--module", r"-cp|-classpath|-p|--(class|module)-path|--add-[a-z]+")
_INTERPRETERS = {
    **dict.fromkeys(("sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "fish", "tcsh"), _SHELL),
    **dict.fromkeys(("python", "pypy"), _Syntax(r"-[bBdEiIOqsSuv]*c.*", r"-[WX]")),
    **dict.fromkeys(("node", "nodejs", "bun", "deno", "electron"), _NODE),
    **dict.fromkeys(("perl", "ruby"), _Syntax(r"-[alnpw]*[eE].*", r"-[Ir]")),
    **dict.fromkeys(("lua", "luajit"), _Syntax(r"-e", r"-l")),
    **dict.fromkeys(("mono", "mono-sgen", "dotnet", "gjs", "tclsh"), _Syntax(r"-c", r"exec")),
    "php": _Syntax(r"-r", r"-[cd]"),
    "java": _JAVA,
}
_VERSION = re.compile(r"(?<=[a-z])[0-9][0-9.]*[a-z]?$")
_WINE = re.compile(r"wine(64)?(-preloader|-stable|-development)?")


def is_interpreter(name: str) -> bool:
    return _VERSION.sub("", name) in _INTERPRETERS


def script_in(arguments: Sequence[str], executable_name: str, short_name: str) -> str | None:
    """The script as it was written. `short_name` is the kernel's name for the process."""
    if not arguments:
        return None
    names = (executable_name, arguments[0].rpartition("/")[2])
    if all(shorten(name) != short_name for name in names):
        # After `#!` the kernel names the process for the script, whatever runs it.
        for argument in arguments[1:3]:
            if shorten(argument.rpartition("/")[2]) == short_name:
                return argument
    for name in names:
        if syntax := _INTERPRETERS.get(_VERSION.sub("", name)):
            return _first_operand(arguments[1:], syntax)
    return None


def _first_operand(arguments: Sequence[str], syntax: _Syntax) -> str | None:
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "-" or re.fullmatch(syntax.inline, argument, re.S):
            return None
        if re.fullmatch(syntax.valued, argument):
            next(remaining, None)
        elif not argument.startswith(("-", "+")):
            return argument or None
    return None


def windows_program_in(arguments: Sequence[str], executable_name: str) -> str | None:
    """Wine starts with the program as an argument, and then moves it to the front."""
    if _WINE.fullmatch(executable_name):
        candidates = arguments[:4]
    else:
        candidates = [first for first in arguments[:1] if is_windows_path(first)]
    found = next((each for each in candidates if each.lower().endswith(".exe")), None)
    return ntpath.normpath(found) if found and is_windows_path(found) else found
