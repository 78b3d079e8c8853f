"""The HTTP port: CONNECT, and plain requests that are each judged by their own host."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine

import h11

from turnout.core.addresses import show_endpoint
from turnout.core.protocols import Refusal, Refused
from turnout.fastpath.interface import Handover
from turnout.proxy.client import Client, Rejected, Wire
from turnout.proxy.http_messages import (
    MAX_HEAD_BYTES,
    BadRequest,
    Request,
    end_to_end,
    error_response,
    field,
    parse_request,
    upgrade_headers,
)

# A client that half-closed looks like one that left, so its server may not be silent for ever.
HALF_CLOSED_SECONDS = 600.0
KEEP_ALIVE_SECONDS = 300.0
ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
STATUSES = {Refusal.BLOCKED: 403, Refusal.OVERLOADED: 503, Refusal.TIMED_OUT: 504}

Job = Coroutine[object, object, None]


class Origin:
    """The connection to a web server on which a plain HTTP client's requests travel, as one flow.

    Busy, it belongs to the task that made it; parked, to the loop.
    """

    def __init__(self, client: Client, host: str, port: int) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._client = client
        self._flow = client.flow(host, port)
        self._flow.app_protocol = "http"
        self._wire: Wire | None = None
        self._parked = False
        self._released = False

    async def open(self) -> None:
        self._wire = Wire(*await self._client.router.open(self._flow, self))

    @property
    def wire(self) -> Wire:
        assert self._wire is not None
        return self._wire

    @property
    def sent(self) -> int:
        return self._wire.bytes_written if self._wire else 0

    @property
    def received(self) -> int:
        return self._wire.bytes_read if self._wire else 0

    def close(self) -> None:
        """The router ends the flow, and with it any response under way."""
        if self._parked:
            self.release()
        elif not self._released:
            self._client.wire.reset_on_close()
            self._task.cancel()

    def park(self) -> None:
        """Waits for the next request. A server that hangs up or speaks meanwhile is let go."""
        self._parked = True
        self._task.get_loop().add_reader(self.wire.socket.fileno(), self.release)

    def resume(self, host: str, port: int) -> bool:
        """Takes the connection up again, if it leads there and still looks alive."""
        if not self._parked or (host, port) != (self._flow.host, self._flow.port):
            return False
        self._unpark()
        try:
            self.wire.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def release(self) -> None:
        self._unpark()
        if self._wire is not None and not self._released:
            self._released = True
            self._wire.close()
            self._client.router.finish(self._flow)

    def _unpark(self) -> None:
        if self._parked:
            self._parked = False
            self._task.get_loop().remove_reader(self.wire.socket.fileno())


class OriginFailed(Exception):
    """The server's response is missing, cut short or malformed."""


class Exchange:
    """One request and its response, streamed in both directions at once."""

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


async def serve_http(client: Client) -> None:
    session = _Session(client)
    try:
        await session.run()
    except BadRequest as error:
        client.gate.complain("refused a request on the HTTP port", f"{client.source}: {error}")
        raise Rejected(error_response(error.status, str(error))) from None
    finally:
        session.drop_origin()


async def resume_http(client: Client, handover: Handover, refused: Refused | None) -> None:
    """Carries on with a CONNECT that the relay has read."""
    request, reply = handover.request, b"" if handover.answered else ESTABLISHED
    assert request is not None
    if client.gate.needs_password and not handover.answered:  # since it connected
        raise Rejected(error_response(407, "A valid password is required."))
    if refused is None:
        try:
            await client.hand_over(request.host, request.port, lambda _: reply)
            return
        except Refused as later:
            refused = later
    if not handover.answered:
        raise Rejected(error_response(STATUSES.get(refused.refusal, 502), str(refused)))
    client.wire.reset_on_close()


class _Session:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._origin: Origin | None = None

    async def run(self) -> None:
        client = self._client
        while True:
            with client.gate.handshake(client.source):
                request = await client.wire.take(parse_request)
            self._authorise(request)
            try:
                if request.head.method == b"CONNECT":
                    self.drop_origin()
                    await client.hand_over(request.host, request.port, lambda _: ESTABLISHED)
                    return
                if request.forwards_left == 0:
                    # A TRACE is not echoed, since its fields may hold secrets.
                    status = 200 if request.head.method == b"OPTIONS" else 501
                    await self._answer(request, status, "Max-Forwards ends the request here.")
                else:
                    await self._forward(request)
            except Refused as refused:
                await self._answer(request, STATUSES.get(refused.refusal, 502), str(refused))
            await asyncio.sleep(0)  # a long pipeline must not starve other clients
            if not client.wire.unread:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await client.wire.fill()

    def drop_origin(self) -> None:
        if self._origin is not None:
            self._origin.release()
            self._origin = None

    def _authorise(self, request: Request) -> None:
        """Every request meets the settings of the moment, however old its connection."""
        gate, source = self._client.gate, self._client.source
        if not gate.admits(source):
            raise Rejected(error_response(403, "Your address is not in proxy.allow.", request))
        if gate.needs_password:
            credentials = request.credentials
            if credentials is None or not gate.knows(*credentials, source):
                raise Rejected(error_response(407, "A valid password is required.", request))

    async def _answer(self, request: Request, status: int, reason: str) -> None:
        # Whatever follows a CONNECT or an unread body is not a request.
        if request.head.method == b"CONNECT" or request.has_body or not request.keep_alive:
            raise Rejected(error_response(status, reason, request))
        await self._client.wire.write(error_response(status, reason, request, close=False))

    async def _connect(self, request: Request) -> tuple[Origin, bool]:
        """A connection to the request's host, and whether it has been used before."""
        # An idempotent request must survive a stale connection, and a body cannot be sent twice.
        needs_fresh = request.idempotent and request.has_body
        if self._origin and not needs_fresh and self._origin.resume(request.host, request.port):
            return self._origin, True
        self.drop_origin()
        self._origin = Origin(self._client, request.host, request.port)
        await self._origin.open()
        return self._origin, False

    async def _forward(self, request: Request) -> None:
        origin, reused = await self._connect(request)
        received = origin.received
        exchange = Exchange(request, self._client.wire, origin.wire)
        try:
            await exchange.run()
        except (OriginFailed, BadRequest) as error:
            self.drop_origin()
            if exchange.answered:
                self._client.wire.reset_on_close()
                raise ConnectionAbortedError from error
            if isinstance(error, BadRequest):
                raise
            if reused and request.idempotent and origin.received == received:
                await self._forward(request)
            else:
                server = show_endpoint(request.host, request.port)
                await self._answer(request, 502, f"{server} failed: {error}.")
            return
        if not exchange.client_reusable:
            raise Rejected(b"")
        if exchange.origin_reusable:
            origin.park()
        else:
            self.drop_origin()
