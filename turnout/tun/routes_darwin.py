"""The utun's addresses and routes, and the scoped default routes for our own sockets. Blocks."""

from collections.abc import Callable, Sequence
from ipaddress import ip_network

from turnout.core.errors import Failure
from turnout.firewall.journal import Journal
from turnout.tun.addressing import Network, TunAddress
from turnout.tun.survey_darwin import Route, Survey, parse_routes

Run = Callable[..., str]

MTU = 9000
# Each half outranks the default route, which stays as the system set it.
HALVES = tuple(map(ip_network, ("0.0.0.0/1", "128.0.0.0/1", "::/1", "8000::/1")))
_SCOPED = "scoped default "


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
