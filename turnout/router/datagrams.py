"""UDP: each destination of a socket is judged by itself, and each route has one outside port."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Protocol

from turnout.core.addresses import Endpoint
from turnout.core.app_protocols import Candidates, datagram_protocol
from turnout.core.facts import Fact
from turnout.core.protocols import Carrier, DatagramHandler, DatagramLink, Dialer, Refusal, Refused
from turnout.core.sniffing import INCOMPLETE, QuicSniffer
from turnout.core.verdict import BLOCK, DIRECT
from turnout.router.associations import IDLE_SWEEPS
from turnout.router.flow import Flow
from turnout.router.router import Router

REFUSAL_MEMORY = 1.0  # spares the log a line for each datagram
MAX_DESTINATIONS = 4096  # for one socket
MAX_HELD = 1024  # datagrams that wait for one verdict
MAX_HELD_BYTES = 1 << 20
HELD_OVERHEAD = 256  # what a held datagram costs beyond its payload, roughly
HELLO_TIMEOUT = 1.0


class Shortcut(Carrier, Protocol):
    """Carries a flow's datagrams between the ingress and the link, past its association."""

    @property
    def datagrams(self) -> int: ...


class _Destination:
    """The carrier of one flow."""

    def __init__(self, association: "Association", flow: Flow) -> None:
        self.association, self.flow = association, flow
        self.sent_here = self.received_here = self.idle_sweeps = 0
        self.shortcut: Shortcut | None = None
        self.may_shorten = True
        self.datagrams_at_sweep = 0
        self.host = flow.host  # what is dialled: a name's address, on a route that takes no names
        self.dialer: Dialer | None = None
        self.link: DatagramLink | None = None
        self.refused = False
        self.held: list[bytes] = []
        self.held_bytes = 0
        self.first_gap: int | None = None  # how many were held when one had to be dropped
        self.arrival: asyncio.Event | None = None
        self.opening: asyncio.Task[None] | None = None

    @property
    def sent(self) -> int:
        return self.sent_here + (self.shortcut.sent if self.shortcut else 0)

    @property
    def received(self) -> int:
        return self.received_here + (self.shortcut.received if self.shortcut else 0)

    def close(self) -> None:
        self.association.drop(self)

    def cut_off(self) -> None:
        self.link = None
        if self.shortcut is not None:
            self.shortcut.close()


class Association:
    """One client socket."""

    def __init__(
        self,
        router: Router,
        ingress: str,
        client: Endpoint,
        reply: DatagramHandler,
        listener: Endpoint | None,
        *,
        divert: Callable[[Flow, list[bytes]], bool] | None = None,
        shorten: Callable[[Flow, DatagramLink], Shortcut | None] | None = None,
        on_refused: Callable[[Flow, bytes], None] | None = None,
        on_released: Callable[[Flow], None] | None = None,
        on_empty: Callable[[], None] | None = None,
    ) -> None:
        """An ingress may hand a flow to the kernel (`divert`) or carry it natively (`shorten`).

        It may also hear of a refusal, that a flow's datagrams are held no more, or that no flow
        is left.
        """
        self._router, self._registry, self._reply = router, router.associations, reply
        self._ingress, self._client, self._listener = ingress, client, listener
        self._destinations: dict[Endpoint, _Destination] = {}
        self._dialled: dict[tuple[Dialer | None, str, int], _Destination] = {}
        self._links: dict[tuple[Dialer, bool], asyncio.Task[DatagramLink]] = {}
        self._given_names: set[Dialer] = set()
        self._descriptors = 0  # of its links
        self._has_stand_ins = False
        self._divert, self._shorten = divert, shorten
        self._on_refused, self._on_released, self._on_empty = on_refused, on_released, on_empty
        self._registry.add(self)

    def send(self, payload: bytes, host: str, port: int, judged: Flow | None = None) -> bool:
        """Returns whether the datagram is being held for its verdict."""
        destination = self._destinations.get((host, port))
        if destination is None or (destination.link is not None and destination.link.closed):
            if not self._registry.opening.admits(self._client[0]):
                self._turn_away(payload, host, port)
                return False
            flow = judged or Flow(self._ingress, "udp", self._client, host, port, self._listener)
            destination = self._begin(flow, replacing=destination)
        else:  # the least recently used comes first
            self._destinations[host, port] = self._destinations.pop((host, port))
        if destination.link is not None:
            self._forward(destination, destination.link, payload)
        elif destination.refused:
            if self._on_refused is not None:
                self._on_refused(destination.flow, payload)
        elif self._may_hold(destination):
            destination.held.append(payload)
            destination.held_bytes += len(payload) + HELD_OVERHEAD
            self._registry.held.take(self._client[0], len(payload) + HELD_OVERHEAD)
            if destination.arrival is not None:
                destination.arrival.set()
            return True
        elif destination.first_gap is None:
            destination.first_gap = len(destination.held)
        return False

    def drop(self, destination: _Destination) -> None:
        self._forget(destination)
        if not self._destinations and self._on_empty is not None:
            self._on_empty()

    def flow_to(self, host: str, port: int) -> Flow | None:
        destination = self._destinations.get((host, port))
        return destination.flow if destination else None

    def judge_afresh(self, host: str, port: int) -> None:
        """Ends a flow ahead of a datagram that begins another. The outside ports are kept."""
        self._forget(self._destinations[host, port])

    def close_shortcut(self, host: str, port: int) -> None:
        """For good, even if the flow is still opening."""
        destination = self._destinations[host, port]
        destination.may_shorten = False
        if destination.shortcut:
            destination.shortcut.close()

    def drop_if_other_route(self, judged: Flow) -> None:
        destination = self._destinations.get((judged.host, judged.port))
        if destination is not None and destination.flow.route != judged.route:
            self.drop(destination)

    def sweep(self) -> None:
        for key, destination in list(self._destinations.items()):
            shortcut = destination.shortcut
            if shortcut is not None and shortcut.datagrams != destination.datagrams_at_sweep:
                destination.datagrams_at_sweep, destination.idle_sweeps = shortcut.datagrams, 0
                self._destinations[key] = self._destinations.pop(key)
            destination.idle_sweeps += 1
            if destination.idle_sweeps > IDLE_SWEEPS:
                self.drop(destination)
        if not self._destinations:
            self._close_links()

    def forget_refusals(self) -> None:
        for destination in [each for each in self._destinations.values() if each.refused]:
            self.drop(destination)

    def close_links_of(self, nodes: Collection[str]) -> None:
        """The next datagram opens another."""
        for (dialer, _), opening in self._links.items():
            is_open = opening.done() and not opening.cancelled() and not opening.exception()
            if is_open and dialer.name in nodes:
                opening.result().close()

    def close(self) -> None:
        for destination in list(self._destinations.values()):
            self._forget(destination)
        self._close_links()
        self._registry.discard(self)

    def _turn_away(self, payload: bytes, host: str, port: int) -> None:
        if self._on_refused is not None:
            self._on_refused(Flow(self._ingress, "udp", self._client, host, port), payload)
        if not self._destinations and self._on_empty is not None:
            self._on_empty()

    def _may_hold(self, destination: _Destination) -> bool:
        has_room = len(destination.held) < MAX_HELD and destination.held_bytes < MAX_HELD_BYTES
        return has_room and self._registry.held.admits(self._client[0])

    def _release(self, destination: _Destination) -> list[bytes]:
        held, destination.held = destination.held, []
        if held:
            self._registry.held.give_back(self._client[0], destination.held_bytes)
            destination.held_bytes = 0
            if self._on_released is not None:
                self._on_released(destination.flow)
        return held

    def _begin(self, flow: Flow, replacing: _Destination | None) -> _Destination:
        if replacing is not None:
            self._forget(replacing)
        elif len(self._destinations) >= MAX_DESTINATIONS:
            self._forget(next(iter(self._destinations.values())))
        destination = self._destinations[flow.host, flow.port] = _Destination(self, flow)
        destination.opening = asyncio.create_task(self._open(destination))
        opening, source = self._registry.opening, self._client[0]
        opening.take(source)
        destination.opening.add_done_callback(lambda _: opening.give_back(source))
        return destination

    async def _open(self, destination: _Destination) -> None:
        router, flow = self._router, destination.flow
        try:
            await router.admit(
                flow,
                functools.partial(self._sniff, destination),
                functools.partial(self._identify, destination),
            )
            while True:
                if self._divert is not None and self._divert(flow, destination.held):
                    destination.opening = None
                    self.drop(destination)
                    return
                checkpoint = router.judge.changes.checkpoint()
                dialer, hosts = await router.select_dialer(flow)
                link = await self._link(dialer, ":" in hosts[0])
                dialer.check(hosts[0], "udp")
                if not await router.judge.settle_if_changed(flow, checkpoint):
                    break
        except Refused as refused:
            destination.opening = None
            self._refuse(destination, refused)
            return
        except Exception:
            destination.opening = None
            self.drop(destination)  # or its datagrams would wait for a verdict that never comes
            raise
        destination.opening, destination.link, destination.host = None, link, hosts[0]
        destination.dialer = dialer
        self._has_stand_ins |= flow.has_stand_in
        if flow.facts.by_name and destination.host == flow.host:
            self._given_names.add(dialer)
        else:
            flow.facts.address = destination.host  # new rules must judge the address in use
        self._dialled[dialer, destination.host, flow.port] = destination
        router.track(flow, destination)
        for payload in self._release(destination):
            self._forward(destination, link, payload)
        may_shorten = destination.may_shorten and not self._has_stand_ins
        if self._shorten is not None and destination.link is not None and may_shorten:
            destination.shortcut = self._shorten(flow, link)

    async def _sniff(self, destination: _Destination) -> str | None:
        sniffer, fed = QuicSniffer(), 0
        destination.arrival = arrival = asyncio.Event()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HELLO_TIMEOUT):
                while True:
                    for payload in destination.held[fed : destination.first_gap]:
                        if (name := sniffer.feed(payload)) is not INCOMPLETE:
                            return self._registry.name_of(destination.flow, name)
                    fed = len(destination.held)
                    arrival.clear()
                    await arrival.wait()
        if destination.first_gap is not None:  # judged without the name, it could go direct
            raise Refused(Refusal.OVERLOADED, "there was no room for its first datagrams")
        if sniffer.has_begun:
            raise Refused(Refusal.TIMED_OUT, "its QUIC hello did not end")
        return self._registry.name_of(destination.flow, None)

    async def _identify(self, destination: _Destination) -> Candidates:
        if not destination.held or destination.first_gap == 0:
            raise Refused(Refusal.OVERLOADED, "there was no room for its first datagrams")
        return (self._registry.protocol_of(destination.flow, destination.held[0]),)

    async def _link(self, dialer: Dialer, is_ipv6: bool) -> DatagramLink:
        """One for each family, since a server may bind only that of the first destination."""
        opening = self._links.get((dialer, is_ipv6))
        if opening is None:
            self._router.table.descriptors.check(self._client[0])
            needed = 1 if dialer.name == DIRECT else 2  # SOCKS keeps a connection beside it
            self._router.table.descriptors.take(self._client[0], needed)
            self._descriptors += needed
        if opening is None or (opening.done() and (opening.exception() or opening.result().closed)):
            receive = functools.partial(self._receive, dialer)
            opening = asyncio.create_task(dialer.open_datagrams(receive))
            self._links[dialer, is_ipv6] = opening
        return await asyncio.shield(opening)

    def _forward(self, destination: _Destination, link: DatagramLink, payload: bytes) -> None:
        try:
            link.send(payload, destination.host, destination.flow.port)
        except Refused as refused:
            if not destination.refused:
                self._refuse(destination, refused)
            return
        destination.sent_here += len(payload)
        if self._has_stand_ins:  # several may lead to one server, which answers the latest
            self._dialled[destination.dialer, destination.host, destination.flow.port] = destination
        destination.idle_sweeps = 0

    def _receive(self, dialer: Dialer, payload: bytes, host: str, port: int) -> None:
        destination = self._dialled.get((dialer, host, port))
        if destination is not None:
            destination.received_here += len(payload)
            if destination.flow.has_stand_in:
                host = destination.flow.host
            destination.idle_sweeps = 0
        elif not self._admits_stranger(dialer, payload, host, port):
            return
        self._reply(payload, host, port)

    def _admits_stranger(self, dialer: Dialer, payload: bytes, host: str, port: int) -> bool:
        """Peers that were never written to get through, as games and calls need.

        They must come by the route that an answer would take, or the answer would show them that
        the tunnel's address and the real one belong together.
        """
        stranger = Flow(self._ingress, "udp", self._client, host, port, self._listener)
        if Fact.PROTOCOL in self._router.snapshot.classifier.uses:
            stranger.app_protocol = datagram_protocol(payload)
        self._router.judge.begin(stranger)
        self._router.judge.evaluate(stranger)
        if stranger.route == BLOCK:
            return stranger.facts.by_name
        # A node that resolved a name for us answers from an address that we never saw.
        if dialer in self._given_names or stranger.unsettled:
            return True
        try:
            return self._router.dialer(self._router.judge.node_for(stranger)) is dialer
        except Refused:
            return False

    def _refuse(self, destination: _Destination, refused: Refused) -> None:
        self._router.table.remove(destination.flow)
        self._router.table.refuse(destination.flow, refused)
        destination.refused = True
        destination.cut_off()
        if (held := self._release(destination)) and self._on_refused is not None:
            self._on_refused(destination.flow, held[0])
        asyncio.get_running_loop().call_later(REFUSAL_MEMORY, self._expire, destination)

    def _expire(self, destination: _Destination) -> None:
        if self._destinations.get((destination.flow.host, destination.flow.port)) is destination:
            self.drop(destination)

    def _forget(self, destination: _Destination) -> None:
        flow = destination.flow
        if self._destinations.get((flow.host, flow.port)) is destination:
            del self._destinations[flow.host, flow.port]
        dialled = destination.dialer, destination.host, flow.port
        if self._dialled.get(dialled) is destination:
            del self._dialled[dialled]
        if destination.opening is not None:
            destination.opening.cancel()
        destination.cut_off()
        self._release(destination)
        self._router.finish(flow)
        flow.release_carrier()

    def _close_links(self) -> None:
        for opening in self._links.values():
            if not opening.cancel() and not opening.cancelled() and not opening.exception():
                opening.result().close()
        self._links.clear()
        self._given_names.clear()
        self._router.table.descriptors.give_back(self._client[0], self._descriptors)
        self._descriptors = 0
