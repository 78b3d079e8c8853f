"""One accepted connection, and what both protocols do with it."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass

from turnout.core.addresses import Endpoint
from turnout.proxy.gate import Gate
from turnout.proxy.wire import Wire
from turnout.router.flow import Flow
from turnout.router.router import Router

LINGER_SECONDS = 2.0


class Rejected(Exception):
    """Ends the connection with a last reply."""

    def __init__(self, reply: bytes) -> None:
        super().__init__()
        self.reply = reply


@dataclass(slots=True)
class Client:
    ingress: str
    wire: Wire
    peer: Endpoint
    local: Endpoint
    router: Router
    gate: Gate

    @property
    def source(self) -> str:
        return self.peer[0]

    def flow(self, host: str, port: int) -> Flow:
        return Flow(self.ingress, "tcp", self.peer, host, port, self.local)

    async def hand_over(
        self, host: str, port: int, accepted: Callable[[Endpoint | None], bytes]
    ) -> None:
        """Gives the connection to the router, unless that raises `Refused`."""
        await self.router.carry(self.flow(host, port), self.wire.stream, accepted)
        self.wire.owned = False

    async def part(self, reply: bytes) -> None:
        """Closing with bytes unread would reset the connection, and could destroy the reply."""
        with self.gate.handshake(self.source):
            await self.wire.write(reply)
            self.wire.socket.shutdown(socket.SHUT_WR)
            async with asyncio.timeout(LINGER_SECONDS):
                await self.wire.drain()
