"""Finds the links and addresses on which the web app may serve the LAN."""

import socket
from collections.abc import Collection
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

from pyroute2 import IPRoute

from turnout.upstream.netlink_linux import rereading

_ETHERNET, _LOOPBACK = 1, 772  # ARPHRD_*
_TUNNEL_KINDS = {"tun", "vxlan", "geneve", "gretap", "ip6gretap", "erspan", "ip6erspan"}
_UNUSABLE = 0x40 | 0x01  # tentative; temporary, if it is IPv6
_CHANGES = 0x1 | 0x10 | 0x40 | 0x100 | 0x400  # links, and each family's addresses and routes


@dataclass(frozen=True, slots=True)
class Link:
    name: str
    index: int
    is_tunnel: bool
    is_bridge: bool
    is_uplink: bool
    addresses: tuple[str, ...]
    networks: tuple[str, ...]
    routers: frozenset[str]


class Place(NamedTuple):
    """Where one listener is bound."""

    address: str
    link: str
    link_index: int  # a link that is made anew has another


def change_socket() -> socket.socket:
    """Becomes readable when a link, an address or a route changes."""
    changes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    changes.bind((0, _CHANGES))
    changes.setblocking(False)
    return changes


@rereading
def read_links() -> list[Link]:
    """Blocks, and needs a thread with no uvloop."""
    with IPRoute() as netlink:
        links, addresses = list(netlink.get_links()), list(netlink.get_addr())
        # In any table, and also the two halves that a VPN client puts in a default's place.
        ways_out = [
            (hop.get("oif"), hop.get("gateway") or "")
            for family in (socket.AF_INET, socket.AF_INET6)
            for route in netlink.get_routes(family=family)
            if route["dst_len"] <= 1
            for hop in route.get("multipath") or [route]
        ]
    return [_link(each, addresses, ways_out) for each in links]


def _link(link: Any, addresses: list[Any], ways_out: list[tuple[int, str]]) -> Link:
    index, kind = link["index"], link.get(("linkinfo", "kind"))
    own = [
        (each.get("local") or each.get("address"), each["prefixlen"])
        for each in addresses
        if each["index"] == index
        and (each["family"] == socket.AF_INET or not each["flags"] & _UNUSABLE)
        and not each.get("address").startswith("fe80:")
    ]
    routers = frozenset(router for way, router in ways_out if way == index)
    return Link(
        link.get("ifname"),
        index,
        is_tunnel=link["ifi_type"] not in (_ETHERNET, _LOOPBACK) or kind in _TUNNEL_KINDS,
        is_bridge=kind == "bridge",
        is_uplink=bool(routers),
        addresses=tuple(address for address, _ in own),
        networks=tuple(str(ip_network(each, strict=False)) for each in own),
        routers=routers,
    )


class Lan:
    """Tells the LAN from the rest. A link that has led to the internet stays an uplink."""

    def __init__(self) -> None:
        self._links: dict[str, Link] = {}
        self._routers: dict[str, frozenset[str]] = {}  # of each link that is or was an uplink

    def update(self, links: Collection[Link]) -> None:
        self._links = {link.name: link for link in links}
        self._routers |= {link.name: link.routers for link in links if link.is_uplink}

    def places(self, wanted: str, lan: Collection[str], exits: Collection[str]) -> list[Place]:
        """Where to listen for `web.address`, the best for a link first.

        `lan` is `gateway.lan`, and `exits` are the links of nodes.
        """
        parsed = ip_address(wanted)
        if parsed.is_loopback:
            return [Place(wanted, "lo", self._links["lo"].index)]
        places = []
        for link in sorted(self._links.values(), key=lambda link: link.is_bridge):
            is_other = link.name in self._routers or link.is_tunnel or link.name == "lo"
            if link.name in exits or (is_other and link.name not in lan):
                continue
            for address in map(ip_address, link.addresses):
                is_lan = link.name in lan if lan else address.is_private
                is_covered = parsed.is_unspecified and address.version <= parsed.version
                if address == parsed or (is_covered and is_lan):
                    places.append(Place(str(address), link.name, link.index))
        return sorted(places, key=lambda place: ":" in place.address)

    def why_nowhere(self, wanted: str) -> str:
        if ip_address(wanted).is_unspecified:
            return "this machine has no address on a LAN yet; `gateway.lan` names the LAN's links"
        for link in self._links.values():
            if ip_address(wanted) in map(ip_address, link.addresses):
                return (
                    f"{wanted} is on {link.name}, which is not a link to the LAN alone; "
                    "if your devices are there, name it in `gateway.lan`"
                )
        return f"this machine does not have the address {wanted} yet"

    def admits(self, place: Place, peer: str) -> bool:
        """On a link that is the uplink too, only neighbours: the rest came through its router."""
        if place.link not in self._routers or place.link == "lo":
            return True
        link = self._links.get(place.link)
        if link is None or peer in self._routers[place.link]:
            return False
        return any(ip_address(peer) in ip_network(network) for network in link.networks)
