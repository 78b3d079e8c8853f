"""Reads the hello of a flow that the kernel carries directly, before the hello leaves.

The flow's address was seen only with names that go direct, but a browser with its own DoH may have
another name in mind. If that name does not go direct, no byte of the hello is sent. The address is
then known to be shared, so the client's next try is sniffed and relayed.
"""

import asyncio
import contextlib
import socket
import time

from turnout.core import marks
from turnout.core.facts import AppProtocol, Fact, Transport
from turnout.core.protocols import Answer, Refusal, Refused
from turnout.core.sniffing import (
    INCOMPLETE,
    MAX_HELLO,
    Incomplete,
    QuicSniffer,
    begins_tls,
    sniff_stream,
)
from turnout.core.verdict import DIRECT
from turnout.ext.packets import Packet
from turnout.firewall.nft_queue import HELLOS
from turnout.router.flow import Flow
from turnout.router.judge import Progress
from turnout.router.router import Router
from turnout.router.shares import FairCache, Shares
from turnout.router.streams import CLIENT_SPEAKS_FIRST, HELLO_TIMEOUT, ODD_PORT_TIMEOUT
from turnout.tun.crafting import SYN, reset_for
from turnout.tun.path_linux import LinuxPath
from turnout.tun.queue_linux import Queue, Queued

MAX_HELD = 4096  # half of the queue, so that there is room for those that need not wait
MAX_REMEMBERED = 4096

_Key = tuple[bytes, tuple[str, int, str, int]]  # with a QUIC connection's id, or nothing for TCP


class _Hello:
    """The first packets of one flow."""

    def __init__(self, first: Packet, may_lack_start: bool) -> None:
        self.first, self.may_lack_start, self.held = first, may_lack_start, list[Queued]()
        self.name: str | Incomplete | None = INCOMPLETE
        self.grown = asyncio.Event()
        self._segments: dict[int, bytes] = {}  # by their distance from the first
        self._quic = QuicSniffer() if first.protocol == socket.IPPROTO_UDP else None

    @property
    def is_absent(self) -> bool:
        """Whether a QUIC packet is of a connection's later stages, whose keys are not public."""
        return self.name is INCOMPLETE and self._quic is not None and not self._quic.has_begun

    def read(self, packet: Packet) -> None:
        if self.name is not INCOMPLETE:
            return
        if self._quic:
            self.name = self._quic.feed(packet.payload)
        elif (distance := (_start(packet) - _start(self.first)) % (1 << 32)) < MAX_HELLO:
            self._segments[distance] = max(
                packet.payload, self._segments.get(distance, b""), key=len
            )
            data = b""
            for at, segment in sorted(self._segments.items()):
                if at <= len(data):
                    data += segment[len(data) - at :]
            self.name = sniff_stream(data)
        self.grown.set()


class HelloCheck:
    def __init__(self, router: Router, path: LinuxPath) -> None:
        self._router, self._path = router, path
        self._waiting: dict[_Key, tuple[_Hello, asyncio.Task[None]]] = {}
        self._verdicts: FairCache[_Key, tuple[int, bool]] = FairCache(MAX_REMEMBERED)
        self._direct: set[object] = set()
        self._checkpoint = router.judge.changes.checkpoint()
        self._shares = Shares("packets of waiting hellos", MAX_HELD, router.table.shortages)
        self._queue = Queue(HELLOS.number, self._receive)

    async def close(self) -> None:
        tasks = [task for _, task in self._waiting.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._queue.close()

    def _receive(self, queued: Queued) -> None:
        packet = queued.packet
        key = _connection_id(packet), packet.ends
        is_later_segment = queued.mark & marks.MASK == marks.CHECKING
        is_first_segment = not (key[0] or is_later_segment)
        if waiting := self._waiting.get(key):
            self._hold(waiting[0], queued)
        elif not is_first_segment and (passes := self._recent_verdict(key, packet)) is not None:
            self._send(queued, passes)
        elif is_first_segment and self._is_plainly_direct(packet, sniff_stream(packet.payload)):
            self._queue.repeat(queued, marks.PASSED)
            self._remember(key, packet, passes=True)
        else:
            hello = _Hello(packet, may_lack_start=is_later_segment)
            hello.read(packet)
            if hello.is_absent:
                self._send(queued, passes=True)
            elif key[0] and self._is_plainly_direct(packet, hello.name):
                self._send(queued, passes=True)
                self._remember(key, packet, passes=True)
            elif self._hold(hello, queued):
                self._waiting[key] = hello, asyncio.create_task(self._check(key, hello))

    def _send(self, queued: Queued, passes: bool) -> None:
        if passes:
            self._queue.repeat(queued, marks.PASSED)
        else:
            self._queue.drop(queued)

    def _hold(self, hello: _Hello, queued: Queued) -> bool:
        if not self._shares.admits(queued.packet.source):
            self._queue.drop(queued)  # the client sends it again
            return False
        self._shares.take(queued.packet.source)
        hello.held.append(queued)
        if queued.packet is not hello.first:
            hello.read(queued.packet)
        return True

    def _is_plainly_direct(self, packet: Packet, name: str | Incomplete | None) -> bool:
        """False also if the rest of the hello, or a fact, must be waited for."""
        if name is INCOMPLETE:
            return False
        judge = self._router.judge
        if self._checkpoint.advance() or len(self._direct) >= MAX_REMEMBERED:
            self._direct = set()
        facts = name, packet.source, packet.destination, packet.destination_port, _protocol(packet)
        if facts in self._direct or (flow := self._flow_named(packet, name)) is None:
            return True
        if judge.settle_at_once(flow) is not Progress.SETTLED or flow.route != DIRECT:
            return False
        # Then it holds for any program and socket, and any device with that address.
        if flow.tried == Fact.NAME and Fact.SOURCE_PORT not in judge.snapshot.classifier.uses:
            self._direct.add(facts)
        return True

    def _flow_named(self, packet: Packet, name: str | None) -> Flow | None:
        """None if the hello adds nothing to what the flow was sent direct by."""
        if name is None or self._router.judge.observed.is_cover_name(name):
            return None
        transport: Transport = "tcp" if packet.protocol == socket.IPPROTO_TCP else "udp"
        flow = Flow(
            "tun", transport, packet.ends[:2], *packet.ends[2:], app_protocol=_protocol(packet)
        )
        self._router.judge.begin(flow)
        self._router.judge.take_name(flow, name)
        return flow

    async def _check(self, key: _Key, hello: _Hello) -> None:
        first, passes = hello.first, False
        try:
            name = await _name_of(hello)
            if flow := self._flow_named(first, name):
                await self._router.judge.settle(flow)
            if name is None and hello.may_lack_start:
                self._refuse_unread(first)
            else:
                passes = flow is None or flow.route == DIRECT
            if flow and not passes:
                await self._contest(flow)
            self._remember(key, first, passes)
        except TimeoutError:  # the rest of the hello could name any site
            if first.protocol == socket.IPPROTO_TCP:
                self._remember(key, first, passes)
        finally:
            del self._waiting[key]
            self._shares.give_back(first.source, len(hello.held))
            for queued in hello.held:
                self._send(queued, passes)
        if passes:
            return
        if first.protocol == socket.IPPROTO_TCP:
            self._path.reply(reset_for(first), first.source)
        else:
            self._path.revoke(first)

    def _refuse_unread(self, segment: Packet) -> None:
        flow = Flow("tun", "tcp", segment.ends[:2], *segment.ends[2:])
        self._router.judge.begin(flow)
        self._router.judge.evaluate(flow)
        self._router.table.count(flow, time.time())
        why = "the start of its hello was dropped before it could be checked"
        self._router.table.refuse(flow, Refused(Refusal.OVERLOADED, why))

    async def _contest(self, flow: Flow) -> None:
        """Returns once the kernel no longer bypasses the address."""
        assert flow.name is not None
        why = "its connection was already direct, so its hello was not sent; the next is sniffed"
        self._router.table.count(flow, time.time())
        self._router.table.refuse(flow, Refused(Refusal.BLOCKED, why))
        seen = Answer(flow.name, (), (flow.host,), 0, (), flow.client[0], is_from_dns=False)
        with contextlib.suppress(Refused):  # with no room for the name, each try is refused
            await self._router.observe(seen)

    def _remember(self, key: _Key, first: Packet, passes: bool) -> None:
        self._verdicts.put(first.source, key, (_start(first), passes))

    def _recent_verdict(self, key: _Key, packet: Packet) -> bool | None:
        if (known := self._verdicts.get(packet.source, key)) is None:
            return None
        start, passes = known  # a later connection between the same ports has other numbers
        return passes if (_start(packet) - start) % (1 << 32) < 4 * MAX_HELLO else None


async def _name_of(hello: _Hello) -> str | None:
    """Raises TimeoutError if a QUIC or TLS hello, or a request on a web port, does not end."""
    is_quic = hello.first.protocol == socket.IPPROTO_UDP
    must_end = not is_quic and (
        hello.first.destination_port in CLIENT_SPEAKS_FIRST or begins_tls(hello.first.payload)
    )
    try:
        async with asyncio.timeout(HELLO_TIMEOUT if must_end else ODD_PORT_TIMEOUT):
            while isinstance(name := hello.name, Incomplete):
                hello.grown.clear()
                await hello.grown.wait()
            return name
    except TimeoutError:
        if must_end or is_quic:
            raise
        return None


def _protocol(first: Packet) -> AppProtocol:
    """Of a hello that holds a name."""
    if first.protocol == socket.IPPROTO_UDP:
        return "quic"
    return "tls" if first.payload.startswith(b"\x16") else "http"


def _start(packet: Packet) -> int:
    """The sequence number of a TCP segment's first byte of data."""
    if packet.protocol != socket.IPPROTO_TCP:
        return 0
    at = packet.header_size + 4
    return int.from_bytes(packet.data[at : at + 4]) + bool(packet.flags & SYN)


def _connection_id(packet: Packet) -> bytes:
    """The destination id in a QUIC long header, after its length."""
    if packet.protocol == socket.IPPROTO_TCP:
        return b""
    field = packet.payload[5:26] or b"\0"
    return field[: 1 + field[0]]
