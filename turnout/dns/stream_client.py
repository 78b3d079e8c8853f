"""Asks one server over TCP, TLS or HTTPS, on a small pool of connections."""

import asyncio
import secrets
import ssl
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Sequence
from typing import Final, cast

from turnout.config.model import DnsServer
from turnout.core.addresses import as_address
from turnout.core.protocols import Dialer
from turnout.dns import wire

IDLE_SECONDS: Final = 20.0
FIRST_BYTE_SECONDS: Final = 4.0
STALE_SECONDS: Final = 2.0  # the silence after which a connection that once worked is given up
MAX_PIPELINED: Final = 100

MAX_POOLED: Final = 8

Bootstrap = Callable[[str], Awaitable[Sequence[str]]]


def with_free_id(query: bytes, taken: Container[int]) -> tuple[int, bytes]:
    while (query_id := secrets.randbits(16)) in taken:
        pass
    return query_id, query_id.to_bytes(2) + query[2:]


class Connection(asyncio.Protocol, ABC):
    """Matches replies to waiting askers by a number that each kind of connection chooses."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.closed = False
        self.askers = 0
        self._waiting: dict[int, asyncio.Future[bytes]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._patience = FIRST_BYTE_SECONDS
        self._expecting = False

    @property
    def capacity(self) -> int:
        """How many queries it can carry at once."""
        return MAX_PIPELINED

    @abstractmethod
    async def ask(self, query: bytes) -> bytes:
        """Raises `ConnectionError` if the connection ends first, `ValueError` for a bad reply."""

    @abstractmethod
    def _read(self, data: bytes) -> None: ...

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._close_after(IDLE_SECONDS)

    def data_received(self, data: bytes) -> None:
        if not self.closed:
            self._expecting, self._patience = False, STALE_SECONDS
            self._close_after(IDLE_SECONDS)
            self._read(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("closed the connection")

    def pause_writing(self) -> None:
        self.close("stopped reading")

    def close(self, reason: str = "the connection was dropped") -> None:
        if self.closed:
            return
        self.closed = True
        if self._timer:
            self._timer.cancel()
        self._transport.abort()
        for key in self._waiting:
            self._settle(key, ConnectionError(reason))

    def _close_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self.close, "went silent")

    async def _request(self, key: int, data: bytes) -> bytes:
        if self.closed or self._transport.is_closing():
            raise ConnectionError("closed the connection")
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting[key] = reply
        try:
            if not self._expecting:
                self._expecting = True
                self._close_after(self._patience)
            self._transport.write(data)
            return await reply
        finally:
            del self._waiting[key]

    def _settle(self, key: int, outcome: bytes | Exception) -> None:
        reply = self._waiting.get(key)
        if reply is None or reply.done():
            return
        if isinstance(outcome, Exception):
            reply.set_exception(outcome)
        else:
            reply.set_result(outcome)


class FramedConnection(Connection):
    def __init__(self, unread: bytes = b"") -> None:
        super().__init__()
        self._buffer = bytearray(unread)

    async def ask(self, query: bytes) -> bytes:
        query_id, sent = with_free_id(query, self._waiting)
        reply = await self._request(query_id, len(sent).to_bytes(2) + sent)
        if not wire.is_reply_to(sent, reply):
            raise ValueError("answered another question")
        return reply

    def _read(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= (end := 2 + int.from_bytes(self._buffer[:2])):
            reply = bytes(self._buffer[2:end])
            del self._buffer[:end]
            self._settle(int.from_bytes(reply[:2]), reply)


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
            from turnout.dns.doh import Http1Connection, Http2Connection  # h2 is slow to load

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
