"""Judges flows, dials for them and keeps track of them, for every ingress.

Nothing is sent by a route that the rules in force do not give: after each wait, a flow is judged
again if they have changed. No flow may come back into this machine with a trust that its client
lacks.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from turnout.apps.owners.lookup import Owners
from turnout.core.addresses import Endpoint, as_address
from turnout.core.errors import Failure
from turnout.core.facts import Fact, Transport
from turnout.core.protocols import (
    Answer,
    Carrier,
    Dialer,
    NameRoute,
    Refusal,
    Refused,
    Resolver,
    Stream,
)
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL
from turnout.relay import Relay
from turnout.router import local
from turnout.router.associations import Associations
from turnout.router.changes import Changes
from turnout.router.flow import USUAL_WAY, Flow
from turnout.router.judge import Identify, Judge, Sniff
from turnout.router.query_judge import QueryJudge
from turnout.router.server_names import ServerNames
from turnout.router.snapshot import Snapshot
from turnout.router.table import FlowTable
from turnout.upstream.direct import DirectDialer
from turnout.upstream.groups import Groups
from turnout.upstream.node_dialer import NodeDialer
from turnout.upstream.sockets import refusal_for

REJUDGE_TIMEOUT = 2.0  # for the look-ups that new rules need on open flows
START_TIMEOUT = 4.0  # for a query or a flow that comes before its node has been started

_OWN_PORT = "that is Turnout's own port"

EACH_TURN = 16  # flows of one source in one turn of the event loop

# Told of a flow, its dialer, the hosts that were given to that, and how many seconds it took.
OnDial = Callable[[Flow, Dialer, Sequence[str], float], None]
Enforce = Callable[[Sequence[str]], Awaitable[None]]


async def no_firewall(_addresses: Sequence[str]) -> None:
    pass


class Router:
    def __init__(
        self,
        snapshot: Snapshot,
        dialers: Callable[[str], Dialer],
        relay: Relay,
        owners: Owners,
        resolver: Callable[[], Resolver],
        mark: int | None = None,
        groups: Groups | None = None,
        changes: Changes | None = None,
        enforce: Enforce = no_firewall,
    ) -> None:
        """`enforce` returns once the firewall holds what the given addresses call for."""
        self.groups, self._enforce = groups, enforce
        self.judge = Judge(
            snapshot,
            lambda address: local.has_route(address, mark),
            owners,
            resolver,
            groups.in_use if groups else lambda route, _host: route,
            changes,
        )
        self.query_judge = QueryJudge(self.judge)
        self.table = FlowTable()
        self.relay = relay
        self._reasons_to_see_all: set[str] = set()
        self._server_names = ServerNames(
            self.judge, self.observe, partial(self.see_every_flow, "FTP")
        )
        self._last_enforced = snapshot  # the rules that open flows were last checked against
        self._own_listeners: Collection[Endpoint] = ()
        self._control_ports: set[int] = set()
        self._dialers, self._mark = dialers, mark
        self._burst_limiter = BurstLimiter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._dial_watchers: list[OnDial] = []
        self._start: asyncio.Event | None = None  # while the daemon starts; set once it has
        self.associations = Associations(self.table.shortages)

    @property
    def snapshot(self) -> Snapshot:
        return self.judge.snapshot

    @property
    def mark(self) -> int | None:
        """That of the daemon's own sockets."""
        return self._mark

    @property
    def own_listeners(self) -> Collection[Endpoint]:
        return self._own_listeners

    @own_listeners.setter
    def own_listeners(self, listeners: Collection[Endpoint]) -> None:
        self._own_listeners = listeners
        self.judge.changes.fast_path_limits_changed()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Meanwhile, queries and flows wait a little for a node that has no dialer yet."""
        start = self._start = asyncio.Event()
        try:
            yield
        finally:
            self._start = None
            start.set()

    async def _wait_for_start(self, route: str) -> None:
        if self._start is None or route in (BLOCK, TUNNEL):
            return
        try:
            self._dialers(route)
        except Refused:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._start.wait(), START_TIMEOUT)

    def close_off(self, port: int, is_closed: bool = True) -> None:
        """Keeps flows from a port of the API, where they would pass for the daemon's."""
        (self._control_ports.add if is_closed else self._control_ports.discard)(port)
        self.judge.changes.fast_path_limits_changed()

    @property
    def own_ports(self) -> set[int]:
        """A fast path must leave flows to these ports to the router."""
        return {port for _, port in self._own_listeners} | self._control_ports

    @property
    def must_see_every_flow(self) -> bool:
        return bool(self._reasons_to_see_all)

    def see_every_flow(self, reason: str, applies: bool) -> None:
        """While any reason applies, no fast path dials a flow by itself."""
        if applies != (reason in self._reasons_to_see_all):
            self._reasons_to_see_all ^= {reason}
            self.judge.changes.fast_path_limits_changed()

    def start_task(self, work: Coroutine[Any, Any, None]) -> None:
        """For a flow that its ingress no longer waits for."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def watch_dials(self, on_dial: OnDial) -> None:
        """`on_dial` hears of each TCP flow that is dialled with no change of rules meanwhile."""
        self._dial_watchers.append(on_dial)

    async def open(self, flow: Flow, carrier: Carrier) -> Stream:
        """Dials for a caller that moves the bytes itself, and calls `finish` afterwards."""
        try:
            await self.admit(flow)
            upstream = await self.dial(flow)
        except Refused as refused:
            self.table.refuse(flow, refused)
            raise
        self.track(flow, carrier)
        return upstream

    async def take_turn(self, source: str) -> None:
        """Lets other sources' new flows pass, if this one has just had many."""
        if turn := self._burst_limiter.wait(source):
            await turn

    async def admit(
        self,
        flow: Flow,
        sniff: Sniff | None = None,
        identify: Identify | None = None,
        has_hello: bool = False,
    ) -> None:
        await self.take_turn(flow.client[0])
        self.judge.begin(flow)
        self._server_names.suggest(flow)
        self.table.number(flow)
        if self._start and flow.facts.by_name and self.judge.evaluate(flow) & Fact.ADDRESS:
            await self._wait_for_start(self.judge.name_route(flow.facts).route)
        await self.judge.settle(flow, sniff, identify)
        if has_hello and sniff and self.judge.needs_hello(flow):
            self.judge.take_name(flow, await sniff())
            await self.judge.settle(flow, sniff, identify)
        self.table.nameless += self.judge.went_nameless(flow)

    async def select_dialer(self, flow: Flow) -> tuple[Dialer, Sequence[str]]:
        """The dialer for a judged flow, and the hosts to give it."""
        if flow.route == BLOCK:
            raise Refused(Refusal.BLOCKED, _why_blocked(flow))
        await self._wait_for_start(flow.route)
        dialer = self.dialer(self.judge.choose_member(flow))
        if flow.direct_way is not USUAL_WAY and dialer.name == DIRECT:
            link, source = flow.direct_way
            if link is None:
                why = "this machine's routes or firewall do not let it out directly"
                raise Refused(Refusal.NETWORK_UNREACHABLE, why)
            dialer = DirectDialer(self._mark, link, source)
        by_name = await may_pass_name(flow, dialer, self._control_ports)
        hosts = await self.judge.hosts(flow, by_name)
        refuse_self_connect(flow, hosts, self._own_listeners, self._control_ports)
        return dialer, hosts

    async def dial(self, flow: Flow) -> Stream:
        """Connects by the flow's route, and again if the rules change it in the meantime."""
        failed: set[str] = set()
        while True:
            checkpoint, route = self.judge.changes.checkpoint(), flow.route
            if self.groups:
                await self.groups.revive(route, flow.name or flow.host)
            dialer, hosts = await self.select_dialer(flow)
            if await self.judge.settle_if_changed(flow, checkpoint):
                continue  # not even a handshake may take the old route
            began = time.monotonic()
            try:
                upstream = await dialer.connect(hosts, flow.port)
            except Refused as refused:
                if await self.has_other_member(flow, refused, failed):
                    await self.judge.settle(flow)
                    continue
                raise
            took = time.monotonic() - began
            try:
                if flow.facts.by_name or flow.has_stand_in:
                    await self.locate(flow, route, upstream, hosts)
                if not await self.judge.settle_if_changed(flow, checkpoint):
                    self._tell_of_dial(flow, dialer, hosts, took)
            except BaseException:
                upstream.socket.close()
                raise
            if self.judge.may_stay(flow, route):
                return upstream
            upstream.socket.close()

    def _tell_of_dial(self, flow: Flow, dialer: Dialer, hosts: Sequence[str], took: float) -> None:
        if self.judge.node_for(flow) == dialer.name:  # a group may have moved on
            for on_dial in self._dial_watchers:
                on_dial(flow, dialer, hosts, took)

    async def locate(self, flow: Flow, route: str, upstream: Stream, hosts: Sequence[str]) -> None:
        """Notes where a flow by name has arrived, once `hosts` were dialled by `route`."""
        if route == DIRECT:
            with contextlib.suppress(OSError):
                flow.facts.address = upstream.socket.getpeername()[0]
                hosts = (flow.facts.address,)
        await self._server_names.learn(flow, hosts)

    def expect_related(self, flow: Flow) -> None:
        """Call it before the server's first bytes are relayed, since a client acts on those."""
        self._server_names.opened(flow)

    def track(self, flow: Flow, carrier: Carrier) -> None:
        flow.carrier = carrier
        self.table.add(flow)
        if self.groups and flow.member:
            self.groups.carried(flow.member, carrier)

    def finish(self, flow: Flow) -> None:
        self._server_names.closed(flow)
        unanswered = self.table.remove(flow) and flow.carrier and not flow.carrier.received
        if unanswered and flow.route != DIRECT:
            with contextlib.suppress(Refused):
                self.dialer(flow.node).suspect()
            if self.groups and flow.member:
                self.groups.suspect(flow.member)

    async def judge_again(self, changed_nodes: Collection[str] = ()) -> int:
        """After a new snapshot: ends the flows whose route has changed, and returns how many."""
        self.associations.forget_refusals()
        before = {flow: flow.node for flow in self.table}
        unsure = [flow for flow in before if self.judge.evaluate(flow)]
        ended = self._end_changed(before, before.keys() - set(unsure), changed_nodes)
        if unsure:
            await self.judge.find_owners(unsure)
            waiting = [flow for flow in unsure if self.judge.evaluate(flow)]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REJUDGE_TIMEOUT):
                    await asyncio.gather(*(self.judge.settle(flow) for flow in waiting))
            ended += self._end_changed(before, unsure, changed_nodes)
        self._last_enforced = self.snapshot
        return ended

    def is_newly_claimed(self, flow: Flow) -> bool:
        """Whether a rule added since the last `judge_again` may cover a direct flow's name.

        While no rule needs a flow's name, its hello is not read, and it cannot be read later.
        """
        return self.judge.may_be_claimed(flow, self._last_enforced)

    def end_flows_from(self, ingress: str) -> None:
        for flow in self.table:
            if flow.ingress == ingress and flow.carrier:
                flow.carrier.close()

    def end_flows_by(self, nodes: Collection[str]) -> None:
        self.associations.close_links_of(nodes)
        for flow in self.table:
            if flow.node in nodes and flow.carrier:
                flow.carrier.close()

    def end_flows_since(self, moment: float, nodes: Collection[str]) -> None:
        for flow in self.table:
            if flow.node in nodes and flow.started >= moment and flow.carrier:
                flow.carrier.close()

    def end_flows_until(self, moments: Mapping[str, float]) -> int:
        """Ends each node's flows that began by its moment, and returns how many."""
        ended = 0
        for flow in list(self.table):
            is_over = flow.node in moments and flow.started <= moments[flow.node]
            if is_over and self.table.remove(flow) and flow.carrier:
                flow.carrier.close()
                self.table.note(flow, f"ended, since a front of {flow.node} has gone or changed")
                ended += 1
        return ended

    def close(self) -> None:
        self.associations.close()
        for task in self._tasks:
            asyncio.get_running_loop().call_soon(task.cancel)  # once it has begun, and can clean up
        for flow in self.table:
            if flow.carrier:
                flow.carrier.close()

    # What the resolver asks of the router.

    def dialer(self, route: str) -> Dialer:
        if route == BLOCK:
            raise Refused(Refusal.BLOCKED, "blocked by Turnout's rules")
        if route == TUNNEL:
            raise Refused(Refusal.NODE_DOWN, "no node is selected; add one with `turnout node add`")
        try:
            return self._dialers(route)
        except Refused:
            if self._start is None:
                raise
            raise Refused(Refusal.NODE_DOWN, f"{route} is still being started") from None

    async def route_name(
        self, name: str, asker: Endpoint | None, transport: Transport
    ) -> NameRoute:
        route = await self.query_judge.route_name(name, asker, transport)
        if self._start is None:
            return route
        if route.on_reply:
            route.on_reply()
        await self._wait_for_start(route.route)
        # A group may have picked its member by now.
        return await self.query_judge.route_name(name, asker, transport)

    async def observe(self, answer: Answer) -> None:
        """Files an answer, and returns once the firewall follows it. Raises only `Refused`."""
        if touched := self.judge.learn(answer):
            try:
                await self._enforce(touched)
            except (Failure, OSError) as error:
                raise Refused(
                    Refusal.OVERLOADED, f"the firewall was not updated: {error}"
                ) from None

    async def has_other_member(self, flow: Flow, refused: Refused, failed: set[str]) -> bool:
        """Whether the flow's group, told of the failure, has moved to a member not yet tried."""
        if self.groups is None or flow.member is None:
            return False
        if refused.refusal not in (Refusal.NODE_DOWN, Refusal.TIMED_OUT):
            self.groups.suspect(flow.member)
            return False
        failed.add(flow.member)
        await self.groups.recheck(flow.route, flow.name or flow.host, flow.member)
        return self.judge.node_for(flow) not in failed

    def _end_changed(
        self, before: dict[Flow, str], flows: Collection[Flow], changed_nodes: Collection[str]
    ) -> int:
        ended = 0
        for flow in flows:
            node = before[flow]
            may_stay = self.snapshot.allows(flow.route, node) and node not in changed_nodes
            if may_stay and not (node == DIRECT and self.is_newly_claimed(flow)):
                flow.member = None if node == flow.route else node
                continue
            flow.member = None
            if self.table.remove(flow) and flow.carrier:
                flow.carrier.close()
                self.table.note(flow, f"ended, since it was going by {before[flow]}")
                ended += 1
        return ended


def _why_blocked(flow: Flow) -> str:
    if flow.verdict.action == DIRECT:
        return "the kill switch is in lockdown, which blocks direct traffic"
    if flow.unsettled and flow.lookup_failure:
        return f"a rule may block its address, and the look-up failed: {flow.lookup_failure}"
    return "blocked by Turnout's rules"


async def may_pass_name(flow: Flow, dialer: Dialer, control_ports: Collection[int]) -> bool:
    """Whether the node may resolve the name. One on this machine could find it to be here."""
    is_named = flow.facts.by_name or flow.has_stand_in
    if not (dialer.takes_names and is_named and isinstance(dialer, NodeDialer)):
        return dialer.takes_names
    if flow.target.endswith(".onion"):  # it has no address, and must not be asked for (RFC 7686)
        return True
    if not (_is_remote(flow) or flow.port in control_ports):
        return True
    if not dialer.health.addresses:
        await dialer.health.confirm()
    addresses = dialer.health.addresses
    return bool(addresses) and not any(map(_leads_here, addresses))


def refuse_self_connect(
    flow: Flow,
    hosts: Sequence[str],
    own_listeners: Collection[Endpoint],
    control_ports: Collection[int],
) -> None:
    """Refuses a flow that would reach this machine, or Turnout itself, as a local one."""
    # These two hold on any route, since a node may be a proxy on this machine.
    if _is_remote(flow) and any(map(_leads_here, hosts)):
        raise Refused(Refusal.BLOCKED, "remote clients may not reach this machine by its proxy")
    if flow.port in control_ports and any(map(_leads_here, hosts)):
        raise Refused(Refusal.BLOCKED, _OWN_PORT)
    for address, port in own_listeners if flow.route == DIRECT else ():
        for host in hosts if port == flow.port else ():
            if host == address or local.is_wildcard(host):
                raise Refused(Refusal.BLOCKED, _OWN_PORT)
            if local.is_wildcard(address) and local.is_ours(host):
                raise Refused(Refusal.BLOCKED, _OWN_PORT)


def _is_remote(flow: Flow) -> bool:
    return flow.listener is not None and not local.is_loopback(flow.client[0])


def _may_be_loopback(host: str) -> bool:
    if address := as_address(host):
        return local.is_loopback(address)
    return host.rpartition(".")[2] == "localhost"


def _leads_here(host: str) -> bool:
    if _may_be_loopback(host):
        return True
    address = as_address(host)
    try:
        return address is not None and local.is_heard_here(address)
    except OSError as error:
        raise refusal_for(error.errno, "cannot tell whether the address is local") from None


class BurstLimiter:
    """Admits a burst of new flows a few at a time, so that other sources' flows get through.

    Those who wait are bounded by their ingress's shares.
    """

    def __init__(self) -> None:
        self._passed: dict[str, int] = {}  # in this turn
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    def wait(self, source: str) -> asyncio.Future[None] | None:
        """None if the flow may go on at once."""
        if not self._passed:
            asyncio.get_running_loop().call_soon(self._next_turn)
        passed = self._passed[source] = self._passed.get(source, 0) + 1
        if passed <= EACH_TURN:
            return None
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(source, deque()).append(turn)
        return turn

    def _next_turn(self) -> None:
        self._passed = dict.fromkeys(self._waiting, EACH_TURN)
        for source, queue in list(self._waiting.items()):
            for _ in range(min(EACH_TURN, len(queue))):
                if not (turn := queue.popleft()).cancelled():
                    turn.set_result(None)
            if not queue:
                del self._waiting[source]
        if self._passed:
            asyncio.get_running_loop().call_soon(self._next_turn)
