"""wg-quick files. Errors quote key names and nothing else, since any value may be a secret."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final, TypeVar

from turnout.nodes import wireguard
from turnout.nodes.link_syntax import LinkError, parse_host, parse_port
from turnout.nodes.wireguard import Peer, WireGuard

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
        return self.last(name, lambda text: wireguard.parse_key(text, name), "")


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
    addresses = interface.joined("Address", wireguard.parse_addresses)
    if not 0 < len(addresses) <= MAX_ADDRESSES:
        cause = f"[Interface] needs an Address, and may have up to {MAX_ADDRESSES}"
        raise WgQuickError(interface.line, cause)
    port = interface.last("ListenPort", _listen_port, 0)
    try:
        return WireGuard(
            private_key=private_key,
            addresses=addresses,
            peers=wireguard.without_shadowed(list(peers.values())),
            dns_servers=interface.joined("DNS", wireguard.parse_dns),
            mtu=interface.last("MTU", wireguard.parse_mtu, None),
            # Providers write the same port into every file, and two nodes could not share it.
            listen_port=0 if all(peer.host for peer in peers.values()) else port,
            reserved=interface.last("Reserved", wireguard.parse_reserved, b""),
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
        allowed=section.joined("AllowedIPs", wireguard.parse_networks),
        keepalive=section.last("PersistentKeepalive", wireguard.parse_keepalive, 0),
    )


def _preshared_key(text: str) -> str:
    return text and wireguard.parse_key(text, "PresharedKey")


def _listen_port(text: str) -> int:
    return wireguard.parse_number(text or "0", "ListenPort", 0, 65535)


def _endpoint(text: str) -> tuple[str, int]:
    if not text:
        return "", 0
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        raise LinkError("Endpoint must be HOST:PORT")
    return parse_host(host.strip(), "the Endpoint's host"), parse_port(port.strip())
