"""Asks one server over TCP, TLS or HTTPS, on a small pool of connections."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Sequence
from typing import Final

from turnout.config.model import DnsServer
from turnout.core.addresses import as_address
from turnout.core.protocols import Dialer
from turnout.dns.connection import Connection, FramedConnection

MAX_POOLED: Final = 8

Bootstrap = Callable[[str], Awaitable[Sequence[str]]]


def tls_context(scheme: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if scheme == "https":
        context.set_alpn_protocols(["h2", "http/1.1"])
    return context


class _Negotiation(asyncio.Protocol):
    """Hands the transport to the kind of connection that the TLS handshake settled on."""

    connection: Connection | None = None

    def __init__(self, server: DnsServer, unread: bytes) -> None:
        self._server = server
        self._unread = unread

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if self._server.scheme == "https":
            from turnout.dns.doh import Http1Connection, Http2Connection

            is_h2 = transport.get_extra_info("ssl_object").selected_alpn_protocol() == "h2"
            self.connection = (Http2Connection if is_h2 else Http1Connection)(self._server)
        else:
            self.connection = FramedConnection(self._unread)
        self.connection.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self.connection:
            self.connection.data_received(data)

    def pause_writing(self) -> None:
        if self.connection:
            self.connection.pause_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.connection:
            self.connection.connection_lost(exc)


class StreamClient:
    def __init__(self, server: DnsServer, tls: ssl.SSLContext | None, bootstrap: Bootstrap) -> None:
        self._server = server
        self._tls = tls
        self._bootstrap = bootstrap
        self._pool: list[Connection] = []
        self._connecting = asyncio.Lock()
        self._closed = False

    async def exchange(self, dialer: Dialer, query: bytes) -> bytes:
        connection = await self._pooled(dialer)
        connection.askers += 1
        try:
            return await connection.ask(query)
        except ConnectionError:
            if self._closed:
                raise
        finally:
            connection.askers -= 1
        # The retry shares its connection with nobody: some servers answer once and hang up.
        connection = await self._connect(dialer)
        try:
            return await connection.ask(query)
        finally:
            if self._closed or any(not other.closed for other in self._pool):
                connection.close()
            else:
                self._pool = [connection]

    def close(self) -> None:
        self._closed = True
        for connection in self._pool:
            connection.close()

    async def _pooled(self, dialer: Dialer) -> Connection:
        if connection := self._usable():
            return connection
        async with self._connecting:
            if not (connection := self._usable()):
                connection = await self._connect(dialer)
                self._pool.append(connection)
            return connection

    def _usable(self) -> Connection | None:
        self._pool = [connection for connection in self._pool if not connection.closed]
        best = min(self._pool, key=lambda connection: connection.askers, default=None)
        if best and (best.askers < best.capacity or len(self._pool) >= MAX_POOLED):
            return best
        return None

    async def _connect(self, dialer: Dialer) -> Connection:
        server = self._server
        hosts = [server.host] if as_address(server.host) else await self._bootstrap(server.host)
        stream = await dialer.connect(hosts, server.port)
        negotiation = _Negotiation(server, stream.unread)
        if self._tls and stream.unread:
            stream.socket.close()
            raise ValueError("spoke before the TLS handshake")
        await asyncio.get_running_loop().create_connection(
            lambda: negotiation,
            sock=stream.socket,
            ssl=self._tls,
            server_hostname=(server.tls_name or server.host) if self._tls else None,
        )
        connection = negotiation.connection
        assert connection is not None
        if self._closed:
            connection.close()
        return connection
