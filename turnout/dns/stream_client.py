"""Asks one server over TCP, TLS or HTTPS, on a small pool of connections."""

import asyncio
import contextlib
import secrets
import ssl
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Final, cast
from urllib.parse import quote

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h11

from turnout.config.model import DnsServer
from turnout.core.addresses import as_address, show_endpoint
from turnout.core.protocols import Dialer
from turnout.dns import wire

# FOLDED:
# A reusable connection to a server, and the length-prefixed framing of TCP and DoT.

IDLE_SECONDS: Final = 20.0
FIRST_BYTE_SECONDS: Final = 4.0
STALE_SECONDS: Final = 2.0  # the silence after which a connection that once worked is given up
MAX_PIPELINED: Final = 100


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


# FOLDED:
# DNS over HTTPS, on HTTP/2 or HTTP/1.1.

MAX_RESPONSE: Final = 2 * wire.MAX_MESSAGE  # headers included

_MEDIA_TYPE = "application/dns-message"


def _authority(server: DnsServer) -> str:
    return show_endpoint(server.tls_name or server.host, server.port).removesuffix(":443")


def _path(server: DnsServer) -> str:
    return quote(server.path or "/dns-query", safe="/?&=%:@+,;!$'()*")


def _headers(query: bytes) -> list[tuple[str, str]]:
    return [
        ("accept", _MEDIA_TYPE),
        ("content-type", _MEDIA_TYPE),
        ("content-length", str(len(query))),
    ]


def _checked(query: bytes, reply: bytes) -> bytes:
    # HTTP pairs the two, so the id plays no part.
    if len(reply) > wire.MAX_MESSAGE or not wire.is_reply_to(query, query[:2] + reply[2:]):
        raise ValueError("sent something other than the answer")
    return reply


@dataclass(slots=True)
class _Response:
    status: int = 0
    body: bytearray = field(default_factory=bytearray)
    age: bytes = b""  # the header: how long an HTTP cache has held the answer

    def outcome(self) -> bytes | Exception:
        if not 200 <= self.status < 300:
            return ValueError(f"answered with HTTP status {self.status}")
        body, age = bytes(self.body), self.age.strip()
        try:
            return wire.aged(body, int(age)) if age.isdigit() else body
        except ValueError as error:
            return error


class Http1Connection(Connection):
    def __init__(self, server: DnsServer) -> None:
        super().__init__()
        self._target, self._host = _path(server), ("host", _authority(server))
        self._http = h11.Connection(h11.CLIENT, MAX_RESPONSE)
        self._lock = asyncio.Lock()
        self._response = _Response()
        self._received = 0

    @property
    def capacity(self) -> int:
        return 1

    async def ask(self, query: bytes) -> bytes:
        head = h11.Request(
            method="POST", target=self._target, headers=[self._host, *_headers(query)]
        )
        async with self._lock:
            if self.closed or self._http.their_state is not h11.IDLE:  # it spoke unasked
                self.close()
                raise ConnectionError("closed the connection")
            self._response, self._received = _Response(), 0
            events = head, h11.Data(query), h11.EndOfMessage()
            try:
                reply = await self._request(0, b"".join(self._http.send(e) or b"" for e in events))
            except asyncio.CancelledError:
                self.close()  # or the next asker would get this reply
                raise
        return _checked(query, reply)

    def _read(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > MAX_RESPONSE:
            self.close("sent too much")
            return
        try:
            self._parse(data)
        except h11.ProtocolError:
            self.close("does not speak HTTP")

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed:
            with contextlib.suppress(h11.ProtocolError):
                self._parse(b"")  # ends a body that has no length
        super().connection_lost(exc)

    def _parse(self, data: bytes) -> None:
        self._http.receive_data(data)
        while isinstance(event := self._http.next_event(), h11.Event):
            if isinstance(event, h11.Response):
                self._response.status = event.status_code
                self._response.age = dict(event.headers).get(b"age", b"")
            elif isinstance(event, h11.Data):
                self._response.body += event.data
            elif isinstance(event, h11.EndOfMessage):
                self._settle(0, self._response.outcome())
                if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
                    self._http.start_next_cycle()
                else:
                    self.close()
                    return
            elif isinstance(event, h11.ConnectionClosed):
                return


class Http2Connection(Connection):
    def __init__(self, server: DnsServer) -> None:
        super().__init__()
        self._start = [
            (":method", "POST"),
            (":scheme", "https"),
            (":authority", _authority(server)),
            (":path", _path(server)),
        ]
        self._responses: dict[int, _Response] = {}
        self._http = h2.connection.H2Connection(h2.config.H2Configuration(client_side=True))
        self._http.initiate_connection()

    @property
    def capacity(self) -> int:
        return min(self._http.remote_settings.max_concurrent_streams, MAX_PIPELINED)

    async def ask(self, query: bytes) -> bytes:
        try:
            stream = self._http.get_next_available_stream_id()
            self._http.send_headers(stream, self._start + _headers(query))
            self._http.send_data(stream, query, end_stream=True)
        except h2.exceptions.H2Error:
            raise ConnectionError("takes no more requests") from None
        self._responses[stream] = _Response()
        try:
            return _checked(query, await self._request(stream, self._http.data_to_send()))
        except asyncio.CancelledError:
            with contextlib.suppress(h2.exceptions.H2Error):
                self._http.reset_stream(stream)
            raise
        finally:
            del self._responses[stream]

    def _read(self, data: bytes) -> None:
        try:
            for event in self._http.receive_data(data):
                self._handle(event)
        except (h2.exceptions.H2Error, ValueError):
            self.close("broke the HTTP/2 protocol")
        if not self.closed and (pending := self._http.data_to_send()):
            self._transport.write(pending)

    def _handle(self, event: h2.events.Event) -> None:
        response = self._responses.get(getattr(event, "stream_id", 0)) or _Response()
        if isinstance(event, h2.events.ResponseReceived):
            headers = dict(event.headers)
            response.status = int(headers.get(b":status", b"0"))
            response.age = headers.get(b"age", b"")
        elif isinstance(event, h2.events.DataReceived):
            self._http.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            response.body += event.data
            if len(response.body) > MAX_RESPONSE:
                self.close("sent too much")
        elif isinstance(event, h2.events.StreamEnded):
            self._settle(event.stream_id, response.outcome())
        elif isinstance(event, h2.events.StreamReset):
            self._settle(event.stream_id, ConnectionError("reset the request"))
        elif isinstance(event, h2.events.ConnectionTerminated):
            self.close("closed the connection")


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
