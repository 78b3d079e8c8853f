"""Picks this platform's way to find owners."""

import sys

from turnout.apps.process_model import ResolverClients, System


def open_system() -> System | None:
    """None where owners cannot be found."""
    if sys.platform == "linux":
        from turnout.apps.owner_system_linux import LinuxSystem

        return LinuxSystem()
    if sys.platform == "darwin":
        from turnout.apps.kernel_darwin import Kernel
        from turnout.apps.owner_system_darwin import DarwinSystem

        return DarwinSystem(Kernel())
    from turnout.apps.owner_system_portable import PortableSystem

    return PortableSystem()


def open_resolver_clients() -> ResolverClients | None:
    """None where they cannot be found."""
    if sys.platform == "linux":
        from turnout.apps.resolved_linux import ResolvedClients

        return ResolvedClients()
    return None
