"""Picks this platform's way to find owners."""

import sys

from turnout.apps.process_model import System


def open_system() -> System | None:
    """None where owners cannot be found."""
    if sys.platform == "linux":
        from turnout.apps.owner_system_linux import LinuxSystem

        return LinuxSystem()
    return None
