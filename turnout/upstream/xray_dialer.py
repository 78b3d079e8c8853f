"""Nodes that Xray speaks to, reached through the child's SOCKS port."""

import socket
from collections.abc import Sequence
from typing import Final

from turnout.core.protocols import DatagramHandler, DatagramLink, Refusal, Refused, Stream
from turnout.engines.xray import LOOPBACK
from turnout.nodes.model import XrayNode
from turnout.upstream import socks
from turnout.upstream.handshake import conversation
from turnout.upstream.health import Health
from turnout.upstream.node_dialer import NodeDialer
from turnout.upstream.sockets import connect_tcp, open_socket
from turnout.upstream.xray_child import Target
from turnout.upstream.xray_supervisor import XraySupervisor

MAX_XRAY_DATAGRAM: Final = 8192  # with its SOCKS header; Xray cuts a longer one short


class XrayDialer(NodeDialer[XrayNode]):
    def __init__(
        self, name: str, node: XrayNode, health: Health, mark: int | None, xray: XraySupervisor
    ) -> None:
        super().__init__(name, node, health, mark)
        self._xray = xray

    @property
    def target(self) -> Target | None:
        addresses = self.health.addresses
        return Target(self.node, addresses[0]) if addresses else None

    def problem(self) -> str | None:
        target = self.target
        return (self._xray.problem(target) if target else None) or self.health.problem

    async def connect(self, hosts: Sequence[str], port: int) -> Stream:
        if not hosts:
            raise Refused(Refusal.NO_SUCH_NAME, "there is no address to connect to")
        sock, _, login = await self._reach_child()
        async with conversation(sock) as talk:
            # Xray reports success before it dials, so there is no cue to try a second host.
            await socks.request(talk, socks.CONNECT, (hosts[0], port), login, pipelined=True)
        return talk.stream()

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink:
        control, child_port, login = await self._reach_child()
        async with conversation(control) as talk:
            relay = open_socket(socket.AF_INET, socket.SOCK_DGRAM, self._mark)
            try:
                # Xray serves whoever writes to the relay first, unless it is told our port.
                relay.bind((LOOPBACK, 0))
                _, port = await socks.request(
                    talk, socks.UDP_ASSOCIATE, relay.getsockname(), login, pipelined=True
                )
                if port == child_port:
                    # Older versions share one port among all users, and so reach the blackhole.
                    message = f"this Xray is too old to carry UDP for node {self.name}; update it"
                    raise Refused(Refusal.UNSUPPORTED, message)
                relay.connect((LOOPBACK, port))
            except BaseException:
                relay.close()
                raise
        return socks.SocksLink(relay, control, on_datagram, MAX_XRAY_DATAGRAM)

    async def _reach_child(self) -> tuple[socket.socket, int, tuple[str, str]]:
        await self._require_up()
        target = self.target
        if target and not self._xray.child_for(target):
            if not self._xray.problem(target):  # a new node, which need not wait for the others
                self._xray.refresh()
            await self._xray.settled()
            target = self.target
        child = self._xray.child_for(target) if target else None
        if target is None or child is None:
            raise self._down(self.problem() or "Xray is not running")
        try:
            sock, _ = await connect_tcp([LOOPBACK], child.port, self._mark)
        except Refused as refused:
            raise self._unreachable(refused) from None
        user = child.users[target]
        return sock, child.port, (user.name, user.password)
