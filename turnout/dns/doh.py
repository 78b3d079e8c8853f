"""DNS over HTTPS, on HTTP/2 or HTTP/1.1. Imported on first use, since h2 is slow to load."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Final
from urllib.parse import quote

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h11

from turnout.config.model import DnsServer
from turnout.core.addresses import show_endpoint
from turnout.dns import wire
from turnout.dns.stream_client import MAX_PIPELINED, Connection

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
