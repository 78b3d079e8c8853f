"""Reads how the machine is connected. Calls block, and need a thread with no uvloop."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from ipaddress import ip_network
from pathlib import Path
from socket import AF_INET, AF_INET6
from typing import Any, NamedTuple

from pyroute2 import IPRoute

from turnout.core.addresses import WIREGUARD_PORT, Endpoint, unpack
from turnout.tun.addressing import Network
from turnout.upstream.netlink_linux import rereading

_MAIN, _LOCAL = 254, 255
_OWN_LINKS = "turnout"
_LISTENING = "0A"


@dataclass(frozen=True, slots=True)
class Link:
    name: str
    kind: str | None
    mtu: int
    networks: tuple[str, ...]  # on-link, without the link-local ones


@dataclass(frozen=True, slots=True)
class Survey:
    links: tuple[Link, ...]
    uplinks: tuple[str, ...]  # the links that have a default route
    attachment: frozenset[tuple[str, ...]]  # changes when the machine joins another network
    routes: frozenset[Network] = field(compare=False)
    routes_by_source: bool = False  # an IPv6 default route holds for some sources alone
    routers: tuple[str, ...] = ()  # the next hops of the default routes


class OpenSocket(NamedTuple):
    local: Endpoint
    remote: Endpoint
    listening: bool
    uid: int
    inode: int

    @property
    def in_kernel(self) -> bool:
        return not self.inode


@rereading
def survey() -> Survey:
    with IPRoute() as netlink:
        links = {
            each["index"]: each
            for each in netlink.get_links()
            if not each.get("ifname").startswith(_OWN_LINKS)
        }
        addresses = [each for each in netlink.get_addr() if each["index"] in links]
        routes = [
            route
            for family in (AF_INET, AF_INET6)
            for route in netlink.get_routes(family=family)
            if route.get("table") != _LOCAL
        ]
    defaults = {
        (links[hop.get("oif")].get("ifname"), hop.get("gateway") or "")
        for route in routes
        if route["dst_len"] == 0 and route.get("table") == _MAIN
        for hop in route.get("multipath") or [route]
        if hop.get("oif") in links
    }
    uplinks = {name for name, _ in defaults}
    sources = {
        (each.get("address"),)
        for each in addresses
        if each["family"] == AF_INET and links[each["index"]].get("ifname") in uplinks
    }
    return Survey(
        links=tuple(_link(each, addresses) for each in links.values()),
        uplinks=tuple(sorted(uplinks)),
        attachment=frozenset(defaults | sources),
        routes=frozenset(
            ip_network((route.get("dst"), route["dst_len"]), strict=False)
            for route in routes
            if route["dst_len"] and route.get("oif") in links
        ),
        routes_by_source=any(route["src_len"] and not route["dst_len"] for route in routes),
        routers=tuple(sorted({router for _, router in defaults if router})),
    )


def open_sockets(transport: str) -> Iterator[OpenSocket]:
    for suffix in ("", "6"):
        path = Path("/proc/net", transport + suffix)
        with contextlib.suppress(FileNotFoundError), path.open() as table:
            next(table)  # the headings
            for line in table:
                fields = line.split()
                local, remote = map(_endpoint, fields[1:3])
                yield OpenSocket(
                    local, remote, fields[3] == _LISTENING, int(fields[7]), int(fields[9])
                )


def client_udp_ports() -> frozenset[int]:
    """Ports on which what arrives is more likely a reply than someone's request."""
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    return frozenset(
        each.local[1]
        for each in open_sockets("udp")
        if each.remote[1]
        or (low <= each.local[1] <= high and not each.in_kernel and each.local[1] != WIREGUARD_PORT)
    )


def _link(link: Any, addresses: list[Any]) -> Link:
    networks = {
        ip_network((each.get("address"), each["prefixlen"]), strict=False)
        for each in addresses
        if each["index"] == link["index"]
    }
    return Link(
        link.get("ifname"),
        link.get(("linkinfo", "kind")),
        link.get("mtu"),
        tuple(sorted(str(network) for network in networks if not network.is_link_local)),
    )


def _endpoint(text: str) -> Endpoint:
    digits, _, port = text.partition(":")
    words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
    return unpack(b"".join(word.to_bytes(4, sys.byteorder) for word in words)), int(port, 16)
