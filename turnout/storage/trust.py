"""Checks who can write the configuration, the state or the program.

Whoever can holds the daemon's privileges.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

MAX_LINKS = 40


def untrusted(paths: Iterable[Path]) -> list[str]:
    """Each way in which someone other than root and this user could replace one of `paths`.

    It follows the way to each path, links included, but does not look inside a folder.
    """
    problems: dict[str, None] = {}
    passed: set[Path] = set()
    for path in paths:
        try:
            problems |= dict.fromkeys(_problems(path.absolute(), passed))
        except OSError as error:
            problems[f"{path} cannot be examined: {error.strerror}"] = None
    return list(problems)


def _problems(path: Path, passed: set[Path]) -> Iterator[str]:
    here, ahead, links = Path(path.anchor), list(path.parts), 0
    while ahead:
        step = Path(os.path.normpath(here / ahead.pop(0)))
        if ahead and step in passed:
            here = step
            continue
        try:
            found = step.lstat()
        except FileNotFoundError:
            if here.stat().st_mode & 0o022:
                yield f"{step} is missing, and others can create it"
            return
        if found.st_uid not in (0, os.geteuid()):
            yield f"{step} belongs to user {found.st_uid}, not to root"
        if stat.S_ISLNK(found.st_mode):
            if (links := links + 1) > MAX_LINKS:
                yield f"{path} is a loop of links"
                return
            ahead[:0] = step.readlink().parts
            continue
        # In a sticky folder, such as /tmp, only an entry's owner can replace it.
        if found.st_mode & 0o022 and not (ahead and found.st_mode & stat.S_ISVTX):
            yield f"{step} can be written by {'anyone' if found.st_mode & 0o002 else 'its group'}"
        passed.add(here := step)
