"""The HTTP port: CONNECT, and plain requests that are each judged by their own host."""

import asyncio

from turnout.core.addresses import show_endpoint
from turnout.core.protocols import Refusal, Refused
from turnout.proxy.client import Client, Rejected
from turnout.proxy.http_exchange import Exchange, OriginFailed
from turnout.proxy.http_messages import BadRequest, Request, error_response, parse_request
from turnout.proxy.http_origin import Origin

KEEP_ALIVE_SECONDS = 300.0
ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
STATUSES = {Refusal.BLOCKED: 403, Refusal.OVERLOADED: 503, Refusal.TIMED_OUT: 504}


async def serve_http(client: Client) -> None:
    session = _Session(client)
    try:
        await session.run()
    except BadRequest as error:
        client.gate.complain("refused a request on the HTTP port", f"{client.source}: {error}")
        raise Rejected(error_response(error.status, str(error))) from None
    finally:
        session.drop_origin()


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
