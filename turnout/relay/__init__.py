"""Moves bytes between two sockets."""

import logging
import sys

from turnout.relay.interface import Relay

__all__ = ["Relay", "make_relay"]


def make_relay() -> Relay:
    """The fastest relay for this system. Call it inside the running loop."""
    if sys.platform == "linux":
        try:
            from turnout.relay.native_linux import NativeRelay
        except ModuleNotFoundError:
            logging.getLogger(__name__).warning(
                "the native relay was not built; using a slower one"
            )
        else:
            return NativeRelay()
    from turnout.relay.portable import PortableRelay

    return PortableRelay()
