"""One request and its response, streamed in both directions at once."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine

import h11

from turnout.proxy.http_messages import (
    MAX_HEAD_BYTES,
    BadRequest,
    Request,
    end_to_end,
    field,
    upgrade_headers,
)
from turnout.proxy.wire import Wire

# A client that half-closed looks like one that left, so its server may not be silent for ever.
HALF_CLOSED_SECONDS = 600.0

Job = Coroutine[object, object, None]


class OriginFailed(Exception):
    """The server's response is missing, cut short or malformed."""


class Exchange:
    def __init__(self, request: Request, client: Wire, origin: Wire) -> None:
        self._request = request
        self._client, self._client_http = client, request.parser
        self._origin, self._origin_http = origin, h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        self._uploaded = False
        self._response: h11.Response | None = None
        self.answered = False  # the client has the head of a final response

    @property
    def client_reusable(self) -> bool:
        return self._client_http.our_state is self._client_http.their_state is h11.DONE

    @property
    def origin_reusable(self) -> bool:
        http = self._origin_http
        return self._uploaded and http.their_state is h11.DONE and not http.trailing_data[0]

    async def run(self) -> None:
        await _side_by_side(self._download(), self._upload())
        if self._origin_http.their_state is h11.SWITCHED_PROTOCOL:
            self._origin.unread = self._origin_http.trailing_data[0]
            await _side_by_side(
                _copy(self._origin, self._client), _copy(self._client, self._origin), both=True
            )

    async def _upload(self) -> None:
        event: h11.Event = self._request.for_origin()
        while await self._send_to_origin(event):
            if isinstance(event, h11.EndOfMessage):
                self._uploaded = True
                await self._watch_client()
                return
            event = await self._next_of_request()

    async def _send_to_origin(self, event: h11.Event) -> bool:
        try:
            await self._origin.write(self._origin_http.send(event) or b"")
        except OSError:
            return False  # the server stopped reading, and its response may say why
        return True

    async def _next_of_request(self) -> h11.Data | h11.EndOfMessage:
        if self._client_http.their_state is not h11.SEND_BODY:
            return h11.EndOfMessage()  # the second try of a request with no body
        try:
            event = await _next_event(self._client_http, self._client)
        except h11.RemoteProtocolError:
            raise BadRequest("The request's body is malformed or cut short.") from None
        if isinstance(event, h11.Data):
            return event
        assert isinstance(event, h11.EndOfMessage)
        self._client.unread = self._client_http.trailing_data[0] + self._client.unread
        return h11.EndOfMessage(headers=end_to_end(event, self._request.head))

    async def _watch_client(self) -> None:
        if self._client.unread or await self._client.peek():
            return
        seen = -1
        while seen != self._origin.bytes_read:
            seen = self._origin.bytes_read
            await asyncio.sleep(HALF_CLOSED_SECONDS)
        raise TimeoutError

    async def _download(self) -> None:
        while True:
            event = await self._next_of_response()
            if isinstance(event, h11.InformationalResponse) and self._request.legacy:
                continue
            await self._client.write(self._client_http.send(self._for_client(event)) or b"")
            if self._client_http.our_state not in (h11.SEND_RESPONSE, h11.SEND_BODY):
                return

    async def _next_of_response(self) -> h11.Event:
        try:
            return await _next_event(self._origin_http, self._origin)
        except OSError as error:
            raise OriginFailed(f"the connection broke ({error.strerror})") from None
        except h11.RemoteProtocolError:
            raise OriginFailed("it sent no valid HTTP response") from None

    def _for_client(self, event: h11.Event) -> h11.Event:
        if isinstance(event, h11.EndOfMessage):
            trailers = [] if self._request.legacy else end_to_end(event, self._response)
            return h11.EndOfMessage(headers=trailers)
        if not isinstance(event, h11.Response | h11.InformationalResponse):
            return event
        headers = end_to_end(event)
        if event.status_code == 101:
            self.answered = True
            headers += upgrade_headers(event)
        elif isinstance(event, h11.Response):
            _check_fit_to_forward(event)
            self.answered, self._response = True, event
            if not self._request.keep_alive or self._client_http.their_state is h11.SEND_BODY:
                headers.append((b"Connection", b"close"))
        return type(event)(status_code=event.status_code, reason=event.reason, headers=headers)


def _check_fit_to_forward(response: h11.Response) -> None:
    if response.http_version == b"1.0" and field(response, b"transfer-encoding"):
        raise OriginFailed("it sent Transfer-Encoding in HTTP/1.0")  # RFC 9112, 6.1
    if response.status_code == 407:  # the client would take it for a verdict on our password
        raise OriginFailed("it asked for a proxy's password")


async def _next_event(http: h11.Connection, wire: Wire) -> h11.Event:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await wire.read())
    assert isinstance(event, h11.Event)
    return event


async def _copy(source: Wire, sink: Wire) -> None:
    while data := await source.read():
        await sink.write(data)
    with contextlib.suppress(OSError):
        sink.socket.shutdown(socket.SHUT_WR)


async def _side_by_side(main: Job, side: Job, *, both: bool = False) -> None:
    """Starts `side`, then `main`, and runs until `main` ends, or `both` do, or either fails."""
    side_task, main_task = tasks = asyncio.create_task(side), asyncio.create_task(main)
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not main_task.done():
            side_task.result()
        await main_task
        if both:
            await side_task
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
