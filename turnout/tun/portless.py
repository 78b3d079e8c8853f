"""Ping, and protocols with no ports. They are sent on by the kernel or dropped, never forged."""

import asyncio
import socket

from turnout.core.addresses import Endpoint
from turnout.core.protocols import Refusal, Refused
from turnout.core.verdict import BLOCK, DIRECT
from turnout.ext.packets import Packet
from turnout.router.flow import Flow
from turnout.router.router import Router
from turnout.router.shares import Shares
from turnout.tun.path import KernelPath
from turnout.tun.ping_relay import relay_ping

MAX_PENDING = 1024
_PROTOCOLS = {socket.IPPROTO_ICMP: "icmp", socket.IPPROTO_ICMPV6: "icmp"}
_ECHO_REQUEST = {socket.IPPROTO_ICMP: b"\x08", socket.IPPROTO_ICMPV6: b"\x80"}


def portless_flow(protocol: int, client: Endpoint, destination: str) -> Flow:
    """A ping's id stands in for the client's port."""
    name = _PROTOCOLS.get(protocol, f"ip/{protocol}")
    return Flow("tun", "udp", client, destination, 0, protocol=name)


def flow_of_portless(packet: Packet) -> Flow | None:
    """None for ICMP other than a ping."""
    if not packet.payload.startswith(_ECHO_REQUEST.get(packet.protocol, b"")):
        return None
    identifier = int.from_bytes(packet.payload[4:6]) if packet.protocol in _ECHO_REQUEST else 0
    return portless_flow(packet.protocol, (packet.source, identifier), packet.destination)


class PortlessIntake:
    def __init__(self, router: Router, path: KernelPath) -> None:
        self._router, self._path = router, path
        self._pending: set[asyncio.Task[None]] = set()
        self._shares = Shares("waiting pings", MAX_PENDING, router.table.shortages)

    def receive(self, packet: Packet) -> None:
        if (flow := flow_of_portless(packet)) and self._shares.admits(source := packet.source):
            self._shares.take(source)
            task = asyncio.create_task(self._send_on(flow, packet))
            self._pending.add(task)
            task.add_done_callback(self._pending.discard)
            task.add_done_callback(lambda _: self._shares.give_back(source))

    def close(self) -> None:
        for task in self._pending:
            task.cancel()

    async def _send_on(self, flow: Flow, packet: Packet) -> None:
        try:
            await self._router.admit(flow)
            if flow.route == BLOCK:
                await self._router.select_dialer(flow)
            if flow.has_stand_in:
                await self._relay(flow, packet)
            elif not self._path.hand_off(flow, [packet]):
                raise Refused(Refusal.UNSUPPORTED, f"{flow.route} carries only TCP and UDP")
        except Refused as refused:
            self._router.table.refuse(flow, refused)

    async def _relay(self, flow: Flow, packet: Packet) -> None:
        hosts = await self._router.judge.hosts(flow, takes_names=False)
        if flow.route != DIRECT or flow.protocol != "icmp":
            why = "a stand-in address carries only TCP, UDP and direct pings"
            raise Refused(Refusal.UNSUPPORTED, why)
        self._router.table.note(flow)
        if reply := await relay_ping(packet, hosts[0], self._router.mark):
            self._path.reply(reply, packet.source)
