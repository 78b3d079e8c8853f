"""Nodes that an engine speaks to, reached through its child's SOCKS port."""

import asyncio
import math
import socket
import time
from collections.abc import Callable, Sequence
from typing import Final
from weakref import WeakValueDictionary, finalize

from turnout.core.addresses import unpack
from turnout.core.errors import Failure
from turnout.core.facts import Transport
from turnout.core.protocols import DatagramHandler, DatagramLink, Outlet, Refusal, Refused, Stream
from turnout.engines.common import LOOPBACK
from turnout.nodes.model import ChildNode, lacks_udp
from turnout.upstream import socks
from turnout.upstream.engine.child import Engine, Target
from turnout.upstream.engine.installed import engine_for
from turnout.upstream.engine.pool import EnginePool
from turnout.upstream.engine.sing_box_child import SING_BOX
from turnout.upstream.handshake import conversation
from turnout.upstream.health import Health, ServerHealth
from turnout.upstream.node_dialer import NodeDialer
from turnout.upstream.sockets import connect_tcp, open_socket
from turnout.upstream.socks import encode_endpoint

RESERVED_SUFFIX: Final = ".udp-over-tcp.arpa"
RENDEZVOUS: Final = (f"sp.v2{RESERVED_SUFFIX}", 0)
MAX_PAYLOAD: Final = 8192  # sing-box ends the session at one that overflows its buffer
MAX_BACKLOG_BYTES: Final = 1 << 18  # beyond this, datagrams are dropped as a full socket would

_IPV4, _IPV6, _NAME = 0, 1, 2
_FROM_SOCKS: Final = {1: _IPV4, 4: _IPV6, 3: _NAME}

MAX_XRAY_DATAGRAM: Final = 8192  # with its SOCKS header; Xray cuts a longer one short
ASSOCIATION_ATTEMPTS: Final = 16
PORT_REST_SECONDS: Final = 5.0

# Xray binds with SO_REUSEPORT, so the kernel may give two associations one port. Either would then
# get the other's datagrams and drop them, for as long as both lasted.
_relay_ports: WeakValueDictionary[int, socks.SocksLink] = WeakValueDictionary()
# It also keeps a port for a moment after its association has ended.
_freed_at: dict[int, float] = {}


class StreamLink:
    """Datagrams inside a SOCKS connection to sing-box (its "UDP over TCP", version 2).

    A UDP association would open a port that any local program could send to without a login.
    """

    def __init__(self, stream: Stream, on_datagram: DatagramHandler) -> None:
        self._socket, self._incoming = stream[0], bytearray(stream[1])
        self._on_datagram = on_datagram
        self._outgoing = bytearray()
        self._begun = self.closed = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._read)

    def send(self, payload: bytes, host: str, port: int) -> None:
        if len(payload) > MAX_PAYLOAD:
            message = f"a datagram of {len(payload)} bytes is too large for this node"
            raise Refused(Refusal.UNSUPPORTED, message)
        if self.closed or len(self._outgoing) > MAX_BACKLOG_BYTES:
            return
        endpoint, waiting = encode_endpoint(host, port), bool(self._outgoing)
        if not self._begun:
            self._begun = True
            self._outgoing += b"\0" + endpoint  # not tied to this one destination
        self._outgoing += bytes([_FROM_SOCKS[endpoint[0]]]) + endpoint[1:]
        self._outgoing += len(payload).to_bytes(2) + payload
        if not waiting and not self._flush():
            self._loop.add_writer(self._socket.fileno(), self._resume)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _flush(self) -> bool:
        """Whether there is nothing left to wait for."""
        try:
            del self._outgoing[: self._socket.send(self._outgoing)]
        except BlockingIOError:
            return False
        except OSError:
            self.close()
        return self.closed or not self._outgoing

    def _resume(self) -> None:
        if self._flush() and not self.closed:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            data = self._socket.recv(65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        self._incoming += data
        while not self.closed and self._deliver_one():
            pass

    def _deliver_one(self) -> bool:
        data = self._incoming
        if len(data) < 2:
            return False
        named = data[0] == _NAME
        port_at = 2 + data[1] if named else 17 if data[0] == _IPV6 else 5
        start = port_at + 4
        end = start + int.from_bytes(data[start - 2 : start])
        if len(data) < end:
            return False
        frame = bytes(data[:end])
        del data[:end]
        host = frame[2:port_at].decode("ascii", "replace") if named else unpack(frame[1:port_at])
        self._on_datagram(frame[start:], host, int.from_bytes(frame[port_at : port_at + 2]))
        return True


def _note_freed(port: int) -> None:
    _freed_at[port] = time.monotonic()


class EngineDialer(NodeDialer[ChildNode]):
    def __init__(
        self,
        name: str,
        node: ChildNode,
        health: Health,
        mark: int | None,
        pool: EnginePool,
        engine: Engine,
    ) -> None:
        super().__init__(name, node, health, mark)
        self._pool, self._engine = pool, engine
        self._chosen_for: list[str] | None = None
        self._objection: str | None = None

    @property
    def engine(self) -> Engine:
        """Chosen again for each address, since Xray takes cleartext only to private ones."""
        address = self.health.addresses[:1]
        if address != self._chosen_for:
            self._chosen_for = address
            try:
                self._engine, self._objection = engine_for(self.node, *address, wait=0), None
            except Failure as failure:
                self._objection = str(failure)
        return self._engine

    @property
    def objection(self) -> str | None:
        """Why no engine can carry the node now."""
        return self._objection if self.engine else None

    @property
    def target(self) -> Target | None:
        addresses = self.health.addresses
        return Target(self.node, addresses[0]) if addresses and not self.objection else None

    def choose_again(self) -> None:
        """Notes that the installed engines may have changed."""
        self._chosen_for = None

    def describe(self) -> str:
        return f"{self.name}: {self.node.describe()} through {self.engine.name}"

    def problem(self) -> str | None:
        target = self.target
        in_child = self._pool[self.engine].problem(target) if target else None
        return self.objection or in_child or self.health.problem

    def check(self, host: str, transport: Transport) -> None:
        if transport == "udp":
            self._require_udp()
        super().check(host, transport)

    def outlet(self, on_gone: Callable[[], None]) -> Outlet | None:
        """Where `connect` goes, if that is all there is to it, until `on_gone` is called."""
        # sing-box answers only once it has dialled, so its refusals must be waited for.
        is_plain = isinstance(self.health, ServerHealth) and self.engine is not SING_BOX
        target = self.target if is_plain else None
        child = self._pool[self.engine].child_for(target) if target else None
        if target is None or child is None or self.health.problem:
            return None
        self.health.next_change.listeners.add(on_gone)
        child.withdrawal.listeners.add(on_gone)
        user = child.users[target]
        return Outlet(
            self.name, child.port, b"".join(socks.login_messages((user.name, user.password)))
        )

    def _require_udp(self) -> None:
        if lacks_udp(self.node):
            raise Refused(Refusal.UNSUPPORTED, f"node {self.name} is of a kind that has no UDP")

    async def connect(self, hosts: Sequence[str], port: int) -> Stream:
        if not hosts:
            raise Refused(Refusal.NO_SUCH_NAME, "there is no address to connect to")
        if hosts[0].lower().rstrip(".").endswith(RESERVED_SUFFIX):
            # It would carry datagrams that no rule has seen.
            raise Refused(Refusal.NO_SUCH_NAME, "this name is reserved by sing-box")
        sock, login = await self._reach_child()
        try:
            async with conversation(sock) as talk:
                # Success does not mean that the destination answered: no cue to try a second host.
                await socks.request(talk, socks.CONNECT, (hosts[0], port), login, pipelined=True)
        except Refused as refused:
            self.suspect()
            raise Refused(refused.refusal, f"node {self.name}: {refused}") from None
        return talk.stream()

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink:
        self._require_udp()
        for _ in range(ASSOCIATION_ATTEMPTS):
            if link := await self._associate(on_datagram):
                return link
        raise Refused(Refusal.OVERLOADED, f"{self.engine.name} has no UDP port left")

    async def _associate(self, on_datagram: DatagramHandler) -> DatagramLink | None:
        control, login = await self._reach_child()
        async with conversation(control) as talk:
            if self.engine is SING_BOX:
                await socks.request(talk, socks.CONNECT, RENDEZVOUS, login, pipelined=True)
                return StreamLink(talk.stream(), on_datagram)
            relay = open_socket(socket.AF_INET, socket.SOCK_DGRAM, self._mark)
            try:
                # Xray serves whoever writes to the relay first, unless it is told our port.
                relay.bind((LOOPBACK, 0))
                _, port = await socks.request(
                    talk, socks.UDP_ASSOCIATE, relay.getsockname(), login, pipelined=True
                )
                relay.connect((LOOPBACK, port))
            except BaseException:
                relay.close()
                raise
        link = socks.SocksLink(relay, control, on_datagram, MAX_XRAY_DATAGRAM)
        is_resting = time.monotonic() - _freed_at.get(port, -math.inf) < PORT_REST_SECONDS
        finalize(link, _note_freed, port).atexit = False
        if port in _relay_ports or is_resting:
            link.close()
            return None
        _relay_ports[port] = link
        return link

    async def _reach_child(self) -> tuple[socket.socket, tuple[str, str]]:
        await self._require_up()
        if objection := self.objection:
            raise self._down(objection)
        target = self.target
        if target and not self._pool[self.engine].child_for(target):
            await self._pool.admit(self.engine, target)
            target = self.target
        child = self._pool[self.engine].child_for(target) if target else None
        if target is None or child is None:
            raise self._down(self.problem() or f"{self.engine.name} is not running")
        try:
            sock, _ = await connect_tcp([LOOPBACK], child.port, self._mark)
        except Refused as refused:
            raise self._unreachable(refused) from None
        user = child.users[target]
        return sock, (user.name, user.password)
