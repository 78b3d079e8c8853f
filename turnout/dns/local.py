"""Which names belong to the local network."""

from collections.abc import Mapping
from typing import TypeVar

from turnout.core.private import is_private_name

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
