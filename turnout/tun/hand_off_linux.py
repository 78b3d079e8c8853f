"""Judges a flow while its first packets wait in the kernel, and lets a direct one go on from there.

A direct flow therefore meets the machine's routing rules, forward chain and MSS clamp as it would
without Turnout. Any other flow is sent on into the TUN, whose intakes are given what was found.

A connection whose first bytes are needed is relayed even if it turns out to be direct. So the way
that the kernel would have sent it is noted first. For a guest that takes a trial: its SYN is
forwarded as usual, and taken back just before it would leave. A connection to port 53 is one of
these, since only its first bytes tell whether it is DNS.
"""

import asyncio
import contextlib
import functools
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from turnout.apps.owners.lookup import Owner
from turnout.apps.process_model import Socket
from turnout.core import marks
from turnout.core.app_protocols import Candidates
from turnout.core.protocols import Refusal, Refused
from turnout.core.sniffing import INCOMPLETE, QuicSniffer
from turnout.core.stand_ins import slot_of
from turnout.core.verdict import BLOCK, DIRECT
from turnout.ext.packets import Packet
from turnout.firewall.nft_queue import FIRST_PACKETS
from turnout.router.datagrams import HELLO_TIMEOUT
from turnout.router.flow import NO_WAY, USUAL_WAY, DirectWay, Flow
from turnout.router.judge import Progress
from turnout.router.local_linux import way_towards
from turnout.router.router import Router
from turnout.router.shares import FairCache, Shares
from turnout.tun.closed_sockets_linux import Sender, needs_watching
from turnout.tun.crafting import RST, is_syn, port_unreachable, reset_for, with_checksum
from turnout.tun.device_linux import NAME
from turnout.tun.intakes import Intakes
from turnout.tun.path_linux import LinuxPath
from turnout.tun.portless import flow_of_portless
from turnout.tun.queue_linux import MAX_QUEUED, Queue, Queued

MAX_HELD = MAX_QUEUED // 2  # so that there is room for those that need not wait
MAX_REMEMBERED = 16_384  # a hundred dead peers a second, for the two minutes that a SYN is resent
VERDICT_SECONDS = 1.0  # for the packets that were already on their way to the queue
RESEND_SECONDS = 140  # for a SYN, which Linux resends for 127 s
REPORT_SECONDS, MAX_WAITS_FOR_REPORT = 0.01, 20  # for the report that a socket has closed
LAST_DATAGRAM_SECONDS = 0.05  # with no report by then, the datagram is what keeps the socket

_DROP = 0  # in place of a mark
_OF_ORPHANS = b"orphaned"  # added to a flow's key


class _Verdict(NamedTuple):
    mark: int
    until: float
    sender: Socket | None = None  # the one that a WATCHED mark is for


@functools.lru_cache(maxsize=8)
def _for_resent_syns(mark: int, second: int) -> _Verdict:
    """Shared by that second's flows, which saves memory."""
    return _Verdict(mark, second + RESEND_SECONDS)


class _NeedsBytes(Exception):
    """Only the relay can read the name or the protocol of this connection."""


class _Waiting:
    def __init__(self, first: Queued, flow: Flow) -> None:
        self.first, self.flow, self.held = first, flow, [first]
        self.grown = asyncio.Event()


class HandOff:
    def __init__(self, router: Router, path: LinuxPath, intakes: Intakes) -> None:
        self._router, self._path, self._intakes = router, path, intakes
        self._closed = path.closed_sockets
        self._waiting: dict[bytes, _Waiting] = {}
        self._last_datagrams: dict[bytes, asyncio.Task[None]] = {}  # the latest of each flow
        self._tasks: set[asyncio.Task[None]] = set()
        self._shares = Shares("packets that wait for a verdict", MAX_HELD, router.table.shortages)
        self._verdicts: FairCache[bytes, _Verdict] = FairCache(MAX_REMEMBERED)
        self._checkpoint = router.judge.changes.checkpoint()
        self._queue = Queue(FIRST_PACKETS.number, self._receive)
        self._start(self._forget_expired())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._queue.close()

    def _receive(self, queued: Queued, waits: int = 0) -> None:
        packet = queued.packet
        key = _key(packet)
        sender, came_as = Sender.OTHER, queued.mark & marks.MASK
        if came_as == marks.ORPHANED:
            self._verdicts.pop(packet.source, key)
            key, sender = key + _OF_ORPHANS, Sender.SAME  # one verdict serves all of those
        elif packet.protocol == socket.IPPROTO_UDP and queued.link and came_as not in marks.JUDGED:
            sender = self._closed.sender_of(packet)
        if sender is Sender.UNSURE and waits < MAX_WAITS_FOR_REPORT:
            self._start(self._receive_later(queued, waits + 1))
        elif sender is Sender.BARRED or (sender is Sender.UNSURE and came_as != marks.RESUME):
            self._queue.drop(queued)
        elif queued.is_leaving:
            self._take_back(queued, key)
        elif came_as in marks.JUDGED:
            # It is tied to a deleted entry and that one's NAT, so a copy goes in its place.
            self._queue.drop(queued)
            self._path.send(with_checksum(packet), came_as)
        elif came_as == marks.RESUME and sender is Sender.CLOSED:
            earlier = self._last_datagrams.get(key)
            self._last_datagrams[key] = self._start(self._resume_in_turn(queued, key, earlier))
        elif came_as == marks.RESUME:
            self._resume(queued, sender, is_late=waits > 0)
        elif packet.destination_port == 53 and is_syn(packet):
            self._send(queued, self._mark_for_port_53(queued, key))
        elif queued.link and self._path.is_vpn_clients(packet):
            self._send(queued, marks.PASSED)
        elif waiting := self._waiting.get(key):
            self._hold(waiting, queued)
        elif (mark := self._earlier_verdict(packet, key, sender)) is not None:
            self._send(queued, mark)
        elif (flow := self._new_flow(queued)) is None:
            self._send(queued, marks.ASK)
        elif packet.protocol == socket.IPPROTO_TCP and not is_syn(packet):
            self._wait(_Waiting(queued, flow), key, self._adopt)
        elif flow.protocol or (progress := self._settle(flow)) is Progress.MUST_WAIT:
            self._wait(_Waiting(queued, flow), key, self._judge)
        else:
            self._send(queued, self._verdict(queued, key, flow, progress is Progress.SETTLED))

    async def _receive_later(self, queued: Queued, waits: int) -> None:
        await asyncio.sleep(REPORT_SECONDS)
        self._receive(queued, waits)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _forget_expired(self) -> None:
        while True:
            await asyncio.sleep(RESEND_SECONDS)
            self._verdicts = self._verdicts.filtered(lambda known: known.until > time.monotonic())

    async def _resume_in_turn(
        self, queued: Queued, key: bytes, earlier: asyncio.Task[None] | None
    ) -> None:
        """One at a time, since only the first that is held need be the closed socket's."""
        if earlier is not None:
            await asyncio.wait([earlier])
        await asyncio.sleep(LAST_DATAGRAM_SECONDS)
        if self._last_datagrams[key] is asyncio.current_task():
            del self._last_datagrams[key]
        self._resume(queued, self._closed.sender_of(queued.packet), is_late=True)

    def _resume(self, queued: Queued, sender: Sender, is_late: bool) -> None:
        """Lets a datagram follow its flow's verdict, or be judged if that has been revoked."""
        mark = marks.RESUME | marks.WATCHED
        if sender is Sender.BARRED:
            mark = _DROP
        elif sender is Sender.OTHER:
            mark = _for_judging_anew(queued)
        elif sender is Sender.SAME_AND_DIRECT and is_late:
            mark |= marks.IF_OPEN  # the verdict may be for a socket that came after the datagram's
        self._send(queued, mark)

    def _earlier_verdict(self, packet: Packet, key: bytes, sender: Sender) -> int | None:
        if self._checkpoint.advance():
            self._verdicts = FairCache(MAX_REMEMBERED)
        known = self._verdicts.get(packet.source, key)
        if known is None or known.until < time.monotonic():
            return None
        needs_same_socket = known.mark & marks.WATCHED and not key.endswith(_OF_ORPHANS)
        if needs_same_socket and (
            sender is Sender.OTHER or known.sender != self._closed.judged_socket(packet)
        ):
            return None
        if known.mark != marks.TRIAL:
            return known.mark
        # The trial never came back, so this machine does not forward it. A tunnel may yet take it.
        flow = _flow_of(packet)
        flow.direct_way = NO_WAY
        self._intakes.expect(packet, flow)
        return marks.ASK

    def _new_flow(self, queued: Queued) -> Flow | None:
        """None if the packet is for the TUN's intakes to deal with."""
        packet = queued.packet
        if slot_of(packet.destination) is not None and packet.protocol != socket.IPPROTO_UDP:
            return None
        if packet.protocol == socket.IPPROTO_TCP:
            self._intakes.tcp.end_if_abandoned(packet)
            is_known = packet.flags & RST or self._intakes.tcp.is_pending(packet.ends)
            flow = None if is_known else _flow_of(packet)
        elif packet.protocol == socket.IPPROTO_UDP:
            flow = _flow_of(packet)
        else:
            flow = flow_of_portless(packet)
        if flow is not None:
            flow.is_checked_later, flow.is_local = self._path.offload, bool(queued.link)
            flow.was_queued, flow.link = True, queued.link
            self._router.judge.begin(flow)
            if queued.mark & marks.MASK == marks.ORPHANED:
                self._router.judge.give_up_on_owner(flow)
            elif packet.protocol == socket.IPPROTO_UDP and flow.is_local:
                flow.sender = self._closed.socket_of(flow)
        return flow

    def _settle(self, flow: Flow) -> Progress:
        progress = self._router.judge.settle_at_once(flow)
        is_datagram = progress is Progress.NEEDS_SNIFFING and flow.transport == "udp"
        return Progress.MUST_WAIT if is_datagram else progress

    def _verdict(self, first: Queued, key: bytes, flow: Flow, is_settled: bool) -> int:
        """The mark for a judged flow's packets. Counts the flow if the kernel is to carry it."""
        packet, sender, is_watched = first.packet, None, needs_watching(flow)
        if is_watched and first.mark & marks.MASK != marks.ORPHANED:
            # The TUN's intake must hear of the next orphan, or that would join this flow.
            self._verdicts.pop(packet.source, key + _OF_ORPHANS)
            sender = self._closed.socket_of(flow)
            if sender not in (flow.sender, None):
                return _for_judging_anew(first)  # the port has changed hands
        if not is_settled:
            mark = self._mark_for_sniffing(first, flow)
        elif flow.route == DIRECT and self._path.offload and not flow.has_stand_in:
            mark = self._mark_for_direct(packet, flow)
        elif is_watched and flow.route == DIRECT and self._intakes.awaits_tunnelled(packet):
            return _DROP  # or that one could be carried as a part of this flow
        else:
            mark = marks.ASK
        if mark == marks.ASK:
            self._intakes.expect(packet, flow)
        if packet.protocol != socket.IPPROTO_TCP:
            if mark != _DROP and is_watched:
                self._closed.watch(flow, sender)
                mark |= marks.WATCHED | _if_open(first, flow.owner)
            elif flow.is_local and not is_watched:
                self._closed.leave_alone(flow)
            until = time.monotonic() + VERDICT_SECONDS
            self._verdicts.put(packet.source, key, _Verdict(mark, until, sender))
        elif mark in (marks.PASSED, marks.UNCHECKED, marks.TRIAL):
            self._remember_syn(packet, key, mark)
        return mark

    def _remember_syn(self, syn: Packet, key: bytes, mark: int) -> None:
        self._verdicts.put(syn.source, key, _for_resent_syns(mark, int(time.monotonic())))

    def _mark_for_sniffing(self, syn: Queued, flow: Flow) -> int:
        if not syn.link:  # a guest's packet is not routed yet
            return marks.TRIAL
        flow.direct_way = self._way_of(syn)
        return marks.ASK

    def _mark_for_port_53(self, syn: Queued, key: bytes) -> int:
        """RESUME lets it go on to the resolver."""
        packet = syn.packet
        if syn.link:
            self._intakes.tcp.note_way(packet.ends, self._way_of(syn))
        elif (earlier := self._verdicts.get(packet.source, key)) is None:
            self._remember_syn(packet, key, marks.TRIAL)
            return marks.TRIAL
        elif earlier.mark == marks.TRIAL:  # it never came back, but may be forwarded to the TUN
            self._intakes.tcp.note_way(packet.ends, NO_WAY)
            return marks.ASK
        return marks.RESUME

    def _mark_for_direct(self, packet: Packet, flow: Flow) -> int:
        judge, table = self._router.judge, self._router.table
        try:
            table.number(flow)
            table.nameless += judge.went_nameless(flow)
            self._path.check(flow)
        except Refused as refused:
            self._refuse(packet, flow, refused)
            return _DROP
        self._path.flows.note(flow)
        # A socket may begin another QUIC connection, with another name.
        return marks.UNCHECKED if flow.was_sniffed or judge.needs_hello(flow) else marks.PASSED

    def _refuse(self, packet: Packet, flow: Flow, refused: Refused) -> None:
        self._router.table.refuse(flow, refused)
        if packet.protocol == socket.IPPROTO_TCP:
            self._path.reply(reset_for(packet), packet.source)
        elif packet.protocol == socket.IPPROTO_UDP:
            error = port_unreachable(flow.client, (flow.host, flow.port), packet.payload)
            self._path.reply(error, packet.source)

    def _take_back(self, syn: Queued, key: bytes) -> None:
        """For a trial, and for a SYN that missed the TUN because its socket is bound to a link."""
        packet = syn.packet
        self._queue.drop(syn)
        if packet.destination_port == 53:
            self._intakes.tcp.note_way(packet.ends, self._way_of(syn))
            self._remember_syn(packet, key, marks.RESUME)
            self._path.send(with_checksum(packet), marks.DNS)
            return
        self._verdicts.pop(packet.source, key)
        flow = self._intakes.expected(packet) or _flow_of(packet)
        if syn.mark & marks.MASK != marks.ASK:
            flow.direct_way = self._way_of(syn)
            self._intakes.tcp.receive(with_checksum(packet), flow)
            return
        # Such a socket cannot reach the relay, so its name is left to the hello check.
        self._router.judge.begin(flow)
        self._router.judge.evaluate(flow)
        if flow.route != DIRECT:
            self._router.table.count(flow, time.time())
            why = "its socket is bound to a link" if flow.route != BLOCK else "blocked by the rules"
            self._refuse(packet, flow, Refused(Refusal.BLOCKED, why))
        elif (mark := self._verdict(syn, key, flow, is_settled=True)) != _DROP:
            self._path.send(with_checksum(packet), mark, syn.link)

    def _way_of(self, routed: Queued) -> DirectWay:
        source = routed.packet.source
        usual_link, usual_source = way_towards(routed.packet.destination, marks.SELF)
        if self._path.is_guest(source):
            source = ""
        if routed.link == usual_link and source in ("", usual_source):
            return USUAL_WAY
        with contextlib.suppress(OSError):  # the link has just gone
            if (link := socket.if_indextoname(routed.link)) != NAME:
                return DirectWay(link, source)
        return NO_WAY

    def _send(self, queued: Queued, mark: int) -> None:
        if mark == _DROP:
            self._queue.drop(queued)
        else:
            self._queue.repeat(queued, mark)

    def _wait(
        self,
        waiting: _Waiting,
        key: bytes,
        judge: Callable[[_Waiting, bytes], Coroutine[Any, Any, int]],
    ) -> None:
        source = waiting.flow.client[0]

        async def send_when_judged() -> None:
            mark = _DROP
            try:
                await self._router.take_turn(source)
                mark = await judge(waiting, key)
            finally:
                del self._waiting[key]
                self._shares.give_back(source, len(waiting.held))
                for queued in waiting.held:
                    self._send(queued, mark)

        if not self._shares.admits(source):
            self._queue.drop(waiting.first)  # as a busy link would
            return
        self._shares.take(source)
        self._waiting[key] = waiting
        self._start(send_when_judged())

    def _hold(self, waiting: _Waiting, queued: Queued) -> None:
        if is_syn(queued.packet) or not self._shares.admits(queued.packet.source):
            self._queue.drop(queued)
            return
        self._shares.take(queued.packet.source)
        waiting.held.append(queued)
        waiting.grown.set()

    async def _judge(self, waiting: _Waiting, key: bytes) -> int:
        flow = waiting.flow

        async def sniff() -> str | None:
            if flow.transport == "tcp":
                raise _NeedsBytes
            return self._router.associations.name_of(flow, await _quic_name(waiting))

        async def identify() -> Candidates:
            if flow.transport == "tcp":
                raise _NeedsBytes
            return (self._router.associations.protocol_of(flow, waiting.first.packet.payload),)

        try:
            await self._router.judge.settle(flow, None if flow.protocol else sniff, identify)
        except _NeedsBytes:
            return self._verdict(waiting.first, key, flow, is_settled=False)
        return self._verdict(waiting.first, key, flow, is_settled=True)

    async def _adopt(self, waiting: _Waiting, _key: bytes) -> int:
        """For a connection that is older than the daemon or its rules. The TUN's intake ends it."""
        packet, flow = waiting.first.packet, waiting.flow
        await self._router.judge.settle(flow)
        if self._path.may_adopt(flow, packet):
            return marks.PASSED
        self._intakes.expect(packet, flow)
        return marks.ASK


async def _quic_name(waiting: _Waiting) -> str | None:
    sniffer, fed = QuicSniffer(), 0
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(HELLO_TIMEOUT):
            while True:
                for queued in waiting.held[fed:]:
                    if (name := sniffer.feed(queued.packet.payload)) is not INCOMPLETE:
                        return name
                fed = len(waiting.held)
                waiting.grown.clear()
                await waiting.grown.wait()
    return None


def _if_open(datagram: Queued, owner: Owner | None) -> int:
    """Ties a verdict that rests on the port's owner to the datagram's socket being open.

    The kernel's own sockets are excused: they have no user, so they always look closed.
    """
    if owner is None or not (datagram.has_user or owner.pid or owner.uid):
        return 0
    return marks.IF_OPEN


def _for_judging_anew(datagram: Queued) -> int:
    """Once it is queued again, a socket that has closed could pass for one of the kernel's."""
    return marks.RESUME | marks.WATCHED | (marks.IF_OPEN if datagram.has_user else 0)


def _flow_of(packet: Packet) -> Flow:
    source, source_port, destination, destination_port = packet.ends
    if packet.protocol == socket.IPPROTO_TCP:
        return Flow("tun", "tcp", (source, source_port), destination, destination_port)
    return Flow("tun", "udp", (source, source_port), destination, destination_port)


def _key(packet: Packet) -> bytes:
    """Tells flows apart. A SYN's sequence number tells a new connection from a resent SYN."""
    data, at = packet.data, packet.header_size
    addresses = data[8:40] if data[0] >> 4 == 6 else data[12:20]
    if packet.protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP):
        rest = data[at : at + (8 if is_syn(packet) else 4)]
    elif packet.protocol in (socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6):
        rest = data[at : at + 1] + data[at + 4 : at + 6]  # the type, and a ping's id
    else:
        rest = b""
    return b"%c%b%b" % (packet.protocol, addresses, rest)
