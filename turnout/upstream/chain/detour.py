"""The SOCKS port on loopback by which an engine's child reaches a chained node's server.

The child never learns where the server is. It dials a random private address that stands for it,
so it has no name to resolve and nothing to send a packet to. That alias is a secret too: datagrams
carry no login, and only those that name it are passed on.
"""

import asyncio
import hmac
import ipaddress
import secrets
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Final

from turnout.core.protocols import Refusal, Refused
from turnout.core.tasks import readable, supervise
from turnout.engines.common import LOOPBACK, Detour
from turnout.relay.interface import Relay
from turnout.upstream import socks
from turnout.upstream.chain.front import Front, FrontLink
from turnout.upstream.handshake import Conversation, conversation
from turnout.upstream.sockets import SocketAddress, SocketLink, open_socket

MAX_STRANGERS: Final = 256  # connections that have not logged in; the oldest gives way

_PASSWORD: Final = 2


class DetourPort:
    """One node's port. `on_refused` is called when the front does not carry something."""

    def __init__(
        self,
        front: Front,
        hosts: Iterable[str],
        mark: int | None,
        relay: Callable[[], Relay],
        on_refused: Callable[[], None],
    ) -> None:
        self._front, self._mark, self._relay, self._on_refused = front, mark, relay, on_refused
        self.aliases = {host: _new_alias() for host in hosts}
        self._hosts = {alias: host for host, alias in self.aliases.items()}
        self._listener = _bound(socket.SOCK_STREAM, mark)
        self._listener.listen(socket.SOMAXCONN)
        port = self._listener.getsockname()[1]
        self.detour = Detour(port, secrets.token_hex(8), secrets.token_hex(16))
        self._clients: set[asyncio.Task[None]] = set()
        self._strangers: dict[asyncio.Task[None], None] = {}
        self._acceptor = supervise("serve a chained node", self._accept)
        self._acceptor.add_done_callback(lambda _: self._listener.close())

    def close(self) -> list[asyncio.Task[None]]:
        """Returns the cancelled tasks, to be awaited. Joined connections go on."""
        tasks = [self._acceptor, *self._clients]
        for task in tasks:
            task.cancel()
        return tasks

    async def _accept(self) -> None:
        while True:
            await readable(self._listener.fileno())
            with suppress(BlockingIOError, ConnectionError):
                sock, _ = self._listener.accept()
                sock.setblocking(False)
                if len(self._strangers) >= MAX_STRANGERS:
                    next(iter(self._strangers)).cancel()
                task = asyncio.create_task(self._serve(sock))
                self._clients.add(task)
                self._strangers[task] = None
                task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._clients.discard(task)
        self._strangers.pop(task, None)

    async def _serve(self, sock: socket.socket) -> None:
        with suppress(Refused, OSError):
            async with conversation(sock) as talk:
                await self._log_in(talk)
                _, command = await talk.take(2)
                alias, port = await socks.read_endpoint(talk)
                if command == socks.CONNECT and alias in self._hosts:
                    await self._join(talk, self._hosts[alias], port)
                    return
            with sock:
                if command == socks.UDP_ASSOCIATE:
                    await self._associate(talk)

    async def _log_in(self, talk: Conversation) -> None:
        version, count = await talk.take(2)
        if version != 5 or _PASSWORD not in await talk.take(count):
            raise Refused(Refusal.BLOCKED, "no login")
        await talk.send(bytes([5, _PASSWORD]))
        user = await talk.take((await talk.take(2))[1])
        password = await talk.take((await talk.take(1))[0])
        expected = f"{self.detour.user}:{self.detour.password}".encode()
        if not hmac.compare_digest(b"%s:%s" % (user, password), expected):
            raise Refused(Refusal.BLOCKED, "a wrong login")
        if task := asyncio.current_task():
            self._strangers.pop(task, None)
        await talk.send(b"\x01\x00")

    async def _join(self, talk: Conversation, host: str, port: int) -> None:
        try:
            stream = await self._front.connect(host, port)
        except Refused:
            self._on_refused()
            raise
        early, reply = talk.stream().unread, _granted(0) + stream.unread
        self._relay().join(talk.socket, stream.socket, early, reply, lambda: None)

    async def _associate(self, talk: Conversation) -> None:
        sock = _bound(socket.SOCK_DGRAM, self._mark)
        with closing(_Association(sock, self._front, self._hosts, self._on_refused)):
            await talk.send(_granted(sock.getsockname()[1]))
            await talk.take(1)  # until the child hangs up


class _Association(SocketLink):
    """Serves the first sender that knows an alias."""

    def __init__(
        self,
        sock: socket.socket,
        front: Front,
        hosts: Mapping[str, str],
        on_refused: Callable[[], None],
    ) -> None:
        super().__init__(sock, self._forward)
        self._client: SocketAddress | None = None
        self._links = {
            alias: FrontLink(front, host, partial(self._reply, alias), on_refused)
            for alias, host in hosts.items()
        }

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        super().close()

    def _received(self, datagram: bytes, sender: SocketAddress) -> None:
        parts = socks.decode_datagram(datagram)
        if parts and parts[1] in self._links and self._client in (None, sender):
            self._client = sender
            self._on_datagram(*parts)

    def _forward(self, payload: bytes, alias: str, port: int) -> None:
        self._links[alias].send(payload, port)

    def _reply(self, alias: str, payload: bytes, port: int) -> None:
        if self._client:
            with suppress(OSError):  # a full buffer drops it, as a network would
                self._socket.sendto(socks.encode_datagram(payload, alias, port), self._client)


def _new_alias() -> str:
    """No byte is zero, so every program spells it alike."""
    random = bytes(1 + secrets.randbelow(255) for _ in range(15))
    return str(ipaddress.IPv6Address(b"\xfd" + random))


def _bound(kind: int, mark: int | None) -> socket.socket:
    sock = open_socket(socket.AF_INET, kind, mark)
    try:
        sock.bind((LOOPBACK, 0))
    except OSError:
        sock.close()
        raise
    return sock


def _granted(port: int) -> bytes:
    return b"\x05\x00\x00" + socks.encode_endpoint(LOOPBACK, port)
