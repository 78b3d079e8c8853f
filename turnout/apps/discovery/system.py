"""What discovery needs from an operating system."""

import sys
from collections.abc import Collection
from importlib import import_module
from typing import Protocol, cast

from turnout.apps.discovery.scan import Scan
from turnout.apps.model import App, Signs


class System(Protocol):
    def other_users(self, uids: Collection[int]) -> list[int]:
        """Whose personal applications count, beside those of this process's user."""

    def installed(self, scan: Scan, users: list[int]) -> list[App]: ...

    def running(self) -> list[Signs]:
        """What each process shows. Its first path or name is the program; none is a launcher."""

    def program_folders(self, users: list[int]) -> list[str]:
        """Where commands are looked for."""


def this_system() -> System:
    name = {"darwin": "darwin", "win32": "windows"}.get(sys.platform, "linux")
    return cast(System, import_module(f"turnout.apps.discovery.system_{name}"))
