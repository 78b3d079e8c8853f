"""Lets the native fast path repeat, for a while, how the router has just dialled a flow.

| a lease for | holds for | says |
|---|---|---|
| an action | any flow that the classifier alone gives that action | the node's outlet |
| a name | flows from one address to that name and port | the address, the outlet or both |
| a flow | one captured connection that has been judged | the node's outlet |

All are revoked when the rules, a DNS answer, a group's pick, a node's health or its child changes.
A lease is never extended, so the router still dials now and then, with all of its checks.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from turnout.core.addresses import Endpoint, as_address
from turnout.core.facts import UNKNOWN, Fact
from turnout.core.protocols import Dialer, Outlet
from turnout.core.verdict import DIRECT
from turnout.fastpath.interface import Acceptor, Way
from turnout.router.flow import Flow
from turnout.router.router import Router
from turnout.router.server_names import FTP_PORTS, must_locate
from turnout.upstream.engine.dialer import EngineDialer

LEASE_SECONDS = 30.0
GROUP_LEASE_SECONDS = 2.0  # a group checks its pick only while it sees that being used
FLOW_LEASE_SECONDS = 1.0
# The fast path gives up after twice this where the router has other ways to try.
QUICK_DIAL_SECONDS = 0.125
RESOLVER_CHECK_SECONDS = 1.0
MAX_AWAITED = 16_384
AWAITED_SECONDS = 5.0  # long after its lease, and the dial that it may have begun

_ADDRESS = int(Fact.ADDRESS)
_Ends = tuple[Endpoint, str, int]


class Leases:
    def __init__(self, acceptor: Acceptor, router: Router) -> None:
        self._acceptor, self._router, self._judge = acceptor, router, router.judge
        self._outlets: dict[tuple[str, str], tuple[Way, float]] = {}  # by route and node
        self._awaited: OrderedDict[_Ends, tuple[Flow, float]] = OrderedDict()  # the oldest first
        self._names_until = 0.0
        self._resolver_check: asyncio.TimerHandle | None = None

    def revoke(self) -> None:
        self._outlets.clear()
        self._names_until = 0.0
        self._acceptor.revoke_leases()

    def learn(self, flow: Flow, dialer: Dialer, hosts: Sequence[str], took: float) -> None:
        """From a flow that the router has just dialled, under the rules in force."""
        outlet = dialer.outlet(self.revoke) if isinstance(dialer, EngineDialer) else None
        seconds = GROUP_LEASE_SECONDS if flow.member else LEASE_SECONDS
        if outlet is not None and took < QUICK_DIAL_SECONDS:
            self._lease_outlet(flow, outlet, seconds)
        elif dialer.name != DIRECT:
            return
        if self._is_alike_for_all(flow):
            self._lease_name(flow, outlet, hosts, seconds, took < QUICK_DIAL_SECONDS)

    def lease_flow(self, flow: Flow) -> bool:
        """For a judged flow that is on its way to the fast path. False if that cannot dial it."""
        now, node = time.monotonic(), self._judge.choose_member(flow)
        way, until = self._outlets.get((flow.route, node), (None, 0.0))
        if way is None or until < now or flow.has_stand_in or not self._has_room(now):
            return False
        ends = flow.client, flow.host, flow.port
        if ends in self._awaited:  # an earlier connection with these ports may be in the batch
            self._acceptor.catch_up()
            self._awaited.pop(ends, None)
        self._awaited[ends] = flow, now + AWAITED_SECONDS
        self._acceptor.lease_flow(flow.client, (flow.host, flow.port), way, FLOW_LEASE_SECONDS)
        return True

    def take_flow(self, client: Endpoint, host: str, port: int) -> Flow | None:
        awaited = self._awaited.pop((client, host, port), None)
        return awaited[0] if awaited else None

    def void_flow(self, flow: Flow) -> None:
        """Keeps an earlier connection's lease from another that has the same ports."""
        if (flow.client, flow.host, flow.port) in self._awaited:
            self._acceptor.lease_flow(flow.client, (flow.host, flow.port), Way(), 0)

    def _has_room(self, now: float) -> bool:
        def has_expired() -> bool:
            return bool(self._awaited) and next(iter(self._awaited.values()))[1] < now

        if has_expired():
            self._acceptor.catch_up()
        while has_expired():
            self._awaited.popitem(last=False)
        return len(self._awaited) < MAX_AWAITED

    def _lease_outlet(self, flow: Flow, outlet: Outlet, seconds: float) -> None:
        way, groups = Way(outlet, has_fallback=True), self._router.groups
        self._outlets[flow.route, flow.node] = way, time.monotonic() + seconds
        if not (groups and groups.picks_by_site(flow.route)):
            rules = self._judge.snapshot.classifier.rules
            rule = flow.verdict.rule - 1 if flow.verdict.rule else len(rules) + 1  # the default's
            if flow.verdict.reason in ("rule", "default"):
                self._acceptor.lease_action(rule, way, seconds)

    def _is_alike_for_all(self, flow: Flow) -> bool:
        """Whether the name, the port and the client's address alone led to the flow's route."""
        return (
            flow.facts.by_name
            and flow.listener is not None
            and flow.facts.protocol is UNKNOWN
            and not (flow.tried & ~_ADDRESS or flow.unsettled or flow.lookup_failure)
            and not (flow.is_unlocated or flow.port in FTP_PORTS)
            and Fact.SOURCE_PORT not in self._judge.snapshot.classifier.uses
        )

    def _lease_name(
        self,
        flow: Flow,
        outlet: Outlet | None,
        hosts: Sequence[str],
        seconds: float,
        is_quick: bool,
    ) -> None:
        address = as_address(hosts[0]) if outlet else flow.address
        has_fallback = outlet is not None or len(hosts) > 1
        rests_on_answer = bool(address) or must_locate(self._judge, flow)
        if rests_on_answer:
            seconds = min(seconds, self._lifetime(flow, address))
        if (has_fallback and not is_quick) or not (address or outlet):
            seconds = 0  # which also ends an earlier lease
        way = Way(outlet, address or "", bool(flow.addresses), has_fallback)
        self._acceptor.lease_name(flow.client[0], flow.host, flow.port, way, seconds)
        if rests_on_answer and seconds > 0:
            self._names_until = max(self._names_until, time.monotonic() + seconds)
            self._check_resolver_soon()

    def _lifetime(self, flow: Flow, address: str | None) -> float:
        """For how long the router would find the same addresses without asking anyone."""
        by_name = self._judge.name_route(flow.facts)
        routes = {by_name} if flow.addresses else set()
        if flow.route == DIRECT or not flow.addresses:
            routes.add(replace(by_name, route=flow.node))
        answers = [self._judge.resolver.cached(flow.host, route) for route in routes]
        if address and not any(address in addresses for addresses, _ in answers):
            return 0
        return min(seconds for _, seconds in answers)

    def _check_resolver_soon(self) -> None:
        if self._resolver_check is None:
            loop = asyncio.get_running_loop()
            self._resolver_check = loop.call_later(RESOLVER_CHECK_SECONDS, self._check_resolver)

    def _check_resolver(self) -> None:
        """Nothing announces a change of the hosts file or of the system's servers."""
        self._resolver_check = None
        if time.monotonic() < self._names_until:
            self._judge.resolver.check_ready()
            self._check_resolver_soon()
