"""Reads the default routes, their gateways' MACs and the Wi-Fi names. It needs no root."""

import asyncio
import contextlib
import socket
import struct
import time
from collections.abc import Callable, Collection
from ipaddress import ip_address
from pathlib import Path

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from turnout.core import marks
from turnout.core.addresses import family_of
from turnout.core.networks import EVERYWHERE, UNIDENTIFIED, Attachment, KnownLink, Uplink
from turnout.upstream.netlink_linux import rereading

_MAIN_TABLE, _LOCAL_TABLE, _ETHERNET = 254, 255, 1
_NO_ARP, _CARRIER = 0x80, 0x10000
_RESOLVED = 0x9E  # the states of a neighbour whose MAC was learned or set by hand
_OWN_LINKS = "turnout"
_DISCARD_PORT = 9
_WAITS = (0.005, 0.02, 0.1)
# Links and neighbours; then addresses and routes of IPv4, and of IPv6.
_GROUPS = (1, 3, 5, 7, 9, 11)
_NEW_NEIGHBOUR, _LOST_NEIGHBOUR = 28, 29


def identify() -> Attachment:
    try:
        attachment, silent = _read()
        for index, uplink in silent:
            _solicit(index, uplink)
        for wait in _WAITS:
            if silent:
                time.sleep(wait)
                attachment, silent = _read()
    except (OSError, NetlinkError) as error:
        return Attachment(problem=f"the system did not say how it is connected ({error})")
    return attachment


@rereading
def _read() -> tuple[Attachment, list[tuple[int, Uplink]]]:
    """Also returns the uplinks whose gateway has not answered, each with its link's index."""
    with IPRoute() as netlink:
        links = {
            each["index"]: each
            for each in netlink.get_links()
            if each["flags"] & _CARRIER and not each.get("ifname").startswith(_OWN_LINKS)
        }
        defaults, reach = _routes(netlink, links)
        macs = {
            (each["ifindex"], each.get("dst")): each.get("lladdr")
            for each in netlink.get_neighbours()
            if each["state"] & _RESOLVED and each.get("lladdr")
        }
    problem = None if defaults else "this machine has no default route"
    uplinks, silent, with_macs = [], [], set()
    for index, gateway in sorted(defaults):
        link, name = links[index], links[index].get("ifname")
        has_mac = gateway and link["ifi_type"] == _ETHERNET and not link["flags"] & _NO_ARP
        is_wireless = Path("/sys/class/net", name, "phy80211").exists()
        mac = macs.get((index, gateway)) if has_mac else None
        uplink = Uplink(name, gateway or None, mac, _ssid(index) if is_wireless else None)
        uplinks.append(uplink)
        if mac:
            with_macs.add(index)
        elif has_mac:
            silent.append((index, uplink))
            problem = f"the router {gateway} on {name} has not answered"
        if is_wireless and uplink.ssid is None:
            problem = f"the Wi-Fi name on {name} cannot be read"
    known = []
    for index, link in links.items():
        name, networks = link.get("ifname"), frozenset(reach[index])
        if index in with_macs:
            neighbours = frozenset(mac for (at, _), mac in macs.items() if at == index)
            known.append(KnownLink(index, name, networks, neighbours))
        elif any(index == at for at, _ in defaults):
            known.append(KnownLink(index, name, EVERYWHERE))
        elif networks:
            known.append(KnownLink(index, name, networks))
    return Attachment(tuple(uplinks), tuple(known), problem), silent


def _routes(
    netlink: IPRoute, links: Collection[int]
) -> tuple[set[tuple[int, str]], dict[int, set[str]]]:
    """The default routes, as a link and a gateway, and where each link's other routes lead."""
    routes = [
        (route, hop.get("oif"), hop.get("gateway") or (hop.get("via") or {}).get("addr") or "")
        for family in (socket.AF_INET, socket.AF_INET6)
        for route in netlink.get_routes(family=family)
        for hop in route.get("multipath") or [route]
        if hop.get("oif") in links and route.get("table") != _LOCAL_TABLE
    ]
    defaults = {
        (index, gateway)
        for route, index, gateway in routes
        if not route["dst_len"] and route.get("table") == _MAIN_TABLE
    }
    reach: dict[int, set[str]] = {index: set() for index in links}
    for route, index, gateway in routes:
        if (index, gateway) not in defaults:
            anywhere = "::" if route["family"] == socket.AF_INET6 else "0.0.0.0"
            reach[index].add(f"{route.get('dst') or anywhere}/{route['dst_len']}")
    return defaults, reach


def _ssid(index: int) -> str | None:
    from pyroute2.iwutil import IW

    with contextlib.closing(IW()) as wireless:
        for each in wireless.get_interface_by_ifindex(index):
            if name := each.get_attr("NL80211_ATTR_SSID"):
                return name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    return None


def _solicit(index: int, uplink: Uplink) -> None:
    """The kernel asks for a gateway's MAC only when something is sent to it."""
    assert uplink.gateway is not None
    with socket.socket(family_of(uplink.gateway), socket.SOCK_DGRAM) as probe:
        with contextlib.suppress(PermissionError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, marks.SELF)
        with contextlib.suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, uplink.link.encode())
            scope = (0, index) if ":" in uplink.gateway else ()
            probe.sendto(b"", (uplink.gateway, _DISCARD_PORT, *scope))


class AttachmentWatcher:
    """Hears of each change that could make `attachment` untrue."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.attachment = UNIDENTIFIED
        self._on_change = on_change
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._socket.bind((0, sum(1 << (group - 1) for group in _GROUPS)))
        self._socket.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _read(self) -> None:
        try:
            if not self._matters(self._socket.recv(65536)):
                return
        except BlockingIOError:
            return
        except OSError:  # messages were lost
            pass
        self._on_change()

    def _matters(self, message: bytes) -> bool:
        """Neighbours age all the time. Only a new one matters, or a gateway's loss or change."""
        kind, index, state = struct.unpack_from("=4xH14xiH", message)
        if kind not in (_NEW_NEIGHBOUR, _LOST_NEIGHBOUR):
            return True
        is_resolved = kind == _NEW_NEIGHBOUR and bool(state & _RESOLVED)
        if self.attachment.problem:
            return is_resolved
        link = next((each for each in self.attachment.links if each.index == index), None)
        if link is None or not link.neighbours:
            return False
        for each in self.attachment.uplinks:
            if each.link != link.name or not (each.gateway and each.gateway_mac):
                continue
            if ip_address(each.gateway).packed in message:
                return not (is_resolved and _packed(each.gateway_mac) in message)
        return is_resolved and not any(_packed(mac) in message for mac in link.neighbours)


def _packed(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))
