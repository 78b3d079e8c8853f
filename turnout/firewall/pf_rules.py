"""Renders a policy for pf, in macOS's dialect. Outside text is checked here, and only here.

No rule takes a flow out of the utun. Its socket has the utun's address, and the kernel drops a
reply to that address which comes in by another link (`ip_input_check_interface` in xnu).
"""

import re
from collections.abc import Collection, Iterable, Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address, summarize_address_range

from turnout.core import stand_ins
from turnout.core.errors import Failure
from turnout.firewall.policy import LIVE_TABLE, PERSISTENT_TABLE, Learned, Policy, Range, Steering

OWN_GROUP = 29813  # pf knows no socket marks, so the daemon's sockets are known by their group
TABLES = ("direct", "private", "bypass", "withheld")
_FIRST_CLIENT_PORT = 49152
_LINK_NAME = re.compile(r"[a-z]{1,12}[0-9]{1,3}")
_PORT_53 = "proto { tcp udp } from any to any port 53"
_UPKEEP = (
    "inet proto udp from any port 68 to any port 67",
    "inet proto udp from any port 67 to any port 68",
    "inet6 proto udp from any port { 546 547 } to { fe80::/10 ff02::/16 ff05::1:3 } "
    "port { 546 547 }",
    "inet6 proto 58 from any to any icmp6-type { 133 134 135 136 137 }",
    "inet6 proto 58 from any to ff02::/16 icmp6-type { 131 132 143 }",
    "inet proto 2 from any to 224.0.0.0/4",
)


def refuse_unsupported(policy: Policy) -> None:
    if policy.guests.lan:
        raise Failure("gateway.lan works only on Linux: macOS cannot be the LAN's gateway")
    if policy.guests.bridges:
        raise Failure("gateway.containers works only on Linux: set it to false on macOS")
    if policy.exits:
        raise Failure("a WireGuard node that the kernel carries works only on Linux")


def ruleset(policy: Policy, contents: Mapping[str, Collection[str]]) -> str:
    """The anchor while the daemon runs. A table that is not in `contents` keeps what it holds."""
    refuse_unsupported(policy)
    tables = (_table(name, contents.get(name)) for name in TABLES)
    return _text([*tables, *_filter(policy, policy.steering)])


def leftover(policy: Policy) -> str:
    """The anchor once the daemon is gone."""
    if not policy.kill_switch:
        return ""
    return _text([*(_table(name, None) for name in TABLES), *_filter(policy, None)])


def is_guarded(policy: Policy) -> bool:
    """Whether what no table holds is kept off the physical links."""
    steering = policy.steering
    if steering is None:
        return policy.kill_switch
    return not steering.paused and (steering.gateway or policy.kill_switch)


def uses_bypass(policy: Policy) -> bool:
    """Whether pf must tell learned direct addresses apart. The gateway takes every flow."""
    return not (policy.steering and policy.steering.gateway)


def table_of(entry: Learned | None, policy: Policy) -> str | None:
    if entry is None or (entry.bypass and not uses_bypass(policy)):
        return None
    return "bypass" if entry.bypass else "withheld"


def networks(ranges: Iterable[Range]) -> list[str]:
    found: list[str] = []
    for first, last in ranges:
        for network in summarize_address_range(address(first), address(last)):
            # Older pf tables do not take a prefix of length 0.
            found += map(str, network.subnets() if network.prefixlen == 0 else [network])
    return found


def address(text: str) -> IPv4Address | IPv6Address:
    """A zone is free text, and no part of what pf compares."""
    try:
        return ip_address(text.partition("%")[0])
    except ValueError:
        raise ValueError(f"{text!r} is not an address") from None


def _link(name: str) -> str:
    if _LINK_NAME.fullmatch(name) is None:
        raise ValueError(f"{name!r} cannot be used as a link's name")
    return name


def _family(text: str) -> str:
    return "inet" if address(text).version == 4 else "inet6"


def _ports(ports: Iterable[int]) -> str:
    return "{ " + " ".join(f"{port:d}" for port in sorted(ports)) + " }"


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _table(name: str, entries: Collection[str] | None) -> str:
    listed = "" if entries is None else " { " + " ".join(entries) + " }"
    return f"table <{name}> persist{listed}"


def _filter(policy: Policy, live: Steering | None) -> list[str]:
    """Few flows get a state: it outranks every rule, outlives its socket, and pf holds 10,000."""
    if live is None and not policy.kill_switch:
        return []
    label = f' label "{PERSISTENT_TABLE}"' if policy.kill_switch else ""
    rules = [f"pass quick on lo0 all no state{label}"]
    if live:
        rules.append(f'pass quick on {_link(live.tun)} all no state label "{LIVE_TABLE}"')
    # A dead daemon's sockets go on sending what they hold, and the utun's route has gone.
    rules += [
        f"block drop out quick {_family(each.address)} from {address(each.address)} to any"
        for each in (policy.steering.captures if policy.steering else ())
    ]
    for network in stand_ins.NETWORKS:  # only the daemon knows where these lead
        match = f"{_family(str(network[0]))} from any to {network}"
        if live and live.gateway:
            rules.append(f"pass out quick route-to {_link(live.tun)} {match} no state")
        rules.append(f"block return out quick {match}")
    rules.append(f"pass out quick proto {{ tcp udp }} all group {OWN_GROUP} no state")
    if live:
        rules += _into_tun(live, _PORT_53)
    rules.append(f"block return out quick {_PORT_53}")
    if live and not is_guarded(policy):
        return rules
    rules += _inbound(policy.steering)
    rules += [f"pass out quick {match} no state allow-opts" for match in _UPKEEP]
    captured = live if live and live.gateway else None
    rules += _shut("from any to <withheld>", captured)
    rules += [f"pass out quick from any to <{name}> no state" for name in ("private", "direct")]
    if live and uses_bypass(policy):
        # pf cannot check a hello, so these are relayed. The state lets one outlast its entry.
        rules += _into_tun(live, "from any to <bypass>", "flags S/SA keep state")
    return rules + _shut("all", captured)


def _into_tun(steering: Steering, match: str, state: str = "no state") -> list[str]:
    tun = _link(steering.tun)
    families = sorted({_family(capture.address) for capture in steering.captures})
    return [f"pass out quick route-to {tun} {family} {match} {state}" for family in families]


def _shut(match: str, captured: Steering | None) -> list[str]:
    return [*(_into_tun(captured, match) if captured else ()), f"block return out quick {match}"]


def _inbound(steering: Steering | None) -> list[str]:
    """States that let answers out. Not `quick`, so that other rules can still block the caller.

    pf takes whoever speaks first for the initiator, so a client's UDP port gets no state."""
    rules = [
        "pass in proto tcp all flags S/SA keep state",
        f"pass in proto udp from ! <private> to any port < {_FIRST_CLIENT_PORT} keep state",
        "pass in proto udp from <direct> to any no state",  # it may be an answer itself
        "pass in inet proto 1 all icmp-type 8 keep state",
        "pass in inet6 proto 58 all icmp6-type 128 keep state",
    ]
    if steering and (ports := steering.client_udp_ports):
        rules.append(f"pass in proto udp from any to any port {_ports(ports)} no state")
    if steering and (ports := steering.listening_ports):  # connections older than the rules
        rules.append(
            f"pass out quick proto tcp from any port {_ports(ports)} to any flags A/A no state"
        )
    return rules
