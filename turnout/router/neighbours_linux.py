"""The kernel's neighbour table. Calls block, and need a thread with no uvloop."""

import contextlib
import socket
import time

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from turnout.core import marks
from turnout.core.addresses import family_of
from turnout.router.local_linux import prefix_towards
from turnout.router.neighbours import Remote

_DISCARD_PORT = 9
_WAITS = (0.005, 0.02, 0.1)
_NO_ARP = 0x80
_WIDEST_NETWORK = 7  # fc00::/7. A shorter prefix stands in for a default route


def look_up(address: str) -> str | Remote | None:
    """The host's MAC, or why it has none here. None if it cannot be found."""
    with contextlib.suppress(OSError, NetlinkError), IPRoute() as netlink:
        for wait in (0, *_WAITS):
            time.sleep(wait)
            for each in netlink.get_neighbours(family=family_of(address), dst=address):
                if mac := each.get("lladdr"):
                    return str(mac)
            if not wait:
                if _is_remote(netlink, address):
                    is_named = prefix_towards(address) >= _WIDEST_NETWORK
                    return Remote.ROUTED if is_named else Remote.BY_DEFAULT
                _solicit(address)
    return None


def _is_remote(netlink: IPRoute, address: str) -> bool:
    """Whether the way there is through a router, or a link without MACs such as a VPN's."""
    if address.startswith("fe80:"):  # the kernel would choose any link
        return False
    route = netlink.route("get", dst=address)[0]
    if route.get("gateway") or route.get("via"):
        return True
    return any(link["flags"] & _NO_ARP for link in netlink.get_links(route.get("oif")))


def _solicit(address: str) -> None:
    """A host that has only sent to us is not in the table until something is sent to it."""
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        with contextlib.suppress(PermissionError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, marks.SELF)
        probe.sendto(b"", (address, _DISCARD_PORT))
