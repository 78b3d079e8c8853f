"""Probes a chained node's server through its front."""

import asyncio
import time
from contextlib import closing, suppress

from turnout.core.addresses import show_endpoint
from turnout.core.protocols import Refusal, Refused
from turnout.nodes.model import EngineNode, HttpProxy, SocksProxy, uses_udp
from turnout.nodes.wireguard import WireGuard
from turnout.upstream.chain.front import Front
from turnout.upstream.health import (
    BACK_OFF_AFTER,
    MAX_PROBE_INTERVAL,
    PROBE_INTERVAL,
    PROBE_TIMEOUT,
    QUICK_PROBE_TIMEOUT,
    RESEND_INTERVAL,
    Health,
    greeting,
)

ChainedNode = EngineNode | SocksProxy | HttpProxy | WireGuard


class ChainHealth(Health):
    """Counts as up until a probe fails. It has no `addresses`, so nothing can dial one directly.

    The front's own state is no part of it.
    """

    def __init__(self, name: str, node: ChainedNode, front: Front) -> None:
        server = next(p for p in node.peers if p.host) if isinstance(node, WireGuard) else node
        super().__init__(name, server.host)
        self._node, self._front = node, front
        self.host, self._port = server.host, server.port
        self._record(None)

    async def confirm(self) -> None:
        if self.problem and not self._watcher.cancelling():
            with suppress(Refused):
                await self._probe(QUICK_PROBE_TIMEOUT)

    async def _watch(self) -> None:
        wanted_at = time.monotonic()
        while True:
            if not self.vigilant:
                await self._doubt.wait()
            if self._doubt.is_set():
                wanted_at = time.monotonic()
            self._doubt.clear()
            try:
                await self._probe(PROBE_TIMEOUT)
            except Refused as refused:
                is_ours = refused.refusal is Refusal.OVERLOADED
                if not is_ours and not self._front.problem(self.host):
                    self._record(str(refused))
                await asyncio.sleep(PROBE_INTERVAL)
                unwanted = time.monotonic() - wanted_at - BACK_OFF_AFTER
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(unwanted, MAX_PROBE_INTERVAL)):
                        await self._doubt.wait()
            else:
                await asyncio.sleep(PROBE_INTERVAL)
                await self._doubt.wait()

    async def _probe(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                if uses_udp(self._node):
                    await self._greet()
                else:
                    (await self._front.connect(self.host, self._port)).socket.close()
        except TimeoutError:
            server = show_endpoint(self.host, self._port)
            cause = f"no answer from {server} through {self._front.name}"
            raise Refused(Refusal.TIMED_OUT, cause) from None
        if not self._watcher.cancelling():
            self._record(None)

    async def _greet(self) -> None:
        """WireGuard answers no stranger, so for it only the way to the server is tried."""
        packets = [] if isinstance(self._node, WireGuard) else greeting(self._node)
        answered = asyncio.Event()
        link, target = await self._front.open_datagrams(
            self._front.dialer(), self.host, lambda _payload, _port: answered.set()
        )
        with closing(link):
            while packets and not answered.is_set():
                for packet in packets:
                    link.send(packet, target, self._port)
                with suppress(TimeoutError):
                    async with asyncio.timeout(RESEND_INTERVAL):
                        await answered.wait()
