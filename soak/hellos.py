"""Sends hellos with tunnelled names that no resolver saw to addresses learned for direct names."""

import asyncio
import contextlib
import itertools
import socket

from soak import plan
from soak.load import RETRY_SECONDS, open_socket
from tests.hellos import client_hello, quic_initials

KINDS = {
    "TLS": lambda name: [client_hello(name)],
    "HTTP": lambda name: [f"GET /{name} HTTP/1.1\r\nHost: {name}\r\n\r\n".encode()],
    "QUIC": quic_initials,
}
PAUSE_SECONDS = 0.2


class UnseenNames:
    def __init__(self, stage, load, arrivals):
        self._findings, self._load, self._arrivals = stage.findings, load, arrivals
        self._host, self._numbers = stage.lab.host, itertools.count()
        self._ways = list(itertools.product((stage.lab.host, stage.lab.lan), (0, 1), KINDS))

    async def run(self):
        for machine, family, kind in itertools.cycle(self._ways):
            await asyncio.sleep(PAUSE_SECONDS)
            await self._send(machine, family, kind, "xray", RETRY_SECONDS)

    async def send_each_kind(self, route, seconds):
        """With names of that route. Returns the route that each kind of hello took."""
        return {kind: await self._send(self._host, 1, kind, route, seconds) for kind in KINDS}

    async def _send(self, machine, family, kind, route, seconds):
        # A new address each time: one that has had a tunnelled name is no longer sent direct.
        number = next(self._numbers)
        learned = f"cdn.{number}.{plan.zone('direct')}"
        with contextlib.suppress(OSError):
            await asyncio.wait_for(self._load.look_up(machine, learned, family), seconds)
        packets = KINDS[kind](f"unseen{number}.{plan.zone(route)}")
        for packet in packets:
            self._arrivals.expect(packet, f"a {kind} hello with an unseen name", route)
        address = plan.addresses_of(learned)[family]
        style = socket.SOCK_DGRAM if kind == "QUIC" else socket.SOCK_STREAM
        loop = asyncio.get_running_loop()
        with open_socket(machine, address, style) as sender, contextlib.suppress(OSError):
            async with asyncio.timeout(seconds):
                await loop.sock_connect(sender, (address, plan.ARRIVAL_PORT))
                for packet in packets:
                    await loop.sock_sendall(sender, packet)
                self._findings.counts["hellos with unseen names"] += 1
                await loop.sock_recv(sender, 4096)
        return await self._arrivals.route_of(packets[0], 0)
