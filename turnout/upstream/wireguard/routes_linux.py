"""A WireGuard link with its addresses, table and policy rules.

Calls block, and those that use netlink need a thread with no uvloop.
"""

import contextlib
import errno
import fcntl
import os
import socket
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from socket import AF_INET, AF_INET6
from typing import Any, Final

from turnout.core import marks
from turnout.core.addresses import family_of
from turnout.core.errors import Failure
from turnout.upstream.netlink_linux import is_for, priority_for, rereading

SOCKET_FOLDER: Final = Path("/var/run/wireguard")
FIRST_TABLE: Final = 7421

Ways = dict[str, str | None]  # each network's router, or None if it is on the link

_TUN_DEVICE = "/dev/net/tun"
_MAIN = 254
_EXIT_PRIORITY = 4202  # unless another rule has to be outranked
_LINK_METRIC, _FLOOR_METRIC = 10, 4096
_UNREACHABLE = 7
_ON_LINK = 4
_IFF_UP = 1
_IFA_F_NODAD, _IFA_F_NOPREFIXROUTE = 0x2, 0x200
_TUNSETIFF, _TUNSETPERSIST, _IFF_TUN = 0x400454CA, 0x400454CB, 1
_SEND_REDIRECTS = Path("/proc/sys/net/ipv4/conf/all/send_redirects")

_redirects_lock = threading.Lock()


class Slot:
    """The use of one exit mark, which decides the link's name and table.

    An abstract socket is the claim: it belongs to one network namespace and ends with its
    process, so whatever is found in a slot that could be claimed is a leftover.
    """

    def __init__(self, mark: int, claim: socket.socket) -> None:
        self.mark, self.link = mark, _link_name(mark)
        self.entrance = self.link  # the link by which its answers come
        self.control = SOCKET_FOLDER / f"{self.link}.sock"
        self._table = FIRST_TABLE + marks.EXITS.index(mark)
        self._claim: socket.socket | None = claim
        self._lock = threading.Lock()  # a cancelled caller's thread runs on

    @classmethod
    def claim(cls, mark: int) -> "Slot | None":
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0{_link_name(mark)}")
        except OSError:
            claim.close()
            return None
        return cls(mark, claim)

    @rereading
    def ensure(self, in_kernel: bool, addresses: Sequence[str], mtu: int) -> list[str]:
        """Makes the kernel match, and returns what was missing."""
        with self._lock, open_netlink() as netlink:
            if self._claim is None:
                return []
            missing = []
            if not self.index():
                missing.append("link")
                if in_kernel:
                    netlink.link("add", ifname=self.link, kind="wireguard")
                else:
                    _make_tun(self.link)
            index = self.index()
            link = netlink.get_links(index)[0]
            if link.get("mtu") != mtu:
                netlink.link("set", index=index, mtu=mtu)
            self._tune(any(":" in address for address in addresses))
            if not link["flags"] & _IFF_UP:
                missing.append("link")
                with _keeping_redirects():
                    netlink.link("set", index=index, state="up")
            held = {each.get("address") for each in netlink.get_addr(index=index)}
            for address in addresses:
                if address not in held:
                    missing.append("address")
                    netlink.addr(
                        "replace",
                        index=index,
                        address=address,
                        prefixlen=128 if ":" in address else 32,
                        flags=_IFA_F_NODAD | _IFA_F_NOPREFIXROUTE,
                    )
            for family in families():
                carried = any(family_of(address) == family for address in addresses)
                missing += self._ensure_routes(netlink, family, index if carried else None)
                missing += self._ensure_rules(netlink, family)
            return list(dict.fromkeys(missing))

    def lead_to(self, netlink: Any, index: int, ways: Mapping[int, Ways]) -> None:
        """Routes the mark into another program's link, by each family's `ways`."""
        with self._lock:
            if self._claim is None:
                return
            for family, wanted in ways.items():
                self._ensure_routes(netlink, family, None)
                self._ensure_rules(netlink, family)
                held = self._ways(netlink, family)
                place = {"family": family, "table": self._table, "priority": _LINK_METRIC}
                for network, router in wanted.items():
                    if held.get(network) != (index, router):
                        hop = {"gateway": router, "flags": _ON_LINK} if router else {}
                        netlink.route("replace", dst=network, oif=index, **place, **hop)
                for network in held.keys() - wanted.keys():
                    _delete(netlink.route, dst=network, **place)

    def _ways(self, netlink: Any, family: int) -> dict[str, tuple[int, str | None]]:
        """The link and the router for each network in the table."""
        anywhere = "::" if family == AF_INET6 else "0.0.0.0"
        return {
            f"{r.get('dst') or anywhere}/{r['dst_len']}": (r.get("oif"), r.get("gateway"))
            for r in netlink.route("dump", family=family, table=self._table)
            if r.get("priority") == _LINK_METRIC
        }

    def index(self) -> int:
        try:
            return socket.if_nametoindex(self.link)
        except OSError:
            return 0

    def release(self) -> None:
        """Removes all that the slot holds. The link goes last, as the sign that there is more."""
        with self._lock:
            claim, self._claim = self._claim, None
            if claim is None:
                return
            with claim, open_netlink() as netlink:
                for family in families():
                    for place in self._places(netlink.get_rules(family=family)):
                        self._delete_rule(netlink, family, *place)
                    table = {"family": family, "table": self._table}
                    for network in self._ways(netlink, family):
                        _delete(netlink.route, dst=network, priority=_LINK_METRIC, **table)
                    _delete(netlink.route, dst_len=0, priority=_FLOOR_METRIC, **table)
                with contextlib.suppress(OSError):
                    self.control.unlink()
                if index := self.index():
                    _delete(netlink.link, index=index)

    def _tune(self, ipv6: bool) -> None:
        # Replies have sources that the main table routes elsewhere.
        settings = [("ipv4", "rp_filter", "2")]
        if Path("/proc/sys/net/ipv6/conf", self.link).exists():
            settings += [("ipv6", "addr_gen_mode", "1"), ("ipv6", "disable_ipv6", f"{not ipv6:d}")]
        for family, key, value in settings:
            setting = Path("/proc/sys/net", family, "conf", self.link, key)
            if setting.read_text().strip() != value:
                setting.write_text(value)

    def _ensure_routes(self, netlink: Any, family: int, index: int | None) -> list[str]:
        # The floor outlasts the link, so that marked packets never fall through to main.
        wanted: dict[int, dict[str, int]] = {_FLOOR_METRIC: {"type": _UNREACHABLE}}
        if index is not None:
            wanted[_LINK_METRIC] = {"oif": index}
        for route in list(netlink.route("dump", family=family, table=self._table)):
            wanted.pop(route.get("priority"), None)
        for metric, way in wanted.items():
            netlink.route(
                "replace", family=family, dst_len=0, table=self._table, priority=metric, **way
            )
        return ["route"] if wanted else []

    def _ensure_rules(self, netlink: Any, family: int) -> list[str]:
        found = list(netlink.get_rules(family=family))
        rules = self._rules(priority_for(self.mark, _EXIT_PRIORITY, found))
        wanted = {(rule["priority"], rule["table"]): rule for rule in rules}
        held = self._places(found)
        for place in wanted.keys() - held:
            netlink.rule("add", family=family, action="to_tbl", **wanted[place])
        for place in held - wanted.keys():
            self._delete_rule(netlink, family, *place)
        return [] if {table for _, table in held} >= {_MAIN, self._table} else ["policy rule"]

    def _places(self, rules: Iterable[Any]) -> set[tuple[int, int]]:
        """The priority and the table of each rule that is this slot's."""
        return {(r.get("priority"), r.get("table")) for r in rules if is_for(r, self.mark)}

    def _delete_rule(self, netlink: Any, family: int, priority: int, table: int) -> None:
        marked = {"fwmark": self.mark, "fwmask": marks.MASK}
        _delete(netlink.rule, family=family, priority=priority, table=table, **marked)

    def _rules(self, priority: int) -> list[dict[str, Any]]:
        marked = {"fwmark": self.mark, "fwmask": marks.MASK}
        return [
            # With src_valid_mark on, as other VPNs set it, a guest's source is checked by its mark.
            {"priority": priority - 1, "table": _MAIN, "iifname": self.entrance, **marked},
            {"priority": priority, "table": self._table, **marked},
        ]


@rereading
def remove_leftovers() -> None:
    """Removes what a dead daemon left in this namespace. A living one's links stay."""
    with open_netlink() as netlink:
        rules = [rule for family in families() for rule in netlink.get_rules(family=family)]
        tables = {route.get("table") for route in netlink.route("dump")}
    ruled = {rule.get("fwmark") for rule in rules if rule.get("fwmask") == marks.MASK}
    links = {name for _, name in socket.if_nameindex()}
    for table, mark in enumerate(marks.EXITS, FIRST_TABLE):
        name = _link_name(mark)
        used = mark in ruled or table in tables or name in links
        if (used or os.path.exists(SOCKET_FOLDER / f"{name}.sock")) and (slot := Slot.claim(mark)):
            slot.release()


def has_links() -> bool:
    """Cheap, and needs no pyroute2."""
    names = {name for _, name in socket.if_nameindex()}
    return any(_link_name(mark) in names for mark in marks.EXITS)


def has_tun() -> bool:
    return os.access(_TUN_DEVICE, os.R_OK | os.W_OK)


def families() -> list[int]:
    return [AF_INET, AF_INET6] if os.path.exists("/proc/sys/net/ipv6") else [AF_INET]


def _link_name(mark: int) -> str:
    """It holds the namespace's number, since all namespaces share wireguard-go's socket folder."""
    namespace = os.stat("/proc/thread-self/ns/net").st_ino & 0xFFFFFF
    return f"turnout{namespace:06x}{mark >> 24:02x}"


def _make_tun(name: str) -> None:
    """Persistent, so that the link and the flows on it outlive a restart of wireguard-go."""
    with open(_TUN_DEVICE, "r+b", buffering=0) as device:
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN))
        fcntl.ioctl(device, _TUNSETPERSIST, 1)


@contextlib.contextmanager
def _keeping_redirects() -> Iterator[None]:
    """The kernel's WireGuard turns off the whole machine's ICMP redirects as a link comes up."""
    with _redirects_lock:
        before = _SEND_REDIRECTS.read_text()
        yield
        if _SEND_REDIRECTS.read_text() != before:
            _SEND_REDIRECTS.write_text(before)


def _delete(request: Any, **what: Any) -> None:
    from pyroute2.netlink.exceptions import NetlinkError

    try:
        request("del", **what)
    except NetlinkError as error:
        if error.code not in (errno.ENOENT, errno.ESRCH, errno.ENODEV):
            raise


@contextlib.contextmanager
def open_netlink() -> Iterator[Any]:
    from pyroute2 import IPRoute
    from pyroute2.netlink.exceptions import NetlinkError

    try:
        with IPRoute() as netlink:
            yield netlink
    except NetlinkError as error:
        raise Failure(f"cannot change a node's link or routes: {error.args[-1]}") from None
    except OSError as error:
        raise Failure(f"cannot change a node's link or routes: {error}") from None
