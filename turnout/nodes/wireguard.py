"""A WireGuard node, the fields that its files and links share, and the wg-quick file parser.

Errors quote key names and nothing else, since any value may be a secret.
"""

import base64
import ipaddress
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, TypeVar

from turnout.core.addresses import as_address, show_endpoint
from turnout.nodes.link_syntax import LinkError, decode_base64, ignoring, parse_host, parse_port

KEY_BYTES: Final = 32
DEFAULT_MTU: Final = 1420
MIN_MTU: Final = 576
MIN_IPV6_MTU: Final = 1280
MAX_MTU: Final = 65_455

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

MAX_FILE_BYTES: Final = 2**19
MAX_PEERS: Final = 256
MAX_ADDRESSES: Final = 32

T = TypeVar("T")

_KEYS: Final = {
    "interface": ("PrivateKey", "Address", "DNS", "MTU", "ListenPort", "Reserved"),
    "peer": ("PublicKey", "PresharedKey", "Endpoint", "AllowedIPs", "PersistentKeepalive"),
}
_IGNORED: Final = ("table", "saveconfig", "fwmark", "name")  # Turnout routes and marks by itself
_COMMANDS: Final = ("preup", "postup", "predown", "postdown")
_APP_LISTS: Final = ("includedapplications", "excludedapplications")
_AMNEZIA = re.compile(r"jc|jmin|jmax|itime|[shij][1-5]")
_SECTION = re.compile(r"\[\s*(interface|peer)\s*\]", re.IGNORECASE)
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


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
    ignored: tuple[str, ...] = field(default=(), compare=False)  # fields given, but not applied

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
        peers = [f"{len(self.peers)} peers"] if len(self.peers) > 1 else []
        details = ", ".join(peers + ignoring(self.ignored))
        return f"{summary} ({details})" if details else summary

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


class WgQuickError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(slots=True)
class _Section:
    line: int
    values: dict[str, list[tuple[int, str]]] = field(default_factory=dict, repr=False)

    def each(self, key: str, parse: Callable[[str], T]) -> list[T]:
        parsed = []
        for line, text in self.values.get(key, ()):
            try:
                parsed.append(parse(text))
            except LinkError as error:
                raise WgQuickError(line, str(error)) from None
        return parsed

    def joined(self, key: str, parse: Callable[[str], list[T]]) -> tuple[T, ...]:
        return tuple(dict.fromkeys(item for items in self.each(key, parse) for item in items))

    def last(self, key: str, parse: Callable[[str], T], default: T) -> T:
        return [default, *self.each(key, parse)][-1]

    def key(self, name: str) -> str:
        if name not in self.values:
            raise WgQuickError(self.line, f"this section has no {name}")
        return self.last(name, lambda text: parse_key(text, name), "")


def looks_like_wg_quick(text: str) -> bool:
    return any(_SECTION.fullmatch(line) for _, line in _lines(text))


def parse_wg_quick(text: str) -> WireGuard:
    if len(text) > MAX_FILE_BYTES:
        raise WgQuickError(1, f"a WireGuard file may have at most {MAX_FILE_BYTES // 1024} KiB")
    interface, sections = _split(text)
    peers: dict[str, Peer] = {}
    for section in sections:
        peer = _peer(section)
        if peers.setdefault(peer.public_key, peer) != peer:
            raise WgQuickError(section.line, "an earlier [Peer] has the same PublicKey")
    private_key = interface.key("PrivateKey")
    addresses = interface.joined("Address", parse_addresses)
    if not 0 < len(addresses) <= MAX_ADDRESSES:
        cause = f"[Interface] needs an Address, and may have up to {MAX_ADDRESSES}"
        raise WgQuickError(interface.line, cause)
    port = interface.last("ListenPort", _listen_port, 0)
    try:
        return WireGuard(
            private_key=private_key,
            addresses=addresses,
            peers=without_shadowed(list(peers.values())),
            dns_servers=interface.joined("DNS", parse_dns),
            mtu=interface.last("MTU", parse_mtu, None),
            # Providers write the same port into every file, and two nodes could not share it.
            listen_port=0 if all(peer.host for peer in peers.values()) else port,
            reserved=interface.last("Reserved", parse_reserved, b""),
        ).checked()
    except LinkError as error:
        raise WgQuickError(sections[0].line, str(error)) from None


def split_lines(text: str) -> list[str]:
    """Any run of CRs before an LF belongs to it, as in a file that was converted twice."""
    return [line for piece in text.split("\n") for line in piece.rstrip("\r").split("\r")]


def _lines(text: str) -> list[tuple[int, str]]:
    lines = (line.partition("#")[0].strip() for line in split_lines(_INVISIBLE.sub("", text)))
    return [(n, line) for n, line in enumerate(lines, 1) if line and not line.startswith(";")]


def _split(text: str) -> tuple[_Section, list[_Section]]:
    interface: _Section | None = None
    peers: list[_Section] = []
    kind, current = "", None
    for number, line in _lines(text):
        if heading := _SECTION.fullmatch(line):
            kind, current = heading[1].casefold(), _Section(number)
            if kind == "peer":
                peers.append(current)
            elif interface is None:
                interface = current
            else:
                raise WgQuickError(number, "a second [Interface]: give each node its own file")
            if len(peers) > MAX_PEERS:
                raise WgQuickError(number, f"a node may have at most {MAX_PEERS} peers")
            continue
        key, equals, value = (part.strip() for part in line.partition("="))
        if current is None or not equals:
            wanted = "[Interface]" if current is None else "`Key = value`, [Interface] or [Peer]"
            raise WgQuickError(number, f"expected {wanted}, as in a wg-quick file")
        if key.lower() not in _IGNORED:
            name = _known_key(key, "peer" if kind == "peer" else "interface", number)
            current.values.setdefault(name, []).append((number, value))
    if interface is None or not peers:
        raise WgQuickError(1, f"there is no {'[Peer]' if interface else '[Interface]'} section")
    return interface, peers


def _known_key(written: str, kind: str, line: int) -> str:
    key = written.lower()
    for section, names in _KEYS.items():
        for name in names:
            if name.lower() == key:
                if section != kind:
                    raise WgQuickError(line, f"{name} belongs under [{section.title()}]")
                return name
    if key in _COMMANDS:
        cause = (
            f"{written} is a shell command that would run as root, and Turnout never runs those."
            " Remove the line: Turnout sets the routes, DNS and kill switch itself"
        )
    elif key in _APP_LISTS:
        cause = f"{written} is for Android. Remove the line, and choose apps with rules"
    elif _AMNEZIA.fullmatch(key):
        cause = f"{written} belongs to AmneziaWG, a different protocol that is not supported"
    else:
        shown = f" {written}" if re.fullmatch("[A-Za-z]{1,24}", written) else ""
        cause = f"unknown key{shown}; [{kind.title()}] has {', '.join(_KEYS[kind])}"
    raise WgQuickError(line, cause)


def _peer(section: _Section) -> Peer:
    host, port = section.last("Endpoint", _endpoint, ("", 0))
    return Peer(
        public_key=section.key("PublicKey"),
        preshared_key=section.last("PresharedKey", _preshared_key, ""),
        host=host,
        port=port,
        allowed=section.joined("AllowedIPs", parse_networks),
        keepalive=section.last("PersistentKeepalive", parse_keepalive, 0),
    )


def _preshared_key(text: str) -> str:
    return text and parse_key(text, "PresharedKey")


def _listen_port(text: str) -> int:
    return parse_number(text or "0", "ListenPort", 0, 65535)


def _endpoint(text: str) -> tuple[str, int]:
    if not text:
        return "", 0
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        raise LinkError("Endpoint must be HOST:PORT")
    return parse_host(host.strip(), "the Endpoint's host"), parse_port(port.strip())
