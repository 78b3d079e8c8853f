"""The TUN's own addresses, picked to overlap no route."""

from collections.abc import Collection
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network

from turnout.core.errors import Failure

Network = IPv4Network | IPv6Network

# Benchmarking space is not routed, and unlike 172.16/12 and 100.64/10 nothing hands it out.
_IPV4_CHOICES = [f"198.{second}.{third}.240/28" for second in (19, 18) for third in (255, 254, 127)]
_IPV4_CHOICES += ["192.88.99.240/28", "169.254.254.240/28"]
_IPV6_CHOICES = [f"fd74:7572:6e6f:{number:x}::/124" for number in range(1, 9)]
_CATCH_ALL = 8  # a route wider than this is some VPN's default, not a network in use


@dataclass(frozen=True, slots=True)
class TunAddress:
    network: Network

    @property
    def own(self) -> str:
        return str(self.network[1])

    @property
    def peer(self) -> str:
        return str(self.network[2])


def choose_addresses(routes: Collection[Network], ipv6: bool) -> tuple[TunAddress, ...]:
    """IPv4 first."""
    taken = [route for route in routes if route.prefixlen >= _CATCH_ALL]
    chosen = []
    for choices in (_IPV4_CHOICES, _IPV6_CHOICES)[: 1 + ipv6]:
        for network in map(ip_network, choices):
            if not any(network.overlaps(route) for route in taken):
                chosen.append(TunAddress(network))
                break
        else:
            raise Failure(f"no subnet is free for the TUN: routes cover {', '.join(choices)}")
    return tuple(chosen)
