"""The TUN's addresses, routes and policy rules. Calls block, and need a thread with no uvloop."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from pathlib import Path
from socket import AF_INET, AF_INET6
from typing import Any

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from turnout.core import marks
from turnout.core.errors import Failure
from turnout.tun.addressing import TunAddress
from turnout.tun.device_linux import NAME

TABLE = 7420
MTU = 65_535
_MAIN = 254
_STEERING_PRIORITY = 4200  # ahead of Tailscale, sing-box and a wg-quick started earlier
_LAST_RESORT_PRIORITY = 32_900  # after main and default
_PRIORITIES = (_STEERING_PRIORITY - 1, _STEERING_PRIORITY, _LAST_RESORT_PRIORITY)
_IFA_F_NODAD = 2
_IFF_UP = 1


def ipv6_available() -> bool:
    """Asked of the TUN itself, which has the machine's default setting."""
    try:
        return Path("/proc/sys/net/ipv6/conf", NAME, "disable_ipv6").read_text().strip() == "0"
    except OSError:
        return False


def ensure(addresses: Sequence[TunAddress], steer: bool) -> list[str]:
    """Makes the kernel match, and returns what was missing. Without `steer`, only the link."""
    with _netlink() as netlink:
        link = netlink.get_links(ifname=NAME)[0]
        index, missing = link["index"], []
        if not link["flags"] & _IFF_UP or link.get("mtu") != MTU:
            missing.append("the link")
            netlink.link("set", index=index, mtu=MTU, txqlen=4096, state="up")
        _loosen_reverse_path()
        held = {each.get("address") for each in netlink.get_addr(index=index)}
        for address in addresses:
            if address.own not in held:
                missing.append("an address")
                length = address.network.prefixlen
                netlink.addr(
                    "replace",
                    index=index,
                    address=address.own,
                    prefixlen=length,
                    flags=_IFA_F_NODAD,
                )
        if not steer:
            _remove_rules(netlink)
            return missing
        for address in addresses:
            family = AF_INET if address.network.version == 4 else AF_INET6
            if not list(netlink.route("dump", family=family, table=TABLE)):
                missing.append("a route")
                netlink.route("replace", family=family, dst_len=0, oif=index, table=TABLE)
            present = {_identity(rule) for rule in netlink.get_rules(family=family)}
            for rule in _rules():
                if (rule["priority"], rule["table"], rule["fwmark"]) not in present:
                    missing.append("a policy rule")
                    netlink.rule("add", family=family, action="to_tbl", fwmask=marks.MASK, **rule)
        return list(dict.fromkeys(missing))


def remove() -> None:
    """The rest goes with the device."""
    with _netlink() as netlink:
        _remove_rules(netlink)


def _rules() -> list[dict[str, Any]]:
    return [
        # With src_valid_mark on, as other VPNs set it, a guest's source is checked by its mark.
        {"priority": _STEERING_PRIORITY - 1, "table": _MAIN, "fwmark": marks.ASK, "iifname": NAME},
        {"priority": _STEERING_PRIORITY, "table": TABLE, "fwmark": marks.ASK},
        # In a family with no default route, `connect` would fail before any hook saw the flow.
        {"priority": _LAST_RESORT_PRIORITY, "table": TABLE, "fwmark": 0},
        {"priority": _LAST_RESORT_PRIORITY, "table": TABLE, "fwmark": marks.RELAY},
    ]


def _identity(rule: Any) -> tuple[int, int, int]:
    return rule.get("priority"), rule.get("table"), rule.get("fwmark") or 0


def _remove_rules(netlink: Any) -> None:
    for family in (AF_INET, AF_INET6):
        with contextlib.suppress(NetlinkError):  # a kernel without IPv6
            for rule in list(netlink.get_rules(family=family)):
                priority, table, mark = _identity(rule)
                if priority in _PRIORITIES and rule.get("fwmask") == marks.MASK:
                    netlink.rule(
                        "del",
                        family=family,
                        priority=priority,
                        table=table,
                        fwmark=mark,
                        fwmask=marks.MASK,
                    )


def _loosen_reverse_path() -> None:
    """Replies come out of the TUN with sources that are routed elsewhere."""
    setting = Path("/proc/sys/net/ipv4/conf", NAME, "rp_filter")
    if setting.read_text().strip() != "2":
        setting.write_text("2")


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
