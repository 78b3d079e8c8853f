"""What SOCKS and HTTP share: an accepted connection, its buffered socket and the access rules."""

import asyncio
import hashlib
import hmac
import ipaddress
import logging
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from turnout.config.model import ProxySettings
from turnout.core.addresses import Endpoint, as_address, unpack
from turnout.core.names import normalise_name
from turnout.core.protocols import Stream
from turnout.core.tasks import readable, writable
from turnout.core.text import printable
from turnout.fastpath.interface import Access
from turnout.relay.sockets import reset_on_close
from turnout.router import streams
from turnout.router.flow import Flow
from turnout.router.router import Router

READ_SIZE = 64 * 1024

HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 2048
MAX_HANDSHAKES_PER_SOURCE = 256  # loopback is every local program, and has only the total
COMPLAINT_SECONDS = 10.0
LINGER_SECONDS = 2.0

_NUMBER = r"(?:0x[0-9a-f]*|[0-9]+)"
_ENDS_IN_NUMBER = re.compile(rf"(?:^|\.){_NUMBER}\Z")
_LEGACY_ADDRESS = re.compile(rf"{_NUMBER}(?:\.{_NUMBER}){{0,3}}")

Message = TypeVar("Message")

log = logging.getLogger(__name__)


def canonical_host(given: bytes) -> str:
    """The one spelling of an address or name that the rules see. Else raises ValueError."""
    host = given.decode()
    if address := as_address(host):
        return address
    name = normalise_name(host)
    return _legacy_address(name) or name


def socks_host(is_name: bool, host: bytes) -> str:
    return canonical_host(host) if is_name else unpack(host)


def _legacy_address(host: str) -> str | None:
    """Resolvers read `127.1` and `0x7f000001` as addresses, so the rules must too."""
    if not _ENDS_IN_NUMBER.search(host):
        return None
    if _LEGACY_ADDRESS.fullmatch(host):
        try:
            return unpack(socket.inet_aton(host))
        except OSError:
            pass
    raise ValueError("the host ends in a number but is not an address")


class Wire:
    """A socket with a read buffer, watched by the loop only while someone waits on it."""

    __slots__ = ("bytes_read", "bytes_written", "owned", "socket", "unread")

    def __init__(self, sock: socket.socket, unread: bytes = b"") -> None:
        self.socket = sock
        self.unread = unread
        self.owned = True
        self.bytes_read = len(unread)
        self.bytes_written = 0

    @property
    def stream(self) -> Stream:
        return Stream(self.socket, self.unread)

    async def read(self) -> bytes:
        """The next bytes; empty at the end of the stream."""
        if self.unread:
            data, self.unread = self.unread, b""
            return data
        await asyncio.sleep(0)  # a peer that always has more must not starve the others
        return await self._receive()

    async def fill(self) -> None:
        """Adds to `unread`. Raises EOFError at the end of the stream."""
        data = await self._receive()
        if not data:
            raise EOFError
        self.unread += data

    async def take(self, parse: Callable[[bytes], tuple[int, Message] | None]) -> Message:
        """Reads one message. `parse` bounds the buffer, by raising when it has seen too much."""
        while (parsed := parse(self.unread)) is None:
            await self.fill()
        size, message = parsed
        self.unread = self.unread[size:]
        return message

    async def peek(self) -> bytes:
        """The next byte on the socket, left there; empty at the end of the stream."""
        while True:
            try:
                return self.socket.recv(1, socket.MSG_PEEK)
            except BlockingIOError:
                await readable(self.socket.fileno())

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                size = self.socket.send(rest)
            except BlockingIOError:
                await writable(self.socket.fileno())
            else:
                self.bytes_written += size
                rest = rest[size:]

    async def drain(self) -> None:
        """Discards everything up to the end of the stream."""
        while await self.read():
            pass

    def close(self) -> None:
        if self.owned:
            self.socket.close()

    def reset_on_close(self) -> None:
        """Keeps the peer from taking a broken stream for a complete one."""
        reset_on_close(self.socket)

    async def _receive(self) -> bytes:
        while True:
            try:
                data = self.socket.recv(READ_SIZE)
            except BlockingIOError:
                await readable(self.socket.fileno())
            else:
                self.bytes_read += len(data)
                return data


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _digest(user: bytes, password: bytes) -> bytes:
    return hashlib.sha256(len(user).to_bytes(4) + user + password).digest()


class Gate:
    """Decides who may use the proxy, and limits the handshakes in progress."""

    def __init__(self) -> None:
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        self._logins: list[bytes] = []
        # Both in order of arrival.
        self._handshakes: dict[asyncio.Task[object], str] = {}
        self._by_source: dict[str, list[asyncio.Task[object]]] = {}
        self._quiet_until: dict[str, float] = {}

    def configure(self, settings: ProxySettings) -> None:
        self._networks = [ipaddress.ip_network(each, strict=False) for each in settings.allow]
        self._logins = [_digest(u.encode(), p.encode()) for u, p in settings.users.items()]

    @property
    def needs_password(self) -> bool:
        return bool(self._logins)

    @property
    def unchecked(self) -> Access:
        """Who may use the proxy with no further check, of its source or its destination."""
        return Access.NOBODY if self._logins else Access.LOOPBACK

    def admits(self, source: str) -> bool:
        if not self._networks or is_loopback(source):
            return True
        address = ipaddress.ip_address(source)
        if any(address in network for network in self._networks):
            return True
        self.complain("refused a client that is not in proxy.allow", source)
        return False

    def knows(self, user: bytes, password: bytes, source: str) -> bool:
        """Takes the same time whichever part is wrong."""
        offered = _digest(user, password)
        if sum(hmac.compare_digest(offered, login) for login in self._logins):
            return True
        self.complain("refused a wrong proxy user or password", source)
        return False

    def complain(self, event: str, detail: str) -> None:
        """Logs each `event`, which must be a fixed text, at most once in a while."""
        now = time.monotonic()
        if now >= self._quiet_until.get(event, 0.0):
            self._quiet_until[event] = now + COMPLAINT_SECONDS
            log.warning("%s (%s)", event, printable(detail))

    @contextmanager
    def handshake(self, source: str) -> Iterator[None]:
        """Cancels the current task if it stays too long, or a newer handshake needs its place.

        The oldest gives way, so that idle connections cannot lock honest clients out.
        """
        task = asyncio.current_task()
        assert task is not None
        siblings = self._by_source.get(source, [])
        if len(siblings) >= MAX_HANDSHAKES_PER_SOURCE and not is_loopback(source):
            self._evict(siblings[0])
        elif len(self._handshakes) >= MAX_HANDSHAKES:
            self._evict(next(iter(self._handshakes)))
        self._handshakes[task] = source
        self._by_source.setdefault(source, []).append(task)
        timer = task.get_loop().call_later(HANDSHAKE_SECONDS, task.cancel)
        try:
            yield
        finally:
            timer.cancel()
            self._forget(task)

    def _evict(self, task: asyncio.Task[object]) -> None:
        self.complain("too many unfinished handshakes; dropped the oldest", self._handshakes[task])
        self._forget(task)
        task.cancel()

    def _forget(self, task: asyncio.Task[object]) -> None:
        if (source := self._handshakes.pop(task, None)) is not None:
            self._by_source[source].remove(task)
            if not self._by_source[source]:
                del self._by_source[source]


class Rejected(Exception):
    """Ends the connection with a last reply."""

    def __init__(self, reply: bytes) -> None:
        super().__init__()
        self.reply = reply


@dataclass(slots=True)
class Client:
    ingress: str
    wire: Wire
    peer: Endpoint
    local: Endpoint
    router: Router
    gate: Gate

    @property
    def source(self) -> str:
        return self.peer[0]

    def flow(self, host: str, port: int) -> Flow:
        return Flow(self.ingress, "tcp", self.peer, host, port, self.local)

    async def hand_over(
        self, host: str, port: int, accepted: Callable[[Endpoint | None], bytes]
    ) -> None:
        """Gives the connection to the router, unless that raises `Refused`."""
        await streams.carry(self.router, self.flow(host, port), self.wire.stream, accepted)
        self.wire.owned = False

    async def part(self, reply: bytes) -> None:
        """Closing with bytes unread would reset the connection, and could destroy the reply."""
        with self.gate.handshake(self.source):
            await self.wire.write(reply)
            self.wire.socket.shutdown(socket.SHUT_WR)
            async with asyncio.timeout(LINGER_SECONDS):
                await self.wire.drain()
