"""Keeps our own sockets out of the TUN where there are no marks, by binding each to a link."""

import functools
import socket
from collections.abc import Callable, Iterable
from ipaddress import IPv4Network, IPv6Network, ip_address

from turnout.core.prefixes import PrefixTable

LOOPBACK_LINK = "lo0"
MAX_REMEMBERED = 1024
_IP_BOUND_IF, _IPV6_BOUND_IF = 25, 125  # netinet/in.h and netinet6/in6.h of macOS

Way = tuple[IPv4Network | IPv6Network, str]


class Uplinks:
    """The routes that would hold without the TUN. With none given, no socket is bound."""

    def __init__(self) -> None:
        self._ways: list[Way] = []
        self._link_at: Callable[[str], str | None] = lambda _address: None
        self.link_towards: Callable[[str], str] = self._look_up

    def use(self, ways: Iterable[Way]) -> bool:
        """Whether they differ from the last ones."""
        before, self._ways = self._ways, sorted(ways, key=lambda way: -way[0].prefixlen)
        self._link_at = PrefixTable((str(network), link) for network, link in self._ways).get
        self.link_towards = functools.lru_cache(MAX_REMEMBERED)(self._look_up)
        return self._ways != before

    def aim(self, sock: socket.socket, host: str) -> None:
        """Call it before a socket connects or sends to `host`. Raises `OSError`."""
        if self._ways:
            link = self.link_towards(host)
            bind(sock, socket.if_nametoindex(link) if link else 0)

    def _look_up(self, host: str) -> str:
        """Empty if the socket is best left unbound."""
        if not self._ways:
            return ""
        try:
            address = ip_address(host.removeprefix("::ffff:") if "." in host else host)
        except ValueError:  # a node with no one address
            return next((link for network, link in self._ways if not network.prefixlen), "")
        if address.is_loopback or address.is_link_local:
            return ""
        if (link := self._link_at(str(address).partition("%")[0])) is None:
            return LOOPBACK_LINK  # so that it fails, where an unbound one would come back to us
        return "" if link == LOOPBACK_LINK else link


def bind(sock: socket.socket, index: int) -> None:
    """Index 0 unbinds. A dual-stack socket has one binding for both families."""
    if sock.family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_BOUND_IF, index)
    else:
        sock.setsockopt(socket.IPPROTO_IP, _IP_BOUND_IF, index)


# One for the process, like the routing table that it mirrors.
uplinks = Uplinks()
