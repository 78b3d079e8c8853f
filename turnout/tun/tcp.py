"""TCP from the TUN. A SYN is held until its flow is judged and, if it is to be relayed, dialled.

One is not held at all if it can be handed off at once, if its flow waits for a sniffed name, or if
the fast path can dial its node.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from turnout.core.addresses import Endpoint
from turnout.core.protocols import Refused, Stream
from turnout.ext.packets import Packet
from turnout.fastpath.leases import Leases
from turnout.relay.sockets import reset
from turnout.router.flow import USUAL_WAY, DirectWay, Flow
from turnout.router.judge import Progress
from turnout.router.router import Router
from turnout.router.shares import FairCache, Shares
from turnout.router.streams import Connection
from turnout.router.table import DESCRIPTORS_EACH
from turnout.tun.crafting import RST, SYN, is_syn, reset_for, sequence_of
from turnout.tun.path import Ends, KernelPath

log = logging.getLogger(__name__)

MAX_PENDING = 8192
HANDSHAKE_TIMEOUT = 10.0


class TcpIntake:
    def __init__(self, router: Router, path: KernelPath, leases: Leases | None = None) -> None:
        self._router, self._path, self._leases = router, path, leases
        self._pending: dict[Ends, asyncio.Task[None]] = {}
        self._shares = Shares("TCP handshakes", MAX_PENDING, router.table.shortages)
        self._descriptors = router.table.descriptors
        self._released: set[Ends] = set()
        self._unaccepted: dict[Ends, int] = {}  # the sequence number of each one's SYN
        self._expected: dict[object, asyncio.Future[socket.socket]] = {}
        self._probes: dict[Ends, Callable[[Packet], None]] = {}
        self._ways: FairCache[Ends, DirectWay] = FairCache(MAX_PENDING)

    def is_pending(self, ends: Ends) -> bool:
        return ends in self._pending

    def end_if_abandoned(self, packet: Packet) -> None:
        """Keeps another socket's SYN from completing the handshake of one that gave up."""
        earlier = self._unaccepted.get(packet.ends) if self._unaccepted else None
        if earlier is not None and is_syn(packet) and earlier != sequence_of(packet):
            self._forget(packet.ends).cancel()

    def note_way(self, ends: Ends, way: DirectWay) -> None:
        """For a connection that goes to the resolver, and may come to `accept_for_sniffing`."""
        if way is USUAL_WAY:
            self._ways.pop(ends[0], ends)
        else:
            self._ways.put(ends[0], ends, way)

    def receive(self, packet: Packet, judged: Flow | None = None) -> None:
        ends = packet.ends
        flow = judged or _flow_of(ends)
        self.end_if_abandoned(packet)
        if ends in self._probes:
            self._probes[ends](packet)
        elif ends in self._pending:
            if ends in self._released and packet.flags & SYN:
                self._path.release(packet)  # the listener's answer was lost
        elif packet.flags & RST:
            return
        elif not is_syn(packet):
            if self._shares.admits(packet.source):  # else it is sent again; a reset would end it
                self._start(ends, self._adopt(packet, flow))
        elif self._is_full_for(packet.source):
            self._reset(packet)
        elif not (self._path.offload and self._send_on_at_once(packet, flow)):
            self._unaccepted[ends] = sequence_of(packet)
            self._start(ends, self._open(packet, flow))

    def accept(self, connection: socket.socket, peer: Endpoint) -> None:
        waiter = self._expected.get(self._path.identify(connection, peer))
        if waiter is None or waiter.done():
            reset(connection)
        else:
            connection.setblocking(False)
            waiter.set_result(connection)

    def accept_for_sniffing(
        self, connection: socket.socket, peer: Endpoint, unread: bytes = b""
    ) -> None:
        """Starts the flow of a connection whose SYN was let through unjudged."""
        ends = self._path.origin(connection, peer)
        if ends is None or ends in self._pending or self._is_full_for(ends[0]):
            reset(connection)
        else:
            connection.setblocking(False)
            self._start(ends, self._carry(ends, Stream(connection, unread)))

    @contextlib.contextmanager
    def probed(self, ends: Ends) -> Iterator[asyncio.Future[socket.socket]]:
        """Takes a connection for the daemon itself to the listener, unjudged; yields that end."""
        accepted = asyncio.get_running_loop().create_future()
        identities = []

        def let_through(packet: Packet) -> None:
            if is_syn(packet):
                with contextlib.suppress(Refused):
                    identities.append(identity := self._path.expect(packet))
                    self._expected[identity] = accepted
                    self._path.release(packet)

        self._probes[ends] = let_through
        try:
            yield accepted
        finally:
            del self._probes[ends]
            for identity in identities:
                self._expected.pop(identity, None)
                self._path.give_up(identity)

    async def close(self) -> None:
        for task in self._pending.values():
            task.cancel()
        await asyncio.gather(*self._pending.values(), return_exceptions=True)

    def _is_full_for(self, source: str) -> bool:
        return not (self._shares.admits(source) and self._descriptors.admits(source))

    def _send_on_at_once(self, syn: Packet, flow: Flow) -> bool:
        """False, with nothing counted or sent, if the flow has to wait for anything."""
        judge, table = self._router.judge, self._router.table
        judge.begin(flow)
        progress = judge.settle_at_once(flow)
        if progress is Progress.NEEDS_SNIFFING and flow.direct_way is USUAL_WAY:
            if self._leases:
                self._leases.void_flow(flow)
            self._path.release_for_sniffing(syn)
            return True
        if progress is not Progress.SETTLED:
            return False
        if self._leases and self._leases.lease_flow(flow):
            self._path.release_for_sniffing(syn)
            return True
        if not self._path.can_carry(flow):
            return False
        try:
            table.number(flow)
            table.nameless += judge.went_nameless(flow)
            self._path.hand_off(flow, (syn,))
        except Refused as refused:
            table.refuse(flow, refused)
            self._reset(syn)
        return True

    def _start(self, ends: Ends, work: Coroutine[Any, Any, None]) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            if self._pending.get(ends) is task:
                self._forget(ends)
            self._shares.give_back(ends[0])
            self._descriptors.give_back(ends[0], DESCRIPTORS_EACH)
            if not task.cancelled() and (error := task.exception()):
                log.error("a captured connection failed", exc_info=error)

        self._pending[ends] = task = asyncio.create_task(work)
        self._shares.take(ends[0])
        self._descriptors.take(ends[0], DESCRIPTORS_EACH)
        task.add_done_callback(finish)

    def _forget(self, ends: Ends) -> asyncio.Task[None]:
        self._released.discard(ends)
        self._unaccepted.pop(ends, None)
        return self._pending.pop(ends)

    async def _open(self, syn: Packet, flow: Flow) -> None:
        async def accept(_upstream: Stream | None) -> Stream:
            identity = self._path.expect(syn)
            waiter = self._expected[identity] = asyncio.get_running_loop().create_future()
            self._released.add(syn.ends)
            try:
                self._path.release(syn)
                async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                    client = Stream(await waiter)
            except (TimeoutError, asyncio.CancelledError):
                self._path.give_up(identity)
                raise
            finally:
                if self._expected.get(identity) is waiter:
                    del self._expected[identity]
            self._unaccepted.pop(syn.ends, None)
            return client

        def divert(flow: Flow) -> bool:
            return self._path.offloads_tcp(flow) and self._path.hand_off(flow, [syn])

        flow.is_checked_later = self._path.offload
        with contextlib.suppress(TimeoutError):  # the client has gone
            try:
                await Connection(self._router, flow, accept).run(divert)
            except Refused:
                self._reset(syn)

    async def _carry(self, ends: Ends, client: Stream) -> None:
        async def accept(_upstream: Stream | None) -> Stream:
            return client

        flow = _flow_of(ends)
        flow.direct_way = self._ways.pop(ends[0], ends) or USUAL_WAY
        try:
            await Connection(self._router, flow, accept).run()
        except BaseException as error:
            reset(client.socket)
            if not isinstance(error, Refused):
                raise

    async def _adopt(self, packet: Packet, flow: Flow) -> None:
        """A connection that is older than the daemon or its rules: direct goes on, others end."""
        self._router.judge.begin(flow)
        await self._router.judge.settle(flow)
        if not self._path.adopt(flow, packet):
            self._reset(packet)

    def _reset(self, packet: Packet) -> None:
        self._path.reply(reset_for(packet), packet.source)


def _flow_of(ends: Ends) -> Flow:
    source, source_port, destination, destination_port = ends
    return Flow("tun", "tcp", (source, source_port), destination, destination_port)
