"""Finds, in pfctl's list of states, the flows that the policy no longer lets out."""

import bisect
import re
from collections.abc import Mapping, Sequence

from turnout.firewall.pf_rules import address, is_guarded
from turnout.firewall.policy import Learned, Policy, Range

# Outbound: `ALL tcp SOURCE -> [TRANSLATED ->] DESTINATION STATE`. Inbound has `<-`.
_OUTBOUND = re.compile(r"^(\S+) (\S+) (\S+)(?: -> \S+)? -> (\S+)", re.MULTILINE)


def disallowed(
    listing: str, policy: Policy, learned: Mapping[str, Learned]
) -> set[tuple[str, str]]:
    """As pairs of source and destination, which is all that pfctl can kill by."""
    tun = policy.steering.tun if policy.steering else None
    if tun is None and not policy.kill_switch:
        return set()
    pairs = set()
    for link, protocol, near, far in _OUTBOUND.findall(listing):
        (source, _), (destination, port) = _endpoint(near), _endpoint(far)
        if link in ("lo0", tun) or source == destination or address(destination).is_loopback:
            continue
        is_dns = port == "53" and protocol in ("tcp", "udp")
        if is_dns or (is_guarded(policy) and not _is_open(destination, policy, learned)):
            pairs.add((source, destination))
    return pairs


def _endpoint(text: str) -> tuple[str, str]:
    """`192.0.2.1:80` or `2001:db8::1[80]`, or either with no port."""
    host, _, port = text.rstrip("]").partition(":" if text.count(":") == 1 else "[")
    return str(address(host)), port


def _is_open(destination: str, policy: Policy, learned: Mapping[str, Learned]) -> bool:
    if entry := learned.get(destination):
        return entry.bypass
    return _holds(policy.direct, destination) or _holds(policy.private, destination)


def _holds(ranges: Sequence[Range], text: str) -> bool:
    """The ranges are in order, IPv4 first."""
    wanted = _rank(text)
    after = bisect.bisect(ranges, wanted, key=lambda each: _rank(each[0]))
    return after > 0 and wanted <= _rank(ranges[after - 1][1])


def _rank(text: str) -> tuple[int, int]:
    parsed = address(text)
    return parsed.version, int(parsed)
