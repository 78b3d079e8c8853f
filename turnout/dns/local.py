"""Tells which names belong to the local network, and answers special-use and fixed names."""

from collections.abc import Mapping, Sequence
from typing import Final, TypeVar

from turnout.core.addresses import pack
from turnout.core.private import is_private_name
from turnout.core.protocols import Answer
from turnout.dns import wire
from turnout.dns.cache import Entry, now
from turnout.dns.wire import AAAA, ANY, NOERROR, NXDOMAIN, A, Query

_T = TypeVar("_T")

_IPV4_ZONES = (
    *("0", "10", "127", "254.169", "168.192"),
    *(f"{second}.172" for second in range(16, 32)),
    *(f"{second}.100" for second in range(64, 128)),
)
_IPV6_ZONES = ("c.f", "d.f", "8.e.f", "9.e.f", "a.e.f", "b.e.f", "1" + ".0" * 31)
_LOCAL_ZONES = dict.fromkeys(
    [
        "localhost",
        *(f"{zone}.in-addr.arpa" for zone in _IPV4_ZONES),
        *(f"{zone}.ip6.arpa" for zone in _IPV6_ZONES),
    ],
    True,
)

# Top-level names that networks use for themselves and that the public root does not delegate.
_PRIVATE_TOP_LEVELS = frozenset(
    {"consul", "corp", "docker", "domain", "home", "incus", "internal", "intra", "intranet"}
    | {"lab", "lan", "loc", "local", "localdomain", "localnet", "lxd", "private", "test", "vpn"}
)
# Labels under which country registries sell names, as in `co.uk`.
_REGISTRY_LABELS = frozenset(
    {"ac", "ad", "biz", "co", "com", "ed", "edu", "gen", "go", "gob", "gouv", "gov", "gr", "gv"}
    | {"id", "in", "info", "ltd", "me", "mil", "ne", "net", "nom", "or", "org", "plc", "sch"}
)

LOOPBACK_TTL: Final = 3600
FIXED_TTL: Final = 60
STAND_IN_TTL: Final = 0  # the forwarder may be our own upstream, and must not give one back
STAND_IN_TYPES: Final = (A, AAAA, 64, 65)  # the last two are SVCB and HTTPS

_LOCALHOST, _DISCOVERY = "localhost", "resolver.arpa"
_ZONES = {zone: zone for zone in (_LOCALHOST, _DISCOVERY, "invalid", "onion")}
_ENDINGS = tuple(_ZONES)
_LOOPBACK = {A: bytes((127, 0, 0, 1)), AAAA: (1).to_bytes(16)}


def by_suffix(table: Mapping[str, _T], name: str) -> _T | None:
    """The value of the longest key that is `name` or a parent of it."""
    while table and name:
        if name in table:
            return table[name]
        name = name.partition(".")[2]
    return None


def is_local_name(name: str) -> bool:
    return bool(name) and (is_private_name(name) or bool(by_suffix(_LOCAL_ZONES, name)))


def is_usable_domain(domain: str) -> bool:
    """False for the root and public suffixes, by which DHCP could draw names out of a tunnel."""
    match domain.split("."):
        case [top]:
            return top in _PRIVATE_TOP_LEVELS
        case ["in-addr" | "ip6", "arpa"]:
            return False
        case [second, top]:
            return len(top) != 2 or second not in _REGISTRY_LABELS
    return True


def special_zone(name: str, is_claimed: bool) -> str | None:
    """A rule can send `onion` and `invalid` to a node, which may be Tor."""
    zone = by_suffix(_ZONES, name) if name.endswith(_ENDINGS) else None
    return None if is_claimed and zone not in (_LOCALHOST, _DISCOVERY) else zone


def fixed_entry(query: Query, addresses: Sequence[str]) -> Entry:
    """The answer for a name in `dns.hosts`, which has no records but its addresses."""
    served = tuple(each for each in addresses if query.type in (ANY, AAAA if ":" in each else A))
    message = wire.address_message(query, [*map(pack, served)], FIXED_TTL)
    answer = Answer(query.name, (), served, FIXED_TTL)
    return Entry(query.type, message, wire.ttl_offsets(message), answer, now(), unfinished=False)


def stand_in_reply(query: Query, addresses: Sequence[str]) -> bytes:
    """An HTTPS or SVCB query gets no record, since its hints would lead past the stand-in."""
    for address in addresses:
        if query.type == (AAAA if ":" in address else A):
            return wire.one_record_reply(query, pack(address), STAND_IN_TTL)
    return wire.empty_reply(query, NOERROR)


def special_reply(query: Query, zone: str, ipv6: bool) -> bytes:
    if zone == _LOCALHOST and (query.type == A or (query.type == AAAA and ipv6)):
        return wire.one_record_reply(query, _LOOPBACK[query.type], LOOPBACK_TTL)
    # A client that discovered the upstream's encrypted service would stop asking us.
    if zone in (_LOCALHOST, _DISCOVERY):
        return wire.empty_reply(query, NOERROR)
    return wire.empty_reply(query, NXDOMAIN)
