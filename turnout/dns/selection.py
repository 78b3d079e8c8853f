"""Chooses the servers that a name is asked of, and the route to each."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from turnout.config.model import DnsServer, DnsSettings, SetServers
from turnout.core.addresses import Endpoint, as_address, show_endpoint
from turnout.core.classifier import Classifier
from turnout.core.facts import Facts
from turnout.core.grammar import parse_rule
from turnout.core.private import is_private_address
from turnout.core.protocols import NameRoute, Refusal, Refused, Routes
from turnout.core.sets import RuleSet
from turnout.core.text import printable
from turnout.core.verdict import DIRECT
from turnout.dns.local import by_suffix, is_local_name
from turnout.dns.system import SystemConfig

Sets = Mapping[str, RuleSet | None]  # None: it has not arrived

PORTAL_CACHE = "the portal"  # no node can have this name

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # and where a packet sent to each arrives
_DEFAULT_PORTS = {"udp": 53, "tcp": 53, "tls": 853, "https": 443}


class Target(NamedTuple):
    server: DnsServer
    route: str

    def __str__(self) -> str:
        way = "directly" if self.route == DIRECT else f"through {self.route}"
        return printable(f"{show_server(self.server)} {way}")


class Plan(NamedTuple):
    route: str  # whose cache holds the answer
    targets: tuple[Target, ...]
    source: str  # where the servers were named


def show_server(server: DnsServer) -> str:
    """Leaves out a DoH path, which often holds an account's id."""
    if server.port != _DEFAULT_PORTS[server.scheme]:
        place = show_endpoint(server.host, server.port)
    else:
        place = f"[{server.host}]" if ":" in server.host else server.host
    return place if server.scheme == "udp" else f"{server.scheme}://{place}"


def is_private_server(server: DnsServer) -> bool:
    address = as_address(server.host)
    return address is not None and is_private_address(address)


def _usable(listed: SetServers, route: NameRoute) -> list[DnsServer]:
    """Leaves out the servers that would draw a tunnelled name out of its tunnel."""
    if route.route == DIRECT:
        return [*listed.servers]
    return [
        server
        for server in listed.servers
        if server.scheme != "system" and (route.claimed or not is_private_server(server))
    ]


class Selector:
    def __init__(self, routes: Routes, system: SystemConfig, settings: DnsSettings) -> None:
        self._routes = routes
        self._system = system
        self.settings = settings
        self._sets: dict[str, Classifier] = {}  # each with the one rule that names its set
        self.own_endpoints: Collection[Endpoint] = ()
        self.is_ours: Callable[[str], bool] = lambda _: False

    def use_sets(self, sets: Sets) -> None:
        """Takes the sets of `dns.names`. One that has not arrived holds no name."""
        kept = {name: old for name, old in self._sets.items() if old.sets[name] is sets.get(name)}
        self._sets = {
            name: kept.get(name) or Classifier([parse_rule(name)], "inclusive", sets)
            for name in sets
            if sets[name] is not None
        }

    def plan(self, name: str, route: NameRoute) -> Plan:
        """Raises `Refused` when no server is left."""
        if route.portal:
            local = self._plan(self._system.view.servers, DIRECT, "the system's resolver")
            return local._replace(route=PORTAL_CACHE)
        if servers := by_suffix(self.settings.names, name):
            return self._exception(servers, route, "dns.names")
        for each in self.settings.sets:
            if self._holds(each.reference, name) and (usable := _usable(each, route)):
                return self._exception(usable, route, f"{each.reference} in dns.names")
        view = self._system.view
        if not route.claimed:
            if servers := by_suffix(view.domains, name):
                return self._plan(servers, DIRECT, "the system's resolver")
            if servers is not None or is_local_name(name):
                return self._plan(view.servers, DIRECT, "the system's resolver")
        if route.route == DIRECT:
            return self._plan(self.settings.direct, DIRECT, "dns.direct")
        return self.node_plan(route.route)

    def node_plan(self, node: str) -> Plan:
        if own := self._node_servers(node):
            return self._plan((DnsServer("udp", host) for host in own), node, "the node's DNS")
        return self._plan(self.settings.tunnel, node, "dns.tunnel")

    def bootstrap_plan(self, name: str) -> Plan:
        """A direct plan. A DNS server's own name is asked only of servers given by address."""
        plan = self.plan(name, NameRoute(DIRECT, claimed=False))
        listed = (*self.settings.direct, *self.settings.exception_servers)
        if all(server.host != name for server in listed):
            return plan
        by_address = [target.server for target in plan.targets if as_address(target.server.host)]
        if by_address:
            return self._plan(by_address, DIRECT, plan.source)
        return self._plan(self._system.view.servers, DIRECT, "the system's resolver")

    def _holds(self, reference: str, name: str) -> bool:
        members = self._sets.get(reference)
        return members is not None and members.decide(Facts(name, by_name=True)).certain.rule == 1

    def _node_servers(self, route: str) -> Iterable[str]:
        try:
            return self._routes.dialer(route).dns_servers
        except Refused:
            return ()  # a route with no dialer can be described, though not asked

    def _exception(self, servers: Iterable[DnsServer], route: NameRoute, source: str) -> Plan:
        targets: list[Target] = []
        for server in servers:
            nearby = server.scheme == "system" or is_private_server(server)
            targets += self._targets(
                [server], DIRECT if nearby and not route.claimed else route.route
            )
        all_direct = all(target.route == DIRECT for target in targets)
        return self._checked(Plan(DIRECT if all_direct else route.route, tuple(targets), source))

    def _plan(self, servers: Iterable[DnsServer], route: str, source: str) -> Plan:
        return self._checked(Plan(route, self._targets(servers, route), source))

    def _checked(self, plan: Plan) -> Plan:
        if not plan.targets:
            own = (
                "the adapter's settings"
                if sys.platform == "win32"
                else self._system.paths.resolv_conf
            )
            raise Refused(
                Refusal.NETWORK_UNREACHABLE,
                f"{plan.source} leaves no DNS server to ask other than Turnout itself: name one "
                f"in {own}, dns.direct or dns.names",
            )
        return plan

    def _targets(self, servers: Iterable[DnsServer], route: str) -> tuple[Target, ...]:
        return tuple(
            Target(server, route)
            for listed in servers
            for server in (self._system.view.servers if listed.scheme == "system" else (listed,))
            if route != DIRECT or not self._is_own(server)
        )

    def _is_own(self, server: DnsServer) -> bool:
        for listener, port in self.own_endpoints:
            if port != server.port or not (address := as_address(server.host)):
                continue
            own = as_address(listener)
            if own == _WILDCARDS.get(address, address):
                return True
            covers = own == "::" or (own == "0.0.0.0" and ":" not in address)
            if covers and self.is_ours(server.host):
                return True
        return False
