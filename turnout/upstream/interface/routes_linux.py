"""Reads another program's link, and keeps a routing table that leads into it.

Calls block, and need a thread with no uvloop.
"""

from collections.abc import Iterator
from socket import AF_INET, AF_INET6
from typing import Any, Final, NamedTuple

from turnout.core import marks
from turnout.upstream.netlink_linux import rereading
from turnout.upstream.wireguard.routes_linux import FIRST_TABLE, Slot, Ways, families, open_netlink

USUAL_MTU: Final = 1500

_MAX_MTU = 65_535
_UP, _RUNNING, _NO_NEIGHBOURS = 0x1, 0x40, 0x10 | 0x80  # the last is point-to-point, or no ARP
_LINK_SCOPE, _TENTATIVE = 253, 0x40
_UNICAST, _LOCAL_TABLE = 1, 255
_EVERYWHERE: dict[int, str] = {AF_INET: "0.0.0.0/0", AF_INET6: "::/0"}


class LinkState(NamedTuple):
    problem: str | None
    number: int = 0  # its index, which is another once it has been made again
    mtu: int = USUAL_MTU
    families: frozenset[int] = frozenset()  # those in which it has an address


@rereading
def follow(name: str, slot: Slot | None) -> LinkState:
    """Reads the link, and makes the slot's table match it."""
    with open_netlink() as netlink:
        link = next((each for each in netlink.get_links() if each.get("ifname") == name), None)
        state = _state(netlink, name, link)
        if slot is None:
            return state
        ways = {
            family: _ways(netlink, link, family) if family in state.families else {}
            for family in families()
        }
        slot.lead_to(netlink, state.number, ways)
        return state


def _state(netlink: Any, name: str, link: Any) -> LinkState:
    if link is None:
        return LinkState(f"there is no link {name}")
    index, mtu = link["index"], min(link.get("mtu"), _MAX_MTU)
    if link["flags"] & (_UP | _RUNNING) != _UP | _RUNNING:
        return LinkState(f"the link {name} is down", index, mtu)
    held = frozenset(
        each["family"]
        for each in netlink.get_addr(index=index)
        if each["scope"] < _LINK_SCOPE and not each["flags"] & _TENTATIVE
    )
    return LinkState(None if held else f"the link {name} has no address", index, mtu, held)


def _ways(netlink: Any, link: Any, family: int) -> Ways:
    """The link's own routes, from any table. The rest goes to the router of the widest one."""
    everywhere = _EVERYWHERE[family]
    if link["flags"] & _NO_NEIGHBOURS:
        return {everywhere: None}
    ways: Ways = {}
    for _, _, network, router in sorted(_routes(netlink, link["index"], family), key=_rank):
        ways.setdefault(network, router)
    ways.setdefault(everywhere, next(filter(None, ways.values()), None))
    return ways


def _rank(route: tuple[int, int, str, str | None]) -> tuple[int, int]:
    return route[:2]


def _routes(netlink: Any, index: int, family: int) -> Iterator[tuple[int, int, str, str | None]]:
    """Each one's prefix length, metric, network and router."""
    ours = range(FIRST_TABLE, FIRST_TABLE + len(marks.EXITS))
    for route in netlink.get_routes(family=family):
        table, length = route.get("table"), route["dst_len"]
        if route["type"] != _UNICAST or table == _LOCAL_TABLE or table in ours:
            continue
        network = f"{route.get('dst')}/{length}" if length else _EVERYWHERE[family]
        for hop in route.get("multipath") or [route]:
            if hop.get("oif") == index:
                yield length, route.get("priority") or 0, network, hop.get("gateway")
