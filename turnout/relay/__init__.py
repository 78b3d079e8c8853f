"""Moves bytes between two sockets."""

import sys

from turnout.relay.interface import Link, Relay

__all__ = ["Link", "Relay", "make_relay"]


def make_relay() -> Relay:
    """The fastest relay for this system. Call it inside the running loop."""
    if sys.platform == "linux":
        from turnout.relay.native_linux import NativeRelay

        return NativeRelay()
    from turnout.relay.portable import PortableRelay

    return PortableRelay()
