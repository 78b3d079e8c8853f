"""Asks the kernel about addresses, without sending anything."""

import errno
import functools
import ipaddress
import socket
import sys
import time

from turnout.core.addresses import as_address, family_of
from turnout.upstream.uplinks import uplinks

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRINUSE)
_ALWAYS_OURS = ("127.0.0.1", "::1", "0.0.0.0", "::")


def has_route(address: str, mark: int | None = None) -> bool:
    return source_towards(address, mark) is not None


def source_towards(address: str, mark: int | None = None) -> str | None:
    try:
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
            if sys.platform == "linux" and mark is not None:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            uplinks.aim(probe, address)
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return None


def is_ours(address: str, on_any_link: bool = False) -> bool:
    return bool(is_ours_if_known(address, on_any_link))


def is_ours_if_known(address: str, on_any_link: bool = False) -> bool | None:
    """None while a lack of descriptors, ports or memory prevents asking.

    An IPv6 link-local address needs its zone, or `on_any_link`: another link's host may use it.
    """
    try:
        return _is_ours(address, on_any_link, int(time.monotonic()))
    except OSError:
        return None


@functools.lru_cache(maxsize=1024)
def _is_ours(host: str, on_any_link: bool, _second: int) -> bool:
    if (address := as_address(host)) is None:
        return False
    if address.startswith("fe80:"):
        zone = host.partition("%")[2]
        if not (zone or on_any_link):
            return False
        links = [at for at, name in socket.if_nameindex() if zone in ("", name, str(at))]
        return any(_is_on_link(address, link) for link in links)
    if not _could_bind(address):
        return False
    # With `ip_nonlocal_bind`, Linux binds to any address, so the routing table has to agree.
    return address in _ALWAYS_OURS or is_heard_here(address)


def _is_on_link(address: str, link: int) -> bool:
    if sys.platform == "linux":
        from turnout.router.local_linux import is_routed_here

        return is_routed_here(address, link)
    return _could_bind(address, link)


def _could_bind(address: str, link: int = 0) -> bool:
    try:
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0, 0, link) if link else (address, 0))
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise
        return False
    return True


def is_heard_here(address: str) -> bool:
    """Whether what this machine sends there may reach its own sockets. Raises OSError in doubt."""
    parsed = ipaddress.ip_address(address)
    # Without a zone, the system chooses the link, and so the owner, of a link-local address.
    if parsed.is_multicast or (parsed.version == 6 and parsed.is_link_local):
        return True
    if address == "255.255.255.255":
        return True
    if sys.platform == "linux":
        from turnout.router.local_linux import is_routed_here

        return is_routed_here(address)
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((address, 0))
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
            return False
    return True


def is_loopback(address: str) -> bool:
    """Also true of the unspecified addresses, which connect to loopback."""
    return address.startswith(("127.", "0.")) or address in ("::1", "::")


def is_wildcard(address: str) -> bool:
    return ipaddress.ip_address(address).is_unspecified
