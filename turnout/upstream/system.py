"""Picks this platform's way to mark and bind sockets, and to watch a child."""

import sys

if sys.platform == "linux":
    from turnout.upstream.system_linux import bind_to_link, can_mark, cpu_use, has_clients, set_mark
else:
    from turnout.upstream.system_portable import (
        bind_to_link,
        can_mark,
        cpu_use,
        has_clients,
        set_mark,
    )

__all__ = ["bind_to_link", "can_mark", "cpu_use", "has_clients", "set_mark"]
