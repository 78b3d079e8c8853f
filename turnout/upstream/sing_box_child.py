"""Finding sing-box, learning what its build has, and reading its output."""

import os
import re
import subprocess
from typing import Final

from turnout.core.errors import Failure
from turnout.engines import sing_box
from turnout.nodes.model import Node
from turnout.upstream.engine_child import Engine
from turnout.upstream.programs import environment_for, find_program, launcher_command

OLDEST_VERSION: Final = (1, 12)
VERSION_TIMEOUT: Final = 5.0

_NO_ANSWER = "`sing-box version` fails: install sing-box again"
_builds: dict[tuple[str, int, int], frozenset[str] | str] = {}  # by path, inode and time of change


def find_sing_box() -> list[str]:
    return launcher_command("program", _program(), "run", "--disable-color", "-c", "stdin")


def forget_failures() -> None:
    """The cause may have passed: a busy machine, or no descriptors left."""
    for edition, tags in list(_builds.items()):
        if tags == _NO_ANSWER:
            _builds.pop(edition, None)


def _program() -> str:
    if path := find_program("sing-box"):
        return path
    raise Failure("sing-box is not installed: put `sing-box` on PATH")


def _shortcoming(node: Node) -> str | None:
    try:
        path = _program()
        status = os.stat(path)
    except (Failure, OSError) as error:
        return str(error)
    edition = path, status.st_ino, status.st_mtime_ns
    if (tags := _builds.get(edition)) is None:
        tags = _builds[edition] = _build_tags(path)
    if isinstance(tags, str):
        return tags
    for tag, purpose in sing_box.required_tags(node).items():
        if tag not in tags:
            return f"this sing-box lacks {tag}, which {purpose} needs: install a build with it"
    return None


def _build_tags(path: str) -> frozenset[str] | str:
    """The tags, or why this program is no use."""
    try:
        output = subprocess.run(
            launcher_command("program", path, "version"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=VERSION_TIMEOUT,
            cwd=os.sep,
            env=environment_for("plain"),
            check=True,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return _NO_ANSWER
    version = re.search(r"sing-box version v?(\d{1,4})\.(\d{1,4})", output)
    if version and (int(version[1]), int(version[2])) < OLDEST_VERSION:
        oldest = ".".join(map(str, OLDEST_VERSION))
        return f"sing-box {version[1]}.{version[2]} is too old: install {oldest} or later"
    return frozenset(re.findall(r"\w+", "".join(re.findall("(?m)^Tags:(.*)", output))))


SING_BOX: Final = Engine(
    name="sing-box",
    command=find_sing_box,
    objection=sing_box.objection,
    shortcoming=_shortcoming,
    child_config=sing_box.child_config,
    ready=re.compile(r"sing-box started"),
    complaint=re.compile(r"^FATAL|^panic|^fatal|^ERROR.*(x509|tls:|authentication)"),
    chatter=re.compile(rb"INFO"),
    bad_config_statuses=(1, 2),
)
