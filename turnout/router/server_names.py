"""Gives a proxy flow by address the name under which its server was just reached.

In passive FTP and the like, a server tells the client an address to connect to. A client that gave
the proxy a name made no DNS query, so that address would otherwise match no name rule.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Final

from turnout.core.addresses import as_address
from turnout.core.facts import UNKNOWN
from turnout.core.protocols import Answer, Refused
from turnout.router.flow import WEB_PORTS, Flow
from turnout.router.judge import Judge
from turnout.router.local import is_loopback
from turnout.router.observed import RENEWAL_STEP

FTP_PORTS: Final = (21, 990)
FIRST_DATA_PORT: Final = 1024
LOOKUP_TIMEOUT: Final = 2.0


class ServerNames:
    def __init__(
        self,
        judge: Judge,
        observe: Callable[[Answer], Awaitable[None]],
        see_every_flow: Callable[[bool], None],
    ) -> None:
        self._judge, self._observe, self._see_every_flow = judge, observe, see_every_flow
        self._unlocated: set[Flow] = set()  # open FTP connections whose address only a node knows

    async def learn(self, flow: Flow, hosts: Sequence[str]) -> None:
        """Files the `hosts` that a flow by name has reached as a DNS answer would be."""
        if not must_locate(self._judge, flow):
            return
        source, observed = flow.client[0], self._judge.observed
        if as_address(hosts[0]) is None:
            # The node was given the name. Asked through that node, it stays in the tunnel.
            route = replace(self._judge.name_route(flow.facts), route=flow.node)
            try:
                async with asyncio.timeout(LOOKUP_TIMEOUT):
                    hosts = await self._judge.resolver.addresses(flow.target, route, source)
            except (Refused, TimeoutError):
                flow.is_unlocated = True
                return
        hosts = tuple(host for host in hosts if not is_loopback(host))
        until = observed.now() + RENEWAL_STEP
        if not all(observed.holds(host, flow.target, until) for host in hosts):
            try:
                await self._observe(
                    Answer(flow.target, (), hosts, 0, (), source, is_from_dns=False)
                )
            except Refused:  # the table of names reports that it is full
                flow.is_unlocated = True

    def opened(self, flow: Flow) -> None:
        if flow.is_unlocated and flow.port in FTP_PORTS:
            self._unlocated.add(flow)
            self._see_every_flow(bool(self._unlocated))

    def closed(self, flow: Flow) -> None:
        if flow in self._unlocated:
            self._unlocated.remove(flow)
            self._see_every_flow(bool(self._unlocated))

    def suggest(self, flow: Flow) -> None:
        """Lets a nameless flow that may be such a server's data connection have its name."""
        if not self._unlocated or flow.listener is None or flow.transport != "tcp":
            return
        if flow.name or flow.port < FIRST_DATA_PORT or is_loopback(flow.host):
            return
        if names := {each.host for each in self._unlocated if each.client[0] == flow.client[0]}:
            flow.facts.name, flow.possible_names = UNKNOWN, (*sorted(names), None)


def must_locate(judge: Judge, flow: Flow) -> bool:
    """Whether a later flow to the server's address would need the name to take the same route."""
    if flow.port in WEB_PORTS:
        return False
    nameless = replace(flow.facts, name=None, address=flow.address, by_name=False)
    return judge.snapshot.decide(nameless).safest != flow.verdict
