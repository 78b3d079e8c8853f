"""The control API's HTTP/1.1 server, and who may use each of its listeners.

A web framework would cost a quarter of the daemon's memory.
"""

import asyncio
import contextlib
import hmac
import logging
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from types import MappingProxyType
from typing import NamedTuple, Protocol
from urllib.parse import parse_qsl, unquote

import h11
import msgspec

from turnout.control import transport
from turnout.control.messages import Problem
from turnout.control.routes import Document, Streamed, body_limit
from turnout.core.errors import Failure

log = logging.getLogger(__name__)

Headers = Mapping[str, str]  # names in lower case; the values of a repeated one joined by commas

MAX_CONNECTIONS_PER_USER = 256
MAX_UNREAD_BYTES = 32 << 20  # of replies to one user; beyond it, only short reports are given
PEER_SECONDS = 60.0  # to send a request, or to take its reply
SHUTDOWN_SECONDS = 1.0
_READ_BYTES = 65_536


class Denied(Failure):
    """A refusal made after the request was read."""


def user_at(connection: socket.socket) -> int | None:
    """The user at the other end. None for TCP outside Linux, where the kernel is not asked."""
    try:
        if connection.family != socket.AF_INET:
            return transport.peer_uid(connection)
        if sys.platform != "linux":
            return None
        from turnout.apps.owners.sockets_linux import peer_user

        user = peer_user(connection)
    except OSError as error:
        raise Denied(f"cannot tell which user is connecting: {error.strerror}") from None
    if user is None:
        raise Denied("cannot tell which user is connecting: the kernel knows no such socket")
    return user


class Admission(Protocol):
    def caller(self, connection: socket.socket) -> Hashable:
        """Whose share of connections this one uses. An OSError closes it."""

    def refusal(self, connection: socket.socket, headers: Headers) -> str | None:
        """Why a request is turned away, if it is. Asked before its body is kept."""


class ByUser:
    """For a Unix socket, whose peer the kernel names."""

    def __init__(self, users: Callable[[], Collection[str]]) -> None:
        self._users = users

    def caller(self, connection: socket.socket) -> int:
        return transport.peer_uid(connection)

    def refusal(self, connection: socket.socket, headers: Headers) -> str | None:
        if transport.may_control(self.caller(connection), self._users()):
            return None
        return "permission denied; only the daemon's owner, root and control.users may use it"


class ByToken:
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def caller(self, connection: socket.socket) -> Hashable:
        return str(connection.getpeername()[0])

    def refusal(self, connection: socket.socket, headers: Headers) -> str | None:
        if hmac.compare_digest(headers.get("authorization", "").encode(), self._expected):
            return None
        return "permission denied; the request lacks the token from the daemon's state folder"


class Request(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    body: bytes
    connection: socket.socket
    headers: Headers = MappingProxyType({})


class Reply(NamedTuple):
    status: int
    message: object  # a Document, an EventStream, or else what is sent as JSON
    headers: Mapping[str, str] = MappingProxyType({})  # besides the type and the length


@dataclass(slots=True)
class _Usage:
    connections: int = 0
    unread_bytes: int = 0


Handler = Callable[[Request], Awaitable[Reply]]
Accept = Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]


class Acceptor(Protocol):
    def close(self) -> None: ...


async def _plain(listener: socket.socket, accept: Accept) -> Acceptor:
    return await asyncio.start_server(accept, sock=listener)


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket,
    admission: Admission,
    handle: Handler,
    start: Callable[[socket.socket, Accept], Awaitable[Acceptor]] = _plain,
) -> AsyncIterator[None]:
    """`admission` is asked at each request. `handle` must not raise."""
    peers: dict[asyncio.Task[None], _Peer] = {}
    by_user: dict[Hashable, _Usage] = {}

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            user = admission.caller(writer.get_extra_info("socket"))
        except OSError:
            writer.close()
            return
        usage = by_user.setdefault(user, _Usage())
        if usage.connections >= MAX_CONNECTIONS_PER_USER:
            log.warning(
                "user %s has %d API connections, and is refused more", user, usage.connections
            )
            writer.close()
            return

        def forget(task: asyncio.Task[None]) -> None:
            del peers[task]
            usage.connections -= 1
            if not usage.connections:
                del by_user[user]
            if writer.get_extra_info("sslcontext"):
                writer.close()  # the last reply may still wait below TLS
            else:
                writer.transport.abort()

        peer = _Peer(reader, writer, admission, usage)
        task = asyncio.create_task(peer.serve(handle))
        peers[task] = peer
        usage.connections += 1
        task.add_done_callback(forget)

    server = await start(listener, accept)
    try:
        yield
    finally:
        server.close()
        if busy := [task for task, peer in peers.items() if peer.is_busy]:
            await asyncio.wait(busy, timeout=SHUTDOWN_SECONDS)
        for task in peers:
            task.cancel()
        await asyncio.gather(*peers, return_exceptions=True)


def _headers_of(head: h11.Request) -> Headers:
    """With `:method` and `:path` as in HTTP/2. No client can send a name with a colon."""
    path = unquote(head.target.decode().partition("?")[0])
    values = {":method": [head.method.decode()], ":path": [path]}
    for name, value in head.headers:
        values.setdefault(name.decode(), []).append(value.decode("latin-1"))
    return {name: ", ".join(each) for name, each in values.items()}


class _Peer:
    """A request that has arrived whole is carried out, even if its client leaves."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        admission: Admission,
        usage: _Usage,
    ) -> None:
        self._usage = usage
        self._reader, self._writer, self._admission = reader, writer, admission
        self._socket = writer.get_extra_info("socket")
        self._http = h11.Connection(h11.SERVER)
        self.is_busy = False
        # So that a drained reply has left. TLS pauses at its limit, not above it.
        writer.transport.set_write_buffer_limits(1 if writer.get_extra_info("sslcontext") else 0)

    async def serve(self, handle: Handler) -> None:
        with contextlib.suppress(OSError):  # the client left, or was too slow
            try:
                while await self._exchange(handle):
                    self._http.start_next_cycle()
            except h11.RemoteProtocolError as error:
                # Its text may quote the request, and so a secret.
                await self._send(Reply(error.error_status_hint, Problem("not an HTTP request")))

    async def _exchange(self, handle: Handler) -> bool:
        """Whether another may follow."""
        async with asyncio.timeout(PEER_SECONDS):
            head = await self._next_event()
            if not isinstance(head, h11.Request):
                return False
            headers = _headers_of(head)
            refusal = self._admission.refusal(self._socket, headers)
            limit = body_limit(headers[":path"])
            body = await self._read_body(limit if refusal is None else 0)
        self.is_busy = True
        if refusal is not None:
            reply = Reply(403, Problem(refusal))
        elif body is None:
            reply = Reply(413, Problem(f"the request is larger than {limit} bytes"))
        else:
            query = head.target.decode().partition("?")[2]
            fields = dict(parse_qsl(query, keep_blank_values=True))
            method, path = headers[":method"], headers[":path"]
            reply = await handle(Request(method, path, fields, body, self._socket, headers))
        if isinstance(reply.message, Streamed):
            self.is_busy = False  # a shutdown does not wait for it
            await self._stream(reply, reply.message, headers)
            return False
        await self._send(reply, head.method)
        self.is_busy = False
        return self._http.our_state is h11.DONE and self._http.their_state is h11.DONE

    async def _read_body(self, limit: int) -> bytes | None:
        """None if it is too long. It is still read, or its sender would never see the reply."""
        if self._http.they_are_waiting_for_100_continue:
            self._write(h11.InformationalResponse(status_code=100, headers=[]))
        body, size = bytearray(), 0
        while isinstance(event := await self._next_event(), h11.Data):
            if (size := size + len(event.data)) <= limit:
                body += event.data
        return bytes(body) if size <= limit else None

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._reader.read(_READ_BYTES))
        return event

    async def _send(self, reply: Reply, method: bytes = b"") -> None:
        if isinstance(reply.message, Document):
            media_type, body = reply.message
        else:
            media_type, body = "application/json", msgspec.json.encode(reply.message)
        is_behind = self._usage.unread_bytes > MAX_UNREAD_BYTES
        if is_behind and method == b"GET" and len(body) > _READ_BYTES:
            problem = f"over {MAX_UNREAD_BYTES} bytes of your earlier replies are still unread"
            await self._send(Reply(503, Problem(problem)))
            return
        headers = [("Content-Type", media_type), ("Content-Length", str(len(body)))]
        headers += reply.headers.items()
        reason = HTTPStatus(reply.status).phrase
        with contextlib.suppress(h11.LocalProtocolError):  # a broken HEAD request takes no body
            self._write(h11.Response(status_code=reply.status, reason=reason, headers=headers))
            if method != b"HEAD":
                self._write(h11.Data(body))
            self._write(h11.EndOfMessage())
        self._usage.unread_bytes += len(body)
        try:
            async with asyncio.timeout(PEER_SECONDS):
                await self._writer.drain()
        finally:
            self._usage.unread_bytes -= len(body)

    async def _stream(self, reply: Reply, stream: Streamed, asked_with: Headers) -> None:
        fields = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", **reply.headers}
        headers = [*fields.items(), ("Connection", "close")]
        self._write(h11.Response(status_code=reply.status, reason="OK", headers=headers))
        try:
            async with contextlib.aclosing(stream.pieces) as pieces:
                async for piece in pieces:
                    if self._admission.refusal(self._socket, asked_with) is not None:
                        break
                    self._write(h11.Data(piece))
                    async with asyncio.timeout(PEER_SECONDS):
                        await self._writer.drain()
        finally:
            with contextlib.suppress(OSError):
                self._write(h11.EndOfMessage())

    def _write(self, event: h11.Event) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(self._http.send(event) or b"")
