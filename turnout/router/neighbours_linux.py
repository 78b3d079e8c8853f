"""The kernel's neighbour table. Calls block, and need a thread with no uvloop."""

import contextlib
import socket
import time

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from turnout.core import marks
from turnout.core.addresses import family_of

_DISCARD_PORT = 9
_WAITS = (0.005, 0.02, 0.1)


def look_up(address: str) -> str | None:
    with contextlib.suppress(OSError, NetlinkError), IPRoute() as netlink:
        for wait in (0, *_WAITS):
            time.sleep(wait)
            for each in netlink.get_neighbours(family=family_of(address), dst=address):
                if mac := each.get("lladdr"):
                    return str(mac)
            if not wait:
                if any(route.get("gateway") for route in netlink.route("get", dst=address)):
                    break
                _solicit(address)
    return None


def _solicit(address: str) -> None:
    """A host that has only sent to us is not in the table until something is sent to it."""
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        with contextlib.suppress(PermissionError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, marks.SELF)
        probe.sendto(b"", (address, _DISCARD_PORT))
