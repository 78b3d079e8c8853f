"""The TUN's addresses, routes and policy rules, and the rules that block at shutdown.

Calls block, and need a thread with no uvloop.
"""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator, Sequence
from ipaddress import ip_address, summarize_address_range
from pathlib import Path
from socket import AF_INET, AF_INET6
from typing import Any

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from turnout.core import marks
from turnout.core.errors import Failure
from turnout.firewall import sysctl_linux
from turnout.firewall.policy import Range
from turnout.tun.addressing import TunAddress
from turnout.tun.device_linux import NAME
from turnout.upstream.netlink_linux import priority_for, rereading, was_interrupted

TABLE = 7420
MTU = 65_535
_MAIN = 254
STEERING_PRIORITY = 4200  # unless another rule has to be outranked
_LAST_RESORT_PRIORITY = 32_900  # after main and default
_NO_ROUTE_PRIORITY = 32_901  # its own, since a mark of 0 matches any rule when one is deleted
_PRIORITIES = (_LAST_RESORT_PRIORITY, _NO_ROUTE_PRIORITY)
_NO_DNS_PRIORITY, _PRIVATE_PRIORITY, _BLOCK_PRIORITY = 4196, 4197, 4198
_IFA_F_NODAD = 2
_IFF_UP = 1


def ipv6_available() -> bool:
    """Asked of loopback, which every packet for a listener of ours crosses."""
    return sysctl_linux.read("ipv6/conf/lo/disable_ipv6") == "0"


@rereading
def ensure(addresses: Sequence[TunAddress], steer: bool, by_source: bool = False) -> list[str]:
    """Makes the kernel match, and returns what was missing. Without `steer`, only the link.

    `by_source` says that an IPv6 default route names its source.
    """
    with _netlink() as netlink:
        link = next(iter(netlink.get_links(ifname=NAME)), None)
        if link is None:
            raise Failure(f"the link {NAME} has been deleted")
        index, missing = link["index"], []
        if not link["flags"] & _IFF_UP or link.get("mtu") != MTU:
            missing.append("the link")
            netlink.link("set", index=index, mtu=MTU, txqlen=4096, state="up")
        # Replies come out of the TUN with sources that are routed elsewhere.
        _set_on_link("ipv4", "rp_filter", "2")
        if not ipv6_available():
            addresses = addresses[:1]
        if len(addresses) > 1:
            _set_on_link("ipv6", "disable_ipv6", "0")
        held = {each.get("address") for each in netlink.get_addr(index=index)}
        for address in addresses:
            length = address.network.prefixlen
            subnet = {"table": _MAIN, "oif": index, "dst_len": length}
            if address.own in held and not list(
                netlink.route("dump", family=_family(address), **subnet)
            ):
                # The kernel makes the subnet's route only along with the address.
                netlink.addr("del", index=index, address=address.own, prefixlen=length)
                held.remove(address.own)
            if address.own not in held:
                missing.append("an address or its route")
                netlink.addr(
                    "replace",
                    index=index,
                    address=address.own,
                    prefixlen=length,
                    flags=_IFA_F_NODAD,
                )
        if not steer:
            _remove_rules(netlink, _is_gateway_rule)
            return missing
        for address in addresses:
            family = _family(address)
            if not list(netlink.route("dump", family=family, table=TABLE)):
                missing.append("a route")
                netlink.route("replace", family=family, dst_len=0, oif=index, table=TABLE)
            found = list(netlink.get_rules(family=family))
            if _ensure_rules(netlink, family, found):
                missing.append("a policy rule")
            present = set(map(_identity, found))
            # In a family with no default route, `connect` would fail before any hook saw the flow.
            # But the kernel picks a source for a route that names one only after such a failure.
            is_wanted = not (by_source and family == AF_INET6)
            if is_wanted != ((_NO_ROUTE_PRIORITY, TABLE, 0) in present):
                netlink.rule(
                    "add" if is_wanted else "del",
                    family=family,
                    action="to_tbl",
                    priority=_NO_ROUTE_PRIORITY,
                    table=TABLE,
                    fwmark=0,
                    fwmask=marks.MASK,
                )
        return list(dict.fromkeys(missing))


@rereading
def remove() -> None:
    """The rest goes with the device."""
    with _netlink() as netlink:
        _remove_rules(netlink, _is_gateway_rule)


def block(private: Sequence[Range]) -> None:
    """Leaves routes only to `private`, and none to port 53. No flush of the firewall lifts that."""
    families = {4: AF_INET} | ({6: AF_INET6} if ipv6_available() else {})
    with _netlink() as netlink:
        add = functools.partial(netlink.rule, "add", fwmark=0, fwmask=marks.MASK)
        for first, last in private:
            for network in summarize_address_range(ip_address(first), ip_address(last)):
                if family := families.get(network.version):
                    to = {"dst": str(network.network_address), "dst_len": network.prefixlen}
                    add(family=family, priority=_PRIVATE_PRIORITY, table=_MAIN, **to)
        for family in families.values():
            add(family=family, priority=_NO_DNS_PRIORITY, action="unreachable", dport_range="53:53")
            add(family=family, priority=_BLOCK_PRIORITY, action="unreachable")


@rereading
def unblock() -> None:
    with _netlink() as netlink:
        _remove_rules(netlink, _is_blocking_rule)


def _ensure_rules(netlink: Any, family: int, found: Sequence[Any]) -> bool:
    """Keeps the steering ahead of other programs' rules. Returns whether a rule was missing."""
    steering = priority_for(marks.ASK, STEERING_PRIORITY, found)
    wanted = {_identity(rule): rule for rule in _rules(steering)}
    held = {_identity(rule): rule for rule in found if _is_gateway_rule(rule)}
    for identity, rule in wanted.items():
        if identity not in held:
            netlink.rule("add", family=family, action="to_tbl", fwmask=marks.MASK, **rule)
    for identity, rule in held.items():
        if identity not in wanted and rule.get("fwmark") == marks.ASK:
            _remove_rule(netlink, family, rule)
    return not {each[1:] for each in wanted} <= {each[1:] for each in held}


def _rules(steering: int) -> list[dict[str, Any]]:
    return [
        # With src_valid_mark on, as other VPNs set it, a guest's source is checked by its mark.
        {"priority": steering - 1, "table": _MAIN, "fwmark": marks.ASK, "iifname": NAME},
        {"priority": steering, "table": TABLE, "fwmark": marks.ASK},
        {"priority": _LAST_RESORT_PRIORITY, "table": TABLE, "fwmark": marks.RELAY},
        {"priority": _LAST_RESORT_PRIORITY, "table": TABLE, "fwmark": marks.SNIFF},
    ]


def _identity(rule: Any) -> tuple[int, int, int]:
    return rule.get("priority") or 0, rule.get("table"), rule.get("fwmark") or 0


def _is_gateway_rule(rule: Any) -> bool:
    priority, _, mark = _identity(rule)
    return rule.get("fwmask") == marks.MASK and (mark == marks.ASK or priority in _PRIORITIES)


def _is_blocking_rule(rule: Any) -> bool:
    priority, _, mark = _identity(rule)
    is_unmarked = rule.get("fwmask") == marks.MASK and not mark
    return is_unmarked and priority in (_NO_DNS_PRIORITY, _PRIVATE_PRIORITY, _BLOCK_PRIORITY)


def _remove_rule(netlink: Any, family: int, rule: Any) -> None:
    priority, table, mark = _identity(rule)
    netlink.rule(
        "del",
        family=family,
        priority=priority,
        action=rule["action"],
        table=table,
        fwmark=mark,
        fwmask=marks.MASK,
    )


def _remove_rules(netlink: Any, is_chosen: Callable[[Any], bool]) -> None:
    for family in (AF_INET, AF_INET6):
        try:
            for rule in list(netlink.get_rules(family=family)):
                if is_chosen(rule):
                    _remove_rule(netlink, family, rule)
        except NetlinkError as error:  # or else it is a kernel without IPv6
            if was_interrupted(error):
                raise


def _set_on_link(family: str, name: str, value: str) -> None:
    """Needs no journal, since the setting goes with the device."""
    setting = Path("/proc/sys/net", family, "conf", NAME, name)
    if setting.read_text().strip() != value:
        setting.write_text(value)


def _family(address: TunAddress) -> int:
    return AF_INET if address.network.version == 4 else AF_INET6


@contextlib.contextmanager
def _netlink() -> Iterator[Any]:
    try:
        with IPRoute() as netlink:
            yield netlink
    except NetlinkError as error:
        hint = " (the kernel needs policy routing)" if error.code == errno.EOPNOTSUPP else ""
        raise Failure(f"cannot set the TUN's routes: {error.args[-1]}{hint}") from None
    except OSError as error:
        raise Failure(f"cannot set up the TUN: {error}") from None
