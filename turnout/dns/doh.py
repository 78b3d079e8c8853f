"""DNS over HTTPS, on HTTP/2 or HTTP/1.1."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Final
from urllib.parse import quote

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import httptools

from turnout.config.model import DnsServer
from turnout.core.addresses import show_endpoint
from turnout.dns import wire
from turnout.dns.connection import MAX_PIPELINED, Connection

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
        self._start = f"POST {_path(server)} HTTP/1.1\r\nhost: {_authority(server)}\r\n"
        self._parser = httptools.HttpResponseParser(self)
        self._turn = asyncio.Lock()
        self._response = _Response()
        self._received = 0
        self._has_length = False

    @property
    def capacity(self) -> int:
        return 1

    async def ask(self, query: bytes) -> bytes:
        head = self._start + "".join(f"{key}: {value}\r\n" for key, value in _headers(query))
        async with self._turn:
            self._response, self._received, self._has_length = _Response(), 0, False
            try:
                reply = await self._request(0, f"{head}\r\n".encode() + query)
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
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close("does not speak HTTP")

    def connection_lost(self, exc: Exception | None) -> None:
        if self._response.status and not self._has_length:
            self._settle(0, self._response.outcome())
        super().connection_lost(exc)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")
        if name.lower() == b"age":
            self._response.age = value

    def on_headers_complete(self) -> None:
        self._response.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._response.body += body

    def on_message_complete(self) -> None:
        if self._response.status >= 200:
            self._settle(0, self._response.outcome())
            if not self._parser.should_keep_alive():
                self.close()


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
