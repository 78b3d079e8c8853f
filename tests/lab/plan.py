"""The lab's addresses and ports. Apart from the LAN, all are in documentation ranges."""

from enum import IntEnum
from typing import NamedTuple


class Pair(NamedTuple):
    v4: str
    v6: str


LAN_HOST = Pair("192.168.50.2", "fd00:50::2")
LAN_GATEWAY = Pair("192.168.50.1", "fd00:50::1")
HOST = Pair("192.0.2.100", "2001:db8:a::100")
ROUTER = Pair("192.0.2.1", "2001:db8:a::1")
ROUTER_LINK_LOCAL = "fe80::1"
VPN_ROUTER = Pair("203.0.113.1", "2001:db8:b::1")
NODES = {
    "xray": Pair("203.0.113.10", "2001:db8:b::10"),
    "socks": Pair("203.0.113.11", "2001:db8:b::11"),
    "http": Pair("203.0.113.12", "2001:db8:b::12"),
    "wireguard": Pair("203.0.113.13", "2001:db8:b::13"),
}

# Every address in these networks answers on every port of `Port`, and as a DNS server.
SITES = Pair("198.51.100.0/24", "2001:db8:c::/64")
SITE_NUMBERS = range(1, 250)
COVER_SITE = "198.51.100.250"
DIRECT_RESOLVER = "198.51.100.251"
TUNNEL_RESOLVER = "198.51.100.252"

# Stands in for the long waits that a relay must sit out. Xray's default gives up after one second.
PAUSE = 2


class Port(IntEnum):
    """Each service begins its reply with one line that `Seen` reads."""

    BANNER = 25  # speaks first
    HTTP = 80
    TLS = 443  # HTTPS; over UDP, the same as ECHO
    ECHO = 4000  # TCP: answers each line, and the end of input after PAUSE. UDP: each datagram
    SLOW = 4001  # answers one line after PAUSE
    BULK = 4002  # takes a size and that many bytes; returns their SHA-256, then the bytes
    COVER = 4003  # a TLS handshake and no reply, for REALITY to imitate


class Seen(NamedTuple):
    """A flow as the far end saw it."""

    source: str
    source_port: int
    destination: str

    @classmethod
    def parse(cls, line):
        source, port, destination = line.decode().split()
        return cls(source, int(port), destination)

    @classmethod
    def between(cls, peer, local):
        source, destination = (end[0].removeprefix("::ffff:") for end in (peer, local))
        return cls(source, peer[1], destination)

    def line(self):
        return f"{self.source} {self.source_port} {self.destination}\n".encode()

    @property
    def route(self):
        """`direct`, the kind of node that carried the flow, or else the bare source address."""
        if self.source in HOST or self.source.startswith("fe80:"):
            return "direct"
        return next((kind for kind, pair in NODES.items() if self.source in pair), self.source)
