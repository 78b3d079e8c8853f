"""Lists, judges again, ends and prolongs the flows that the kernel carries.

Conntrack is their table, and their facts are fetched anew. Plain functions block.
"""

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from turnout.core import marks
from turnout.core.facts import UNKNOWN, Fact
from turnout.core.protocols import Exit
from turnout.core.tasks import paced
from turnout.core.verdict import DIRECT, Verdict
from turnout.firewall import sysctl_linux
from turnout.firewall.conntrack_linux import Conntrack, Ends, Tracked
from turnout.router import local
from turnout.router.flow import Flow
from turnout.router.observed import GRACE
from turnout.router.router import Router
from turnout.router.shares import FairCache
from turnout.tun.closed_sockets_linux import ClosedSockets
from turnout.tun.portless import portless_flow
from turnout.tun.survey_linux import client_udp_ports, open_sockets

MAX_REMEMBERED = 4096
_SETTLING_SECONDS = 10  # by then a flow that was handed off is in conntrack

_Key = tuple[str, tuple[str, int], str, int]

_RELAYED_LEASE = 900  # seconds
_CUT_LEASE = 86_400

Digest = TypeVar("Digest")


class KernelFlows:
    def __init__(self, router: Router, closed_sockets: ClosedSockets) -> None:
        self._router, self._closed_sockets = router, closed_sockets
        # Lately handed off, for what cannot be found again: an id, a start and a sniffed name.
        self._remembered: FairCache[_Key, Flow] = FairCache(MAX_REMEMBERED)
        self._inherited: set[_Key] = set()
        self._proxied_before: set[_Key] = set()
        self._forgotten = 0  # before the census had met them

    def note(self, flow: Flow) -> None:
        flow.in_kernel = True
        if oldest := self._remembered.put(flow.client[0], _key(flow), flow):
            self._forgotten += oldest.carrier is None
        self._router.table.note(flow)

    def forget(self, flow: Flow) -> None:
        """For a flow that has ended. A newer one may have its addresses and ports by now."""
        if self._remembered.get(flow.client[0], _key(flow)) is flow:
            self._remembered.pop(flow.client[0], _key(flow))

    async def forget_ended(self) -> None:
        """The kernel's reports of endings are lost in a burst, so now and then it is asked."""
        recent = time.time() - _SETTLING_SECONDS
        ended = {key: flow for _, key, flow in self._remembered.items() if flow.started < recent}

        def remove_live(live: Iterator[Tracked]) -> None:
            for each in live:
                ended.pop(_key(_flow_of(_from_client(each))), None)

        if ended:
            await digest_carried(remove_live)
        for flow in ended.values():
            self.forget(flow)

    def note_existing_flows(self) -> None:
        """Notes which connections are older than the steering. It blocks."""
        self._inherited = {("tcp", each.local, *each.remote) for each in open_sockets("tcp")}
        client_ports = client_udp_ports()
        snapshot = self._router.snapshot
        tests_sockets = bool(
            snapshot.rule_keys or snapshot.pins or Fact.PROTOCOL in snapshot.classifier.uses
        )
        with contextlib.closing(Conntrack()) as conntrack:
            for tracked in conntrack.dump():
                key = _key(_flow_of(tracked.ends))
                if tracked.mark in (marks.ASK, marks.RELAY):
                    self._proxied_before.add(key)
                elif tracked.mark != marks.INBOUND and tracked.ends.destination_port == 53:
                    conntrack.delete(tracked.ends)  # or it would keep its old destination
                elif not tracked.mark and _is_late_answer(tracked.ends):
                    conntrack.delete(tracked.ends)  # or queries would leave as its replies
                elif tracked.ends.protocol == socket.IPPROTO_TCP:
                    self._inherited.add(key)
                elif tests_sockets and _is_direct_datagram_flow(tracked):
                    conntrack.revoke(tracked)  # its socket may have closed unreported
                elif not tracked.mark and _is_served(tracked, client_ports):
                    # The firewall tells an inbound flow by its first packet, and that has passed.
                    conntrack.set_mark(tracked.ends, marks.INBOUND)
        self._inherited -= self._proxied_before

    def is_inherited(self, flow: Flow) -> bool:
        return _key(flow) in self._inherited

    def needed_sniffing(self, flow: Flow) -> bool:
        sniffed = self._router.snapshot.config.gateway.sniffs(flow.port)
        return sniffed and self._router.judge.went_nameless(flow)

    def was_proxied(self, flow: Flow) -> bool:
        """Whether an earlier daemon may have tunnelled it by a name or protocol not known now."""
        if flow.transport != "udp" or _key(flow) not in self._proxied_before:
            return False
        snapshot = self._router.snapshot
        unread = replace(flow.facts, protocol=UNKNOWN)
        if flow.facts.protocol is None and Fact.PROTOCOL in snapshot.decide(unread).needs:
            return True
        return self._router.judge.went_nameless(flow) or (
            snapshot.config.gateway.sniffs(flow.port)
            and Fact.NAME in snapshot.decide(replace(flow.facts, name=UNKNOWN)).needs
        )

    async def keep_relayed(self) -> None:
        """Conntrack soon forgets a silent half-closed connection, and its redirection with it."""
        while True:
            await asyncio.sleep(sysctl_linux.half_closed_timeout() / 3)
            relayed = [
                Ends(socket.IPPROTO_TCP, *flow.client, flow.host, flow.port)
                for flow in self._router.table
                if flow.ingress == "tun" and flow.transport == "tcp"
            ]
            if relayed:
                with contextlib.suppress(OSError):  # the next round is still in time
                    await asyncio.to_thread(prolong, relayed)

    def flow_for(self, tracked: Tracked, route: str | None) -> Flow | None:
        """For a connection that is met for the first time. None if its node has gone."""
        flow = _flow_of(_from_client(tracked))
        known = self._remembered.get(flow.client[0], _key(flow))
        if known is not None and known.carrier is None and route in (known.way, None):
            return known
        if route is None:
            return None
        self._router.judge.begin(flow)
        self._router.judge.evaluate(flow)
        flow.route, flow.in_kernel = route, True
        if self._forgotten:  # it was counted when it was handed off
            self._forgotten -= 1
            flow.way, flow.entered = route, (0, 0)
        else:
            self._router.table.decided(flow, route)
        return flow

    async def verdicts_now(self, flows: Sequence[Flow]) -> list[Verdict]:
        copies = [replace(flow, facts=replace(flow.facts)) async for flow in paced(flows)]
        await self._settle(copies)
        return [copy.verdict for copy in copies]

    async def judge_again(
        self, exits: Mapping[str, Exit], changed_nodes: Collection[str]
    ) -> list[Tracked]:
        """Takes the kernel's verdict from each flow that should no longer have it."""
        routes, doomed = routes_of(exits), []
        live = [each for each in await carried() if not (each.closed and each.mark in routes)]
        flows = [self._unjudged(tracked) async for tracked in paced(live)]
        await self._settle(flows)
        for tracked, flow in zip(live, flows, strict=True):
            route = routes.get(tracked.mark)
            if route is None or route in changed_nodes or not self._may_take(flow, route):
                doomed.append(tracked)
                if route and not flow.taken:  # the rule that let it out is no longer known
                    flow.way, flow.taken = route, (route, Verdict(route, None), False)
                self._router.table.note(flow, f"ended, since it was going by {route or 'a node'}")
            else:
                self._closed_sockets.watch_older(flow)
        await asyncio.to_thread(end, doomed)
        return doomed

    async def names_in_use(self) -> list[tuple[str, str, float]]:
        """Fresh sightings for the addresses of open flows, which must outlast their answers."""
        observed, expires = self._router.judge.observed, time.time() + GRACE
        addresses = await digest_carried(
            lambda flows: {each.ends.destination for each in flows if not each.closed}
        )
        addresses |= {flow.host for flow in self._router.table if flow.ingress == "tun"}
        return [(each, name, expires) for each in addresses for name in observed.names_at(each)]

    def _unjudged(self, tracked: Tracked) -> Flow:
        flow = _flow_of(_from_client(tracked))
        if known := self._remembered.get(flow.client[0], _key(flow)):
            return replace(known, facts=replace(known.facts))
        self._router.judge.begin(flow)
        return flow

    async def _settle(self, flows: Sequence[Flow]) -> None:
        judge = self._router.judge
        unsure = [flow async for flow in paced(flows) if judge.evaluate(flow)]
        await judge.find_owners(unsure)
        async for flow in paced(unsure):
            await judge.settle(flow)

    def _may_take(self, flow: Flow, route: str) -> bool:
        """A name that has come to share the address since is no reason to end a flow."""
        snapshot = self._router.snapshot
        if route == DIRECT and self._router.is_newly_claimed(flow):
            return False
        if snapshot.allows(flow.route, route):
            return True
        if Fact.NAME not in flow.unsettled:
            return False
        for name in flow.possible_names:
            facts = replace(flow.facts, name=name)
            if snapshot.allows(snapshot.route(snapshot.decide(facts).safest, facts), route):
                return True
        return False


def _from_client(tracked: Tracked) -> Ends:
    if not tracked.translated and local.is_ours(tracked.ends.destination):
        return tracked.ends.reversed()  # an older connection, on which the far end spoke first
    return tracked.ends


def _is_direct_datagram_flow(tracked: Tracked) -> bool:
    is_udp = tracked.ends.protocol == socket.IPPROTO_UDP
    return is_udp and tracked.mark == marks.DIRECT and local.is_ours(tracked.ends.source)


def _is_late_answer(ends: Ends) -> bool:
    is_from_resolver = ends.protocol == socket.IPPROTO_UDP and ends.source_port == 53
    return is_from_resolver and ends.destination_port >= 1024


def _is_served(tracked: Tracked, client_ports: Collection[int]) -> bool:
    ends = tracked.ends
    return (
        ends.protocol == socket.IPPROTO_UDP
        and ends.destination_port not in client_ports
        and local.is_ours(ends.destination)
        and not local.is_ours(ends.source)
    )


def routes_of(exits: Mapping[str, Exit]) -> dict[int, str]:
    return {marks.DIRECT: DIRECT} | {each.mark: route for route, each in exits.items()}


def _flow_of(ends: Ends) -> Flow:
    client = ends.source, ends.source_port
    if ends.protocol == socket.IPPROTO_TCP:
        return Flow("tun", "tcp", client, ends.destination, ends.destination_port)
    if ends.protocol == socket.IPPROTO_UDP:
        return Flow("tun", "udp", client, ends.destination, ends.destination_port)
    return portless_flow(ends.protocol, client, ends.destination)


def _key(flow: Flow) -> _Key:
    return flow.protocol or flow.transport, flow.client, flow.host, flow.port


def forget_all() -> None:
    """Once the steering is gone, drops the connections that only it could carry."""
    with contextlib.closing(Conntrack()) as conntrack:
        for tracked in conntrack.dump():
            if tracked.mark == marks.DNS or tracked.mark in marks.EXITS:
                conntrack.delete(tracked.ends)
            elif tracked.mark in (marks.DIRECT, marks.REVOKED):
                conntrack.clear_mark(tracked.ends)


def forget_uncaptured_queries() -> None:
    """Drops the entries of DNS from just before the steering, which it could not redirect."""
    with contextlib.closing(Conntrack()) as conntrack:
        for tracked in conntrack.dump():
            ends = tracked.ends
            if not tracked.mark and ends.destination_port == 53:
                conntrack.delete(ends)


async def carried() -> list[Tracked]:
    # Side by side, since each walks the kernel's whole table however few flows it holds.
    direct, exits = await asyncio.gather(
        asyncio.to_thread(lambda: list(_direct())), asyncio.to_thread(lambda: list(_tunnelled()))
    )
    return direct + exits


async def digest_carried(digest: Callable[[Iterator[Tracked]], Digest]) -> Digest:
    """On a thread, and one at a time: Python seldom gives back what a whole table took."""
    return await asyncio.to_thread(digest, itertools.chain(_direct(), _tunnelled()))


def _direct() -> Iterator[Tracked]:
    with contextlib.closing(Conntrack()) as conntrack:
        yield from conntrack.stream(marks.DIRECT, marks.DIRECT_MASK)


def _tunnelled() -> Iterator[Tracked]:
    """The daemon's own sockets have the link's address already, and are the relay's flows."""
    with contextlib.closing(Conntrack()) as conntrack:
        exits = conntrack.stream(marks.EXITS[0], marks.EXITS_MASK)
        yield from (each for each in exits if each.translated)


def cut(connections: list[Tracked]) -> None:
    """Ends flows whose verdict stands. Unmarked, TCP would just be let through again."""
    streams = [each for each in connections if each.ends.protocol == socket.IPPROTO_TCP]
    end([each for each in connections if each.ends.protocol != socket.IPPROTO_TCP])
    with contextlib.closing(Conntrack()) as conntrack:
        for tracked in streams:
            if tracked.translated:
                conntrack.delete(tracked.ends)
                conntrack.create(tracked.ends, marks.ASK, _CUT_LEASE)
            else:
                conntrack.set_mark(tracked.ends, marks.ASK)


def end(doomed: list[Tracked]) -> None:
    """The next packet of each comes to the daemon: TCP is reset, and UDP takes its new route."""
    with contextlib.closing(Conntrack()) as conntrack:
        for tracked in doomed:
            conntrack.revoke(tracked)


def prolong(connections: Collection[Ends]) -> None:
    with contextlib.closing(Conntrack()) as conntrack:
        for ends in connections:
            conntrack.prolong(ends, _RELAYED_LEASE)
