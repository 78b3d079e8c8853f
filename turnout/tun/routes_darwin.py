"""The utun's addresses and routes, and the scoped default routes for our own sockets. Blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from ipaddress import ip_network

from turnout.core.errors import Failure
from turnout.firewall.journal import Journal
from turnout.tun.addressing import Network, TunAddress

_LOOPBACK = ip_network("127.0.0.0/8"), "lo0"

Run = Callable[..., str]

MTU = 9000
# Each half outranks the default route, which stays as the system set it.
HALVES = tuple(map(ip_network, ("0.0.0.0/1", "128.0.0.0/1", "::/1", "8000::/1")))
_SCOPED = "scoped default "


@dataclass(frozen=True, slots=True)
class Route:
    network: Network
    gateway: str  # empty when the route names only a link
    link: str
    scoped: bool  # only for sockets that are bound to the link

    @property
    def is_default(self) -> bool:
        return self.network.prefixlen == 0


@dataclass(frozen=True, slots=True)
class Survey:
    routes: tuple[Route, ...]

    def without(self, link: str) -> "Survey":
        return Survey(tuple(route for route in self.routes if route.link != link))

    @property
    def defaults(self) -> tuple[Route, ...]:
        """The default route in use, for each family that has one."""
        found = [route for route in self.routes if route.is_default and not route.scoped]
        first = {route.network.version: route for route in reversed(found)}
        return tuple(first[version] for version in sorted(first))

    @property
    def ways(self) -> list[tuple[Network, str]]:
        """Where an unbound socket's packets would go. Never empty, so that none goes unbound."""
        others = [r for r in self.routes if not (r.scoped or r.is_default)]
        return [(r.network, r.link) for r in (*self.defaults, *others)] or [_LOOPBACK]

    @property
    def on_link(self) -> tuple[str, ...]:
        networks = (r.network for r in self.routes if not (r.gateway or r.is_default))
        return tuple(dict.fromkeys(str(each) for each in networks if _has_neighbours(each)))


def parse_routes(text: str) -> Survey:
    """Reads how a Mac is connected from the text of `netstat -rn`.

    Leaves out the entries that the kernel makes for single neighbours and destinations.
    """
    routes = []
    version, link_column = 0, 0
    for words in map(str.split, text.splitlines()):
        if len(words) == 1 and words[0].endswith(":"):
            version = {"Internet:": 4, "Internet6:": 6}.get(words[0], 0)
        elif words[:1] == ["Destination"] and "Netif" in words:
            link_column = words.index("Netif")
        elif version and 0 < link_column < len(words):
            destination, gateway, flags = words[:3]
            if not {"W", "L"} & set(flags) and (network := _network(destination, version)):
                gateway = gateway if "G" in flags else ""
                routes.append(Route(network, gateway, words[link_column], "I" in flags))
    if not link_column:
        raise Failure("cannot read the routing table: netstat's output has an unknown form")
    return Survey(tuple(routes))


def parse_listening_ports(text: str) -> frozenset[int]:
    """From `netstat -an -p tcp`, which writes a local end as `ADDRESS.PORT`."""
    rows = (words for words in map(str.split, text.splitlines()) if words[5:6] == ["LISTEN"])
    ports = (words[3].rpartition(".")[2] for words in rows)
    return frozenset(int(port) for port in ports if port.isdecimal())


def _network(text: str, version: int) -> Network | None:
    if text == "default":
        return ip_network("0.0.0.0/0" if version == 4 else "::/0")
    address, _, length = text.partition("/")
    address = address.partition("%")[0]
    if version == 4:  # netstat drops a network's trailing zeros, and a length that they imply
        octets = address.count(".") + 1
        address, length = address + ".0" * (4 - octets), length or str(8 * octets)
    try:
        return ip_network(f"{address}/{length or 128}", strict=False)
    except ValueError:
        return None


def _has_neighbours(network: Network) -> bool:
    special = network.is_link_local or network.is_multicast or network.is_loopback
    return not special and network.num_addresses > 1


def survey(run: Run) -> Survey:
    return parse_routes(run("netstat", "-rn"))


def configure(run: Run, link: str, addresses: Sequence[TunAddress]) -> None:
    ipv4, ipv6 = addresses
    run("ifconfig", link, "inet", f"{ipv4.own}/32", ipv4.own, "alias")
    run("ifconfig", link, "inet6", f"{ipv6.own}/{ipv6.network.prefixlen}", "alias")
    run("ifconfig", link, "mtu", str(MTU), "up")


def ensure(run: Run, link: str, addresses: Sequence[TunAddress], steer: bool) -> list[str]:
    """Returns the networks whose routes had to be added."""
    wanted = [*(each.network for each in addresses), *(HALVES if steer else ())]
    held = _routed_to(link, survey(run))
    missing = [network for network in wanted if network not in held]
    for network in HALVES:
        if network in held and not steer:
            _route(run, "delete", network, "-interface", link)
    if missing:
        run("ifconfig", link, "up")
    for network in missing:
        _route(run, "add", network, "-interface", link)
    # route(8) exits with 0 when the kernel refuses, so only the table tells.
    if missing and (refused := set(missing) - _routed_to(link, survey(run))):
        names = ", ".join(sorted(map(str, refused)))
        raise Failure(f"cannot route {names} into {link}. If another VPN is running, stop it")
    return list(map(str, missing))


def scope_defaults(run: Run, journal: Journal, found: Survey, wanted: bool) -> None:
    """A socket bound to the primary link has no route past the halves without one of these.

    The system keeps such a route for every other link, so ours stays when its link steps down.
    """
    scoped = {_key(route): route for route in found.routes if route.is_default and route.scoped}
    primary = {_key(route): route for route in found.defaults}
    for key in [key for key in journal.settings if key.startswith(_SCOPED)]:
        if key in scoped and key in primary:
            if wanted and scoped[key].gateway == primary[key].gateway:
                continue
            _scoped(run, "delete", scoped.pop(key))
        journal.forget([key])
    for key, route in primary.items():
        if wanted and key not in scoped:
            journal.remember({key: ""})
            _scoped(run, "add", route)
            if not any(r.is_default and r.scoped and _key(r) == key for r in survey(run).routes):
                raise Failure(f"cannot add a default route scoped to {route.link}")


def _key(route: Route) -> str:
    return f"{_SCOPED}IPv{route.network.version} {route.link}"


def _scoped(run: Run, verb: str, route: Route) -> None:
    way = [route.gateway] if route.gateway else ["-interface", route.link]
    _route(run, verb, route.network, *way, "-ifscope", route.link)


def _route(run: Run, verb: str, network: Network, *way: str) -> None:
    family = "-inet" if network.version == 4 else "-inet6"
    run("route", "-q", "-n", verb, family, str(network) if network.prefixlen else "default", *way)


def _routed_to(link: str, found: Survey) -> set[Network]:
    return {route.network for route in found.routes if route.link == link and not route.scoped}
