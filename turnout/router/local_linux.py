"""Asks the routing table where a packet would go."""

import socket
import struct

from turnout.core.addresses import family_of, pack

_NEW_ROUTE, _GET_ROUTE, _REQUEST, _DESTINATION, _LINK = 24, 26, 1, 1, 4
_TYPE_OFFSET = 16 + 7
_HEARD_HERE = (2, 3, 4, 5)  # local, broadcast, anycast, multicast


def is_routed_here(address: str, link: int = 0) -> bool:
    packed = pack(address)
    route = struct.pack("=BB10x", family_of(address), 8 * len(packed))
    body = route + struct.pack("=HH", 4 + len(packed), _DESTINATION) + packed
    if link:
        body += struct.pack("=HHI", 8, _LINK, link)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("=IHH8x", 16 + len(body), _GET_ROUTE, _REQUEST) + body)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # it answers within the send
    return struct.unpack_from("=H", reply, 4)[0] == _NEW_ROUTE and (
        reply[_TYPE_OFFSET] in _HEARD_HERE
    )
