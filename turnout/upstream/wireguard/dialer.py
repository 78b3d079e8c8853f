"""WireGuard nodes: on a link of their own, or inside an engine."""

import ipaddress
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from turnout.core.addresses import as_address
from turnout.core.facts import Transport
from turnout.core.protocols import DatagramHandler, DatagramLink, Refusal, Refused, Stream
from turnout.core.text import printable
from turnout.nodes.wireguard import WireGuard
from turnout.upstream.direct import open_plain_link
from turnout.upstream.engine.child import Engine, Target
from turnout.upstream.engine.dialer import EngineDialer
from turnout.upstream.engine.pool import EnginePool
from turnout.upstream.health import Health
from turnout.upstream.node_dialer import NodeDialer
from turnout.upstream.sockets import CheckedLink, connect_tcp
from turnout.upstream.wireguard.health import AddressHealth, HandshakeHealth, PeerState

if TYPE_CHECKING:
    from turnout.upstream.wireguard.link_linux import Link


class _Reach:
    """Which peer an address belongs to. WireGuard itself would drop the rest without a word."""

    def __init__(self, name: str, node: WireGuard, peers: list[PeerState], ipv6: bool) -> None:
        self._name = name
        self._carries = {4: node.carries(4), 6: ipv6}
        self._peers = {
            (network.version, int(network.netmask), int(network.network_address)): state
            for state in peers
            for network in state.peer.allowed
        }
        self._masks = sorted({key[:2] for key in self._peers}, reverse=True)  # the longest first

    def check(self, host: str) -> None:
        address = as_address(host)
        if address is None:
            return  # a name's addresses are checked once they are known
        version = 6 if ":" in address else 4
        if not self._carries[version]:
            raise Refused(Refusal.UNSUPPORTED, f"node {self._name} has no IPv{version}")
        number = int(ipaddress.ip_address(address))
        keys = ((version, mask, number & mask) for each, mask in self._masks if each == version)
        state = next((self._peers[key] for key in keys if key in self._peers), None)
        if state is None:
            message = f"{address} is outside the AllowedIPs of node {self._name}"
            raise Refused(Refusal.UNSUPPORTED, message)
        if state.problem:
            message = f"node {self._name} is down for {address}: {state.problem}"
            raise Refused(Refusal.NODE_DOWN, message)


def _carried(hosts: Sequence[str], check: Callable[[str], None]) -> list[str]:
    usable, refusals = [], []
    for host in hosts:
        try:
            check(host)
        except Refused as refused:
            refusals.append(refused)
        else:
            usable.append(host)
    if refusals and not usable:
        raise refusals[0]
    return usable


class LinkDialer(NodeDialer[WireGuard]):
    """Its sockets are bound to the link, so they fail when there is none."""

    takes_names = False

    def __init__(self, name: str, node: WireGuard, health: HandshakeHealth, link: "Link") -> None:
        super().__init__(name, node, health, link.exit.mark)
        self.link = link
        self.ipv6, self.dns_servers = node.carries(6) and link.ipv6, node.dns_servers
        self._reach = _Reach(name, node, health.peers, self.ipv6)

    def problem(self) -> str | None:
        return self.link.problem or self.health.problem

    def check(self, host: str, transport: Transport) -> None:
        """A first handshake that is merely slow refuses nothing: the link holds the packets."""
        self._reach.check(host)
        if self.link.problem:
            raise self._down(self.link.problem)

    async def connect(self, hosts: Sequence[str], port: int) -> Stream:
        await self.link.tried.wait()
        usable = _carried(hosts, lambda host: self.check(host, "tcp"))
        try:
            sock, _ = await connect_tcp(usable, port, self._mark, device=self.link.exit.link)
        except Refused as refused:
            if refused.refusal is Refusal.TIMED_OUT:
                self.suspect()
            raise
        return Stream(sock)

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink:
        await self.link.tried.wait()
        if self.link.problem:
            raise self._down(self.link.problem)
        plain = open_plain_link(on_datagram, self._mark, self.link.exit.link)
        index = self.link.index

        def check(host: str) -> None:
            if self.link.index != index:  # bound to a link that is gone
                plain.close()
            self.check(host, "udp")

        return CheckedLink(plain, check)


class WireGuardInEngine(EngineDialer):
    takes_names = False

    def __init__(
        self,
        name: str,
        node: WireGuard,
        health: Health,
        peers: list[PeerState],
        mark: int | None,
        pool: EnginePool,
        engine: Engine,
    ) -> None:
        super().__init__(name, node, health, mark, pool, engine)
        self.ipv6, self.dns_servers = node.carries(6), node.dns_servers
        self._reach = _Reach(name, node, peers, self.ipv6)

    def check(self, host: str, transport: Transport) -> None:
        self._reach.check(host)
        super().check(host, transport)

    async def connect(self, hosts: Sequence[str], port: int) -> Stream:
        return await super().connect(_carried(hosts, self._check_address), port)

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink:
        return CheckedLink(await super().open_datagrams(on_datagram), self._check_address)

    def _check_address(self, host: str) -> None:
        if as_address(host) is None:  # Xray would ask a resolver of its own choosing
            raise Refused(Refusal.UNSUPPORTED, f"{printable(host)} is not an address")
        self._reach.check(host)


class EngineWireGuardDialer(WireGuardInEngine):
    def __init__(
        self,
        name: str,
        node: WireGuard,
        health: AddressHealth,
        mark: int | None,
        pool: EnginePool,
        engine: Engine,
    ) -> None:
        super().__init__(name, node, health, health.peers, mark, pool, engine)
        self._wireguard, self._whereabouts = node, health
        self._target: Target | None = None

    @property
    def target(self) -> Target | None:
        peers = self._whereabouts.reachable
        known = self._target and self._target.node
        if peers and not (isinstance(known, WireGuard) and known.peers == peers):
            self._target = Target(replace(self._wireguard, peers=peers), peers[0].host)
        return self._target
