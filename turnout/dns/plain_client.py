"""Asks one server over UDP, and over TCP when UDP will not do."""

import asyncio
from typing import Final

from turnout.config.model import DnsServer
from turnout.core.addresses import as_address
from turnout.core.protocols import DatagramLink, Dialer, Refusal, Refused
from turnout.dns import wire
from turnout.dns.stream_client import IDLE_SECONDS, StreamClient, with_free_id

RESEND_SECONDS: Final = 1.5
LOOKS_BEFORE_RESEND: Final = 3  # at the link: once that has closed, no reply can come


class _Port:
    """One datagram link to the server, and the queries that wait on it."""

    def __init__(self, server: DnsServer) -> None:
        self._server = server
        self._sender = (as_address(server.host), server.port)
        self._link: DatagramLink | None = None
        self._opening = asyncio.Lock()
        self._waiting: dict[int, tuple[bytes, asyncio.Future[bytes]]] = {}
        self._idle: asyncio.TimerHandle | None = None
        self._heard = 0

    async def ask(self, dialer: Dialer, query: bytes, keep_open: bool) -> bytes:
        """Repeats the query until it is answered or cancelled."""
        loop = asyncio.get_running_loop()
        query_id, sent = with_free_id(query, self._waiting)
        reply: asyncio.Future[bytes] = loop.create_future()
        self._waiting[query_id] = sent, reply
        if self._idle:
            self._idle.cancel()
        heard, started = self._heard, loop.time()
        try:
            while not reply.done():
                link = await self._open(dialer)
                link.send(sent, self._server.host, self._server.port)
                for _ in range(LOOKS_BEFORE_RESEND):
                    await asyncio.wait([reply], timeout=RESEND_SECONDS / LOOKS_BEFORE_RESEND)
                    if reply.done() or link.closed:
                        break
            return reply.result()
        finally:
            del self._waiting[query_id]
            if self._heard == heard and loop.time() - started > 2 * RESEND_SECONDS:
                self._drop_link()  # the node may have forgotten it
            if not self._waiting:
                if keep_open:
                    self._idle = loop.call_later(IDLE_SECONDS, self._drop_link)
                else:
                    self._drop_link()

    def close(self) -> None:
        if self._idle:
            self._idle.cancel()
        self._drop_link()

    def _drop_link(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    async def _open(self, dialer: Dialer) -> DatagramLink:
        async with self._opening:
            if self._link is None or self._link.closed:
                self._link = await dialer.open_datagrams(self._receive)
            return self._link

    def _receive(self, payload: bytes, host: str, port: int) -> None:
        waiting = self._waiting.get(int.from_bytes(payload[:2]))
        if waiting and (as_address(host), port) == self._sender:
            sent, reply = waiting
            if wire.is_reply_to(sent, payload) and not reply.done():
                self._heard += 1
                reply.set_result(bytes(payload))


class PlainClient:
    def __init__(self, server: DnsServer, tcp: StreamClient, share_port: bool) -> None:
        """A port through a node is dear to set up, so it is shared; a direct one never is."""
        self._server = server
        self._tcp = tcp
        self._shared = _Port(server) if share_port else None

    async def exchange(self, dialer: Dialer, query: bytes) -> bytes:
        port = self._shared or _Port(self._server)
        try:
            dialer.check(self._server.host.partition("%")[0], "udp")
            reply = await port.ask(dialer, query, keep_open=port is self._shared)
        except Refused as refused:
            if refused.refusal is not Refusal.UNSUPPORTED:
                raise
        else:
            if not wire.flags_of(reply) & wire.TC:
                return reply
        return await self._tcp.exchange(dialer, query)

    def close(self) -> None:
        self._tcp.close()
        if self._shared:
            self._shared.close()
            self._shared = None
