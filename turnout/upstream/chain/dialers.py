"""The dialers of chained nodes: those of their kind, with the front in place of the network."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final

from turnout.core.facts import Transport
from turnout.core.protocols import DatagramHandler, DatagramLink, Dialer, Refused, Stream
from turnout.nodes.model import EngineNode, HttpProxy, Shadowsocks, SocksProxy, uses_udp
from turnout.nodes.wireguard import WireGuard
from turnout.relay.interface import Relay
from turnout.upstream import socks
from turnout.upstream.chain.detour import DetourPort
from turnout.upstream.chain.front import Chained, Front
from turnout.upstream.chain.health import ChainHealth
from turnout.upstream.engine.child import Engine, Target
from turnout.upstream.engine.dialer import EngineDialer
from turnout.upstream.engine.pool import EnginePool
from turnout.upstream.handshake import conversation
from turnout.upstream.node_dialer import NodeDialer
from turnout.upstream.proxies import HttpDialer, SocksDialer, relay_address
from turnout.upstream.wireguard.dialer import WireGuardInEngine
from turnout.upstream.wireguard.health import PeerState

CHAINED_MTU: Final = 1280  # leaves room for the front's own headers


class _Chained(Chained, NodeDialer[Any]):
    health: ChainHealth

    def describe(self) -> str:
        return f"{super().describe()}, via {self.front.name}"

    def problem(self) -> str | None:
        return self.front.problem(self.health.host) or super().problem()

    def check(self, host: str, transport: Transport) -> None:
        self._check_front(transport)
        if self.health.problem:
            self.suspect()  # it may be waiting long between probes
        super().check(host, transport)

    async def confirm(self) -> None:
        await self.front.confirm()
        await super().confirm()

    async def connect(self, hosts: Sequence[str], port: int) -> Stream:
        await self._require_front("tcp")
        return await super().connect(hosts, port)  # type: ignore[safe-super]

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink:
        await self._require_front("udp")
        return await super().open_datagrams(on_datagram)  # type: ignore[safe-super]

    async def _require_front(self, transport: Transport) -> None:
        try:
            await self.front.confirm()
        except Refused as refused:
            raise self._unreachable(refused) from None
        self._check_front(transport)

    def _check_front(self, transport: Transport) -> None:
        # The other protocols carry datagrams inside their own connection.
        sends_udp = isinstance(self.node, SocksProxy) or (
            isinstance(self.node, Shadowsocks) and not self.node.udp_over_tcp
        )
        try:
            self.front.check(self.health.host, "udp" if uses_udp(self.node) else "tcp")
        except Refused as refused:
            raise self._unreachable(refused) from None
        try:
            if sends_udp and transport == "udp":
                self.front.check(self.health.host, "udp")
        except Refused as refused:
            raise Refused(refused.refusal, f"node {self.name} has no UDP: {refused}") from None


class _ChainedProxy(_Chained):
    def __init__(self, name: str, node: SocksProxy | HttpProxy, front: Front) -> None:
        self.front = front
        super().__init__(name, node, ChainHealth(name, node, front), None)

    async def _dial_proxy(self) -> tuple[Stream, str]:
        return await self.front.connect(self.node.host, self.node.port), self.node.host


class ChainedHttpDialer(_ChainedProxy, HttpDialer):
    pass


class ChainedSocksDialer(_ChainedProxy, SocksDialer):
    async def _associate(self, on_datagram: DatagramHandler) -> DatagramLink:
        control, proxy = await self._reach_proxy()

        def received(datagram: bytes, _port: int) -> None:
            if parts := socks.decode_datagram(datagram):
                on_datagram(*parts)

        try:
            async with conversation(*control) as talk:
                host, port = await self._request_relay(talk, proxy)
                link, target = await self.front.open_datagrams(
                    self.front.dialer(), relay_address(host, proxy), received
                )
        except Refused as refused:
            raise self._blame(refused) from None
        return _SocksLinkInside(link, target, port, control)


class _SocksLinkInside:
    """A UDP association inside the front's link. It lasts as long as its control connection."""

    def __init__(self, link: DatagramLink, relay: str, port: int, control: Stream) -> None:
        self._link, self._relay, self._port, self._control = link, relay, port, control.socket
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._control.fileno(), self._read_control)

    @property
    def closed(self) -> bool:
        if self._link.closed:
            self.close()
        return self._link.closed

    def send(self, payload: bytes, host: str, port: int) -> None:
        self._link.send(socks.encode_datagram(payload, host, port), self._relay, self._port)

    def close(self) -> None:
        if self._control.fileno() != -1:
            self._loop.remove_reader(self._control.fileno())
            self._control.close()
        self._link.close()

    def _read_control(self) -> None:
        if socks.has_hung_up(self._control):
            self.close()


class _ChainedInEngine(_Chained):
    _port: DetourPort

    def stop(self) -> list[asyncio.Task[None]]:
        return [*super().stop(), *self._port.close()]


class ChainedEngineDialer(_ChainedInEngine, EngineDialer):
    def __init__(
        self,
        name: str,
        node: EngineNode,
        front: Front,
        mark: int | None,
        pool: EnginePool,
        engine: Engine,
        relay: Callable[[], Relay],
    ) -> None:
        self.front = front
        self._port = DetourPort(front, [node.host], mark, relay, self.suspect)
        super().__init__(name, node, ChainHealth(name, node, front), mark, pool, engine)
        self._detour = self._port.detour
        self._last_front: Dialer | None = None

    @property
    def target(self) -> Target | None:
        alias = self._port.aliases[self.health.host]
        return None if self.objection else Target(self.node, alias, self._detour)

    async def _require_front(self, transport: Transport) -> None:
        """Takes a new child when the front changes: an old one may put flows on old connections."""
        await super()._require_front(transport)
        dialer = self.front.dialer()
        if self._last_front not in (None, dialer):
            self._detour = replace(self._detour, generation=self._detour.generation + 1)
        self._last_front = dialer


class ChainedWireGuardDialer(_ChainedInEngine, WireGuardInEngine):
    def __init__(
        self,
        name: str,
        node: WireGuard,
        front: Front,
        mark: int | None,
        pool: EnginePool,
        engine: Engine,
        relay: Callable[[], Relay],
    ) -> None:
        self.front = front
        dialled = [peer for peer in node.peers if peer.host]
        self._port = DetourPort(front, (peer.host for peer in dialled), mark, relay, self.suspect)
        states = [PeerState(peer) for peer in node.peers]
        super().__init__(name, node, ChainHealth(name, node, front), states, mark, pool, engine)
        peers = tuple(replace(peer, host=self._port.aliases[peer.host]) for peer in dialled)
        inside = replace(node, peers=peers, mtu=node.mtu or CHAINED_MTU)
        self._target = Target(inside, peers[0].host, self._port.detour)

    @property
    def target(self) -> Target | None:
        return self._target
