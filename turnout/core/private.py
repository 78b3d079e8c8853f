"""What the `private` condition covers."""

from ipaddress import ip_network
from typing import Final

from turnout.core.addresses import as_address, pack

PRIVATE_NETWORKS: Final[tuple[str, ...]] = (
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::1/128",
    "fc00::/7",
    "fe80::/10",
    "ff00::/8",
)
PRIVATE_SUFFIXES: Final[tuple[str, ...]] = ("local", "lan", "internal", "home.arpa")

_ENDINGS = tuple(f".{suffix}" for suffix in PRIVATE_SUFFIXES)
_RANGES = [
    (network.network_address.packed, network.broadcast_address.packed)
    for network in map(ip_network, PRIVATE_NETWORKS)
]
# How the text of a private address can begin. Those with "0" or ":" may be IPv4-mapped.
_BEGINNINGS = (
    *{f"{n}." for low, high in _RANGES if len(low) == 4 for n in range(low[0], high[0] + 1)},
    *"0:fF[",
)


def is_private_address(address: str) -> bool:
    if not address.startswith(_BEGINNINGS):
        return False
    canonical = as_address(address)
    if canonical is None:
        return False
    packed = pack(canonical)
    return any(len(first) == len(packed) and first <= packed <= last for first, last in _RANGES)


def is_private_name(name: str) -> bool:
    """`name` must be normalised."""
    return "." not in name or name.endswith(_ENDINGS) or name in PRIVATE_SUFFIXES


def is_private_host(host: str) -> bool:
    """For a normalised name or an address."""
    return is_private_address(host) if as_address(host) else is_private_name(host)
