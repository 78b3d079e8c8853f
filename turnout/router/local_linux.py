"""Asks the routing table where a packet would go."""

import functools
import socket
import struct
import sys
import time

from turnout.core.addresses import family_of, pack, unpack
from turnout.firewall.netlink import attribute, attributes

_NEW_ROUTE, _GET_ROUTE, _REQUEST = 24, 26, 1
_DESTINATION, _LINK, _SOURCE, _MARK = 1, 4, 7, 16
_PREFIX_OFFSET, _TYPE_OFFSET, _FIELDS_OFFSET = 16 + 1, 16 + 7, 16 + 12
_AS_IN_THE_TABLE = 0x2000  # RTM_F_FIB_MATCH
_HEARD_HERE = (2, 3, 4, 5)  # local, broadcast, anycast, multicast


def is_routed_here(address: str, link: int = 0) -> bool:
    route = _route_to(address, attribute(_LINK, struct.pack("=I", link)) if link else b"")
    return route is not None and route[_TYPE_OFFSET] in _HEARD_HERE


def way_towards(address: str, mark: int) -> tuple[int, str]:
    """The link's index and the source address that a socket would get; 0 and "" if none."""
    try:
        return _way_towards(address, mark, int(time.monotonic()))
    except OSError:
        return 0, ""


@functools.lru_cache(maxsize=256)
def _way_towards(address: str, mark: int, _second: int) -> tuple[int, str]:
    route = _route_to(address, attribute(_MARK, struct.pack("=I", mark))) or b""
    fields = attributes(route[_FIELDS_OFFSET:])
    source = unpack(fields[_SOURCE]) if _SOURCE in fields else ""
    return int.from_bytes(fields.get(_LINK, b""), sys.byteorder), source


def prefix_towards(address: str) -> int:
    """The prefix length of the route that matches; 0 if there is none."""
    route = _route_to(address, b"", _AS_IN_THE_TABLE)
    return route[_PREFIX_OFFSET] if route else 0


def _route_to(address: str, fields: bytes, flags: int = 0) -> bytes | None:
    packed = pack(address)
    body = struct.pack("=BB6xI", family_of(address), 8 * len(packed), flags)
    body += attribute(_DESTINATION, packed) + fields
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("=IHH8x", 16 + len(body), _GET_ROUTE, _REQUEST) + body)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # it answers within the send
    return reply if struct.unpack_from("=H", reply, 4)[0] == _NEW_ROUTE else None
