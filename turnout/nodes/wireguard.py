"""A WireGuard node, and the fields that its files and links share."""

import base64
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Final

from turnout.core.addresses import as_address, show_endpoint
from turnout.nodes.link_syntax import LinkError, decode_base64

KEY_BYTES: Final = 32
DEFAULT_MTU: Final = 1420
MIN_MTU: Final = 576
MIN_IPV6_MTU: Final = 1280
MAX_MTU: Final = 65_455

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


@dataclass(frozen=True, slots=True, kw_only=True)
class Peer:
    public_key: str = field(repr=False)  # keys are in standard base64
    preshared_key: str = field(default="", repr=False)
    host: str = ""  # empty: the peer calls us
    port: int = 0
    allowed: tuple[Network, ...] = ()
    keepalive: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class WireGuard:
    private_key: str = field(repr=False)
    addresses: tuple[str, ...]
    peers: tuple[Peer, ...]  # at least one has a host
    dns_servers: tuple[str, ...] = ()
    mtu: int | None = None
    listen_port: int = 0  # only when a peer calls us
    reserved: bytes = b""  # header bytes that some providers want, and only Xray can send

    def checked(self) -> "WireGuard":
        if not any(peer.host for peer in self.peers):
            raise LinkError("no peer has an Endpoint, so there is no server to connect to")
        if not (self.carries(4) or self.carries(6)):
            raise LinkError("AllowedIPs holds no network in the family of an Address")
        if self.mtu and self.mtu < MIN_IPV6_MTU and self.has_address(6):
            raise LinkError(f"an IPv6 Address needs an MTU of at least {MIN_IPV6_MTU}")
        return self

    def describe(self) -> str:
        first = next(peer for peer in self.peers if peer.host)
        summary = f"wireguard {show_endpoint(first.host, first.port)}"
        return f"{summary} ({len(self.peers)} peers)" if len(self.peers) > 1 else summary

    def has_address(self, version: int) -> bool:
        return any((":" in address) == (version == 6) for address in self.addresses)

    def carries(self, version: int) -> bool:
        return self.has_address(version) and bool(self._allowed(version))

    def reaches(self, address: str) -> bool:
        parsed = ipaddress.ip_address(address)
        return self.has_address(parsed.version) and any(
            parsed in network for network in self._allowed(parsed.version)
        )

    def is_full_tunnel(self) -> bool:
        """Apps write "all but private networks" as a long list, so most of IPv4 counts."""
        allowed = [each for each in self._allowed(4) if isinstance(each, ipaddress.IPv4Network)]
        covered = sum(each.num_addresses for each in ipaddress.collapse_addresses(allowed))
        return self.has_address(4) and covered > 2**32 * 3 // 4

    def _allowed(self, version: int) -> list[Network]:
        return [net for peer in self.peers for net in peer.allowed if net.version == version]


def without_shadowed(peers: Sequence[Peer]) -> tuple[Peer, ...]:
    """A network that several peers list belongs to the last, as in WireGuard itself."""
    owners = {network: index for index, peer in enumerate(peers) for network in peer.allowed}
    return tuple(
        replace(peer, allowed=tuple(n for n in dict.fromkeys(peer.allowed) if owners[n] == index))
        for index, peer in enumerate(peers)
    )


def parse_key(text: str, what: str) -> str:
    if not text:
        raise LinkError(f"{what} is missing")
    key = decode_base64(text)
    if key is None or len(key) != KEY_BYTES:
        raise LinkError(f"{what} must be {KEY_BYTES} bytes in base64")
    return base64.b64encode(key).decode()


def parse_number(text: str, what: str, lowest: int, highest: int) -> int:
    if not re.fullmatch("[0-9]{1,6}", text) or not lowest <= int(text) <= highest:
        raise LinkError(f"{what} must be a number from {lowest} to {highest}")
    return int(text)


def parse_mtu(text: str) -> int | None:
    return (
        None if text.lower() in ("", "0", "auto") else parse_number(text, "MTU", MIN_MTU, MAX_MTU)
    )


def parse_keepalive(text: str) -> int:
    return 0 if text.lower() in ("", "off") else parse_number(text, "PersistentKeepalive", 0, 65535)


def parse_addresses(text: str) -> list[str]:
    """The prefix length is dropped: AllowedIPs alone says what lies behind the tunnel."""
    addresses = [each.ip for each in _interfaces(text, "Address")]
    if any(each.is_unspecified or each.is_multicast or each.is_loopback for each in addresses):
        raise LinkError("Address must be this machine's own address inside the tunnel")
    return list(map(str, addresses))


def parse_networks(text: str) -> list[Network]:
    return [each.network for each in _interfaces(text, "AllowedIPs")]


def parse_dns(text: str) -> list[str]:
    """The servers. A name among them is a search domain, which is the system's business."""
    items = _items(text)
    for item in items:
        if not as_address(item) and not re.fullmatch(r"~?\.|~?(?![\d.]+$)[\w.-]+", item):
            raise LinkError("DNS must list addresses and search domains")
    return list(filter(None, map(as_address, items)))


def parse_reserved(text: str) -> bytes:
    """Three numbers, or base64."""
    numbers = _items(text.strip("[]"))
    reserved = decode_base64(text)
    if len(numbers) == 3:
        reserved = bytes(parse_number(number, "each reserved byte", 0, 255) for number in numbers)
    if reserved is None or len(reserved) not in (0, 3):
        raise LinkError("reserved must be three bytes, such as 1,2,3")
    return reserved if any(reserved) else b""


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _interfaces(text: str, what: str) -> list[ipaddress.IPv4Interface | ipaddress.IPv6Interface]:
    found = []
    for number, item in enumerate(_items(text), 1):
        try:
            found.append(ipaddress.ip_interface(re.sub(r"[\[\]]", "", item).replace("%", " ")))
        except ValueError:
            raise LinkError(f"item {number} of {what} is not an address or a network") from None
    return found
