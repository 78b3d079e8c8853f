"""Special-use names, which are answered here and asked of nobody."""

from typing import Final

from turnout.dns import wire
from turnout.dns.local import by_suffix
from turnout.dns.wire import AAAA, NOERROR, NXDOMAIN, A, Query

LOOPBACK_TTL: Final = 3600

_LOCALHOST, _DISCOVERY = "localhost", "resolver.arpa"
_ZONES = {zone: zone for zone in (_LOCALHOST, _DISCOVERY, "invalid", "onion")}
_ENDINGS = tuple(_ZONES)
_LOOPBACK = {A: bytes((127, 0, 0, 1)), AAAA: (1).to_bytes(16)}


def special_zone(name: str, is_claimed: bool) -> str | None:
    """A rule can send `onion` and `invalid` to a node, which may be Tor."""
    zone = by_suffix(_ZONES, name) if name.endswith(_ENDINGS) else None
    return None if is_claimed and zone not in (_LOCALHOST, _DISCOVERY) else zone


def special_reply(query: Query, zone: str) -> bytes:
    if zone == _LOCALHOST and query.type in _LOOPBACK:
        return wire.one_record_reply(query, _LOOPBACK[query.type], LOOPBACK_TTL)
    # A client that discovered the upstream's encrypted service would stop asking us.
    if zone in (_LOCALHOST, _DISCOVERY):
        return wire.empty_reply(query, NOERROR)
    return wire.empty_reply(query, NXDOMAIN)
