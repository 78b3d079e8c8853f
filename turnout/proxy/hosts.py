"""The one spelling of a destination that the rules get to see."""

import re
import socket

from turnout.core.addresses import as_address, unpack
from turnout.core.names import normalise_name

_NUMBER = r"(?:0x[0-9a-f]*|[0-9]+)"
_ENDS_IN_NUMBER = re.compile(rf"(?:^|\.){_NUMBER}\Z")
_LEGACY_ADDRESS = re.compile(rf"{_NUMBER}(?:\.{_NUMBER}){{0,3}}")


def canonical_host(given: bytes) -> str:
    """An address or a name. Raises ValueError for anything else."""
    host = given.decode()
    if address := as_address(host):
        return address
    name = normalise_name(host)
    return _legacy_address(name) or name


def socks_host(is_name: bool, host: bytes) -> str:
    return canonical_host(host) if is_name else unpack(host)


def _legacy_address(host: str) -> str | None:
    """Resolvers read `127.1` and `0x7f000001` as addresses, so the rules must too."""
    if not _ENDS_IN_NUMBER.search(host):
        return None
    if _LEGACY_ADDRESS.fullmatch(host):
        try:
            return unpack(socket.inet_aton(host))
        except OSError:
            pass
    raise ValueError("the host ends in a number but is not an address")
