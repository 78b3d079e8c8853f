"""The addresses that stand in for names. They are set aside for benchmarks, and never routed."""

from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import Final

IPV4: Final = IPv4Network("198.19.128.0/18")
IPV6: Final = IPv6Network("2001:2:0:7475::/114")
NETWORKS: Final = (IPV4, IPV6)
SLOTS: Final = IPV4.num_addresses

_BEGINNINGS = ("198.19.1", "2001:2:0:7475:")
_REVERSE_ENDINGS = (".19.198.in-addr.arpa", ".5.7.4.7.0.0.0.0.2.0.0.0.1.0.0.2.ip6.arpa")


def slot_of(host: str) -> int | None:
    """The place of a stand-in address in its network. None for any other host."""
    if not host.startswith(_BEGINNINGS):
        return None
    try:
        address = ip_address(host)
    except ValueError:
        return None
    network = IPV4 if address.version == 4 else IPV6
    return int(address) - int(network[0]) if address in network else None


def addresses_at(slot: int) -> tuple[str, str]:
    return str(IPV4[slot]), str(IPV6[slot])


def is_reverse_name(name: str) -> bool:
    """Whether it is the name of a stand-in's PTR record."""
    if not name.endswith(_REVERSE_ENDINGS):
        return False
    labels = name.split(".")[-3::-1]
    return name.endswith("ip6.arpa") or slot_of(".".join(labels)) is not None
