"""Chooses the route of a DNS query, and which of its answers are withheld or stood in for."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from turnout.apps.owners.lookup import Owner, WaitingClients
from turnout.core.addresses import Endpoint
from turnout.core.facts import UNKNOWN, Fact, Facts, Transport, Unknown
from turnout.core.log_throttle import LogThrottle
from turnout.core.protocols import NameRoute
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, kind_of, protection
from turnout.router.families import may_yield, yields
from turnout.router.judge import Judge, asked_for, is_guest
from turnout.router.local import is_ours_if_known
from turnout.router.snapshot import facts_of_name

log = logging.getLogger(__name__)


class QueryJudge:
    """Works from the rules and the learned names of the flows' judge."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._waiting = WaitingClients()
        self._log_throttle = LogThrottle(log)

    async def route_name(
        self, name: str, asker: Endpoint | None, transport: Transport
    ) -> NameRoute:
        judge = self._judge
        source = asker[0] if asker else UNKNOWN
        mac: str | Unknown | None = UNKNOWN
        if asker and Fact.MAC in judge.snapshot.classifier.uses:
            mac = await judge.neighbours.mac_of(asker[0])
        each_name = [facts_of_name(each, source, mac) for each in judge.stands_for(name)]
        may_lend = False
        if asker and [facts.name for facts in each_name] == [name]:
            may_lend = self.spares_look_up(each_name[0]) and await self._takes_stand_ins(
                asker, transport
            )
        if asker and any(Fact.OWNER in judge.snapshot.decide(facts).needs for facts in each_name):
            route = await self._route_by_asker(name, each_name, asker, transport)
        else:
            route = self._route_for(each_name, UNKNOWN)
        if may_lend and judge.stand_ins and not route.stand_ins and kind_of(route.route) == TUNNEL:
            return replace(route, stand_ins=partial(judge.stand_ins.lend, name), is_for_node=True)
        return route

    def spares_look_up(self, facts: Facts) -> bool:
        """Whether `dns.stand_ins` covers a name: it is tunnelled, and no rule needs its address."""
        config = self._judge.snapshot.config
        return (
            config.dns.stand_ins
            and config.gateway.enabled
            and Fact.ADDRESS not in self._judge.snapshot.decide(asked_for(facts, UNKNOWN)).needs
            and kind_of(self._judge.name_route(facts).route) == TUNNEL
        )

    async def _takes_stand_ins(self, asker: Endpoint, transport: Transport) -> bool:
        """Another host may ask here and route elsewhere, or answer for hosts that do."""
        judge = self._judge
        if not is_ours_if_known(asker[0]):
            return False
        if judge.forwarders.takes_stand_ins(await judge.owners.root_program_at(transport, asker)):
            return True
        self._log_throttle.warn(
            "dns.stand_ins: some queries get real answers, since a DNS forwarder on this machine "
            "may pass them on to other hosts or keep them"
        )
        return False

    async def _route_by_asker(
        self, name: str, each_name: Sequence[Facts], asker: Endpoint, transport: Transport
    ) -> NameRoute:
        """The route for the program that sent a query, or on whose behalf a resolver sent it."""
        judge = self._judge
        if is_guest(asker[0]):
            return self._route_for(each_name, None)
        owner = await judge.owners.search(transport, asker, None)
        is_relayed = owner is not None and owner.is_resolver
        if not is_relayed or (clients := await judge.owners.clients_of(transport, asker)) is None:
            route = self._route_for(each_name, self._asker_keys(owner))
            is_hidden = owner is None or is_relayed
            if (
                is_hidden
                and judge.stand_ins
                and [facts.name for facts in each_name] == [name]  # the flow will show no other
                and self.awaits_flow(each_name)
                and judge.forwarders.takes_stand_ins(owner.name if owner else "")
            ):
                return replace(route, stand_ins=partial(judge.stand_ins.lend, name))
            return route
        askers = self._waiting.possible_askers(name, clients)
        routes = [self._route_for(each_name, self._asker_keys(clients[each])) for each in askers]
        if not routes or len({route.route for route in routes}) > 1:
            # As for any unknown asker, one app's block does not deny the others their answers.
            unknown = self._route_for(each_name, UNKNOWN)
            routes = [unknown if route.route == BLOCK else route for route in routes] or [unknown]
        route = max(routes, key=lambda r: (protection(r.route), not r.portal, r.claimed, r.route))
        on_reply = self._waiting.add(askers[0], name) if len(askers) == 1 else None
        if len(routes) > 1:
            route = replace(route, goes_direct=self._route_for(each_name, UNKNOWN).goes_direct)
        return replace(route, relayed=True, on_reply=on_reply)

    def awaits_flow(self, each_name: Sequence[Facts]) -> bool:
        """Whether only some apps take the name into a tunnel, and the gateway will show which."""
        snapshot = self._judge.snapshot
        if not snapshot.config.gateway.enabled:
            return False
        unknown = self._route_for(each_name, UNKNOWN)
        if kind_of(unknown.route) != TUNNEL:
            return False
        if unknown.route != self._route_for(each_name, frozenset()).route:
            return True
        return any(
            snapshot.route(rival, facts) != snapshot.route(verdict, facts)
            for facts in each_name
            for verdict in [snapshot.decide(facts).certain]
            for rival in snapshot.derived.app_tunnels.before(verdict, facts)
        )

    def _route_for(
        self, each_name: Sequence[Facts], owner: frozenset[str] | Unknown | None
    ) -> NameRoute:
        judge = self._judge
        if owner is not UNKNOWN:
            each_name = [replace(facts, owner=owner) for facts in each_name]
        route = max(map(judge.name_route, each_name), key=lambda route: protection(route.route))
        if route.route == DIRECT or Fact.ADDRESS not in judge.snapshot.classifier.uses:
            return route
        flows = [replace(facts, by_name=False) for facts in each_name]  # they come by address
        return replace(route, goes_direct=partial(judge.goes_direct, flows))

    def may_withhold(self, name: str, asker: str, own: Sequence[str]) -> bool:
        judge = self._judge
        if Fact.ADDRESS not in judge.snapshot.classifier.uses:
            return False
        return any(
            may_yield(judge.snapshot, facts, own) for facts in self._flows_after(name, asker)
        )

    def withholds(self, name: str, asker: str, own: Sequence[str], other: Sequence[str]) -> bool:
        return any(
            yields(self._judge.snapshot, facts, own, other, self._judge.reachable)
            for facts in self._flows_after(name, asker)
        )

    def _flows_after(self, name: str, asker: str) -> list[Facts]:
        """What is known of the flows that follow an answer. They come by address."""
        return [
            replace(facts_of_name(n, asker), by_name=False) for n in self._judge.stands_for(name)
        ]

    def _asker_keys(self, owner: Owner | None) -> frozenset[str] | Unknown:
        return UNKNOWN if owner is None or owner.is_resolver else self._judge.keys_of(owner)
