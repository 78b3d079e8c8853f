"""Picks this platform's way to mark sockets and to watch a child."""

import sys

if sys.platform == "linux":
    from turnout.upstream.system_linux import can_mark, has_clients, set_mark
else:
    from turnout.upstream.system_portable import can_mark, has_clients, set_mark

__all__ = ["can_mark", "has_clients", "set_mark"]
