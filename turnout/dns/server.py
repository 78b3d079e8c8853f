"""The DNS listener: UDP and TCP on one port."""

import asyncio
import contextlib
import errno
import logging
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, Final, Protocol

from turnout.core.addresses import Endpoint, as_address, family_of, pack, show_endpoint
from turnout.core.errors import Failure
from turnout.core.log_throttle import LogThrottle
from turnout.core.quota import Quota
from turnout.dns import wire
from turnout.dns.cache import now
from turnout.dns.resolver import NameResolver

HAS_ANCILLARY = hasattr(socket.socket, "recvmsg")

_READS_PER_TURN = 64
_ANCILLARY_SIZE = 64

Ancillary = list[tuple[int, int, bytes]]
Received = tuple[bytes, Ancillary, Any]  # a message, its destination and its sender

MAX_UDP_QUERIES: Final = 4096
MAX_CONNECTIONS: Final = 256
MAX_PIPELINED: Final = 32
IDLE_SECONDS: Final = 10.0
RECEIVE_BUFFER: Final = 1 << 20
MAX_QUERY_SIZE: Final = wire.MAX_UDP_SIZE
MAX_UNSENT: Final = 128 << 10  # for each connection, here and again in the kernel

# Takes over a connection that is not DNS, with its peer and the bytes read off it.
TakeOther = Callable[[socket.socket, Endpoint, bytes], None]

_PORT_ATTEMPTS = 20
_HEADER_SIZE = 12
# Python names this option only from 3.12 on.
_IP_PKTINFO: Final[int] = getattr(socket, "IP_PKTINFO", 26 if sys.platform == "darwin" else 8)

_log = logging.getLogger(__name__)


class Reader(Protocol):
    def read(self) -> list[Received]:
        """One turn's queries, less those that it has answered itself."""

    def admit(self, source: str) -> None:
        """Notes that `source` has just been found to be allowed."""

    def forget_senders(self) -> None: ...


class PortableReader:
    """Answers nothing itself, so it has no senders to remember."""

    def __init__(self, udp: socket.socket) -> None:
        self._udp = udp

    def read(self) -> list[Received]:
        received = []
        for _ in range(_READS_PER_TURN):
            try:
                received.append(self._receive())
            except OSError:
                break
        return received

    def _receive(self) -> Received:
        if sys.platform != "win32" and HAS_ANCILLARY:
            message, ancillary, _, peer = self._udp.recvmsg(wire.MAX_UDP_SIZE, _ANCILLARY_SIZE)
            return message, ancillary, peer
        message, peer = self._udp.recvfrom(wire.MAX_UDP_SIZE)
        return message, [], peer

    def admit(self, source: str) -> None:
        pass

    def forget_senders(self) -> None:
        pass


class NativeReader:
    """Sends the ready replies. A sender is checked again each second, as addresses come and go."""

    def __init__(self, udp: socket.socket, resolver: NameResolver) -> None:
        from turnout.dns.batch_linux import BatchReader

        self._resolver = resolver
        self._batches = BatchReader(udp.fileno(), resolver.ready.replies)
        self._second = 0

    def read(self) -> list[Received]:
        self._resolver.check_ready()
        self._second = int(time.monotonic())
        return self._batches.serve(now(), self._second)

    def admit(self, source: str) -> None:
        self._batches.admit(pack(source), self._second)

    def forget_senders(self) -> None:
        self._batches.forget_senders()


def make_reader(udp: socket.socket, resolver: NameResolver) -> Reader:
    if sys.platform == "linux" and HAS_ANCILLARY:
        try:
            return NativeReader(udp, resolver)
        except ModuleNotFoundError:
            logging.getLogger(__name__).warning(
                "the native DNS reader was not built; using a slower one"
            )
    return PortableReader(udp)


class DnsListener:
    _server: asyncio.Server

    def __init__(
        self, resolver: NameResolver, udp: socket.socket, allowed: Callable[[str], bool]
    ) -> None:
        self.port: int = udp.getsockname()[1]
        self._resolver = resolver
        self._udp = udp
        self._reader = make_reader(udp, resolver)
        self._allowed = allowed
        self.take_other: TakeOther | None = None
        self._queries: set[asyncio.Task[None]] = set()
        self._connections: dict[asyncio.Task[None], str] = {}  # with each one's source
        self._query_quota, self._connection_quota = Quota(MAX_UDP_QUERIES), Quota(MAX_CONNECTIONS)
        self._log_throttle = LogThrottle(_log)

    async def start(self, tcp: socket.socket) -> None:
        self._server = await asyncio.start_server(self._accept, sock=tcp, limit=MAX_QUERY_SIZE)
        asyncio.get_running_loop().add_reader(self._udp.fileno(), self._read_datagrams)

    async def close(self) -> None:
        if self._udp.fileno() < 0:
            return
        asyncio.get_running_loop().remove_reader(self._udp.fileno())
        self._server.close()
        self._udp.close()
        await asyncio.sleep(0)  # a task that never started would not close its connection
        tasks = self._queries.union(self._connections)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def forget_senders(self) -> None:
        """Call it when `allowed` changes its mind."""
        self._reader.forget_senders()
        for task, source in self._connections.items():
            if not self._allowed(source):
                # Later, since a task that never started would not close its connection.
                task.get_loop().call_soon(task.cancel)

    def _admits(self, asker: Endpoint) -> bool:
        if self._allowed(asker[0]):
            return True
        self._log_throttle.report("stranger", f"refused DNS from {asker[0]}: not in dns.allow")
        return False

    def _read_datagrams(self) -> None:
        for message, ancillary, peer in self._reader.read():
            asker = _endpoint(peer)
            if not self._admits(asker):
                self._turn_away(message, wire.REFUSED, ancillary, peer)
            elif not self._query_quota.has_room(asker[0]):
                self._log_throttle.report(
                    "queries", f"too many DNS queries from {asker[0]} at once"
                )
                self._turn_away(message, wire.SERVFAIL, ancillary, peer)
            else:
                self._reader.admit(asker[0])
                answering = self._answer_datagram(message, asker, ancillary, peer)
                self._query_quota.hold(asker[0], _spawn(self._queries, answering))

    def _turn_away(self, message: bytes, rcode: int, ancillary: Ancillary, peer: Any) -> None:
        if query := wire.read_query(message):
            self._send(wire.empty_reply(query, rcode), ancillary, peer)

    async def _answer_datagram(
        self, message: bytes, asker: Endpoint, ancillary: Ancillary, peer: Any
    ) -> None:
        if reply := await self._resolver.answer(message, asker, "udp"):
            self._send(reply, ancillary, peer)

    def _send(self, reply: bytes, ancillary: Ancillary, peer: Any) -> None:
        with contextlib.suppress(OSError):  # the client asks again
            if sys.platform != "win32" and HAS_ANCILLARY:
                self._udp.sendmsg([reply], [_as_source(*item) for item in ancillary], 0, peer)
            else:
                self._udp.sendto(reply, peer)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("peername")
        if not peer or not self._admits(asker := _endpoint(peer)):
            writer.transport.abort()
        elif not self._connection_quota.has_room(asker[0]):
            self._log_throttle.report("connections", f"too many DNS connections from {asker[0]}")
            writer.transport.abort()
        else:
            serving = serve_stream(self._resolver, reader, writer, asker, self.take_other)
            task = asyncio.create_task(serving)
            self._connections[task] = asker[0]
            task.add_done_callback(self._connections.pop)
            self._connection_quota.hold(asker[0], task)


async def serve_stream(
    resolver: NameResolver,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    asker: Endpoint,
    take_other: TakeOther | None = None,
) -> None:
    """Answers one TCP client's queries, in the order they finish, and closes its connection."""
    answers: set[asyncio.Task[None]] = set()

    async def answer(message: bytes) -> None:
        reply = await resolver.answer(message, asker, "tcp")
        if not reply or writer.is_closing():
            return
        if writer.transport.get_write_buffer_size() > MAX_UNSENT:
            writer.transport.abort()
        else:
            writer.write(len(reply).to_bytes(2) + reply)

    try:
        with contextlib.suppress(asyncio.IncompleteReadError, TimeoutError):
            while True:
                if len(answers) >= MAX_PIPELINED:
                    await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
                async with asyncio.timeout(IDLE_SECONDS):
                    await writer.drain()
                    head = await reader.readexactly(2)
                    length = int.from_bytes(head)
                    if length <= MAX_QUERY_SIZE:
                        head += await reader.readexactly(min(length, _HEADER_SIZE))
                    if take_other and not _is_query_header(head[2:]):
                        writer.transport.pause_reading()  # type: ignore[attr-defined]
                        reader.feed_eof()
                        take_other(_socket_of(writer), asker, head + await reader.read())
                        return
                    if length > MAX_QUERY_SIZE:
                        break
                    take_other = None  # only the first bytes tell
                    rest = await reader.readexactly(length + 2 - len(head))
                    _spawn(answers, answer(head[2:] + rest))
        async with asyncio.timeout(IDLE_SECONDS):
            await asyncio.gather(*answers)
            writer.close()
            await writer.wait_closed()
    except OSError:
        pass  # the client left, or stopped reading
    finally:
        for task in answers:
            task.cancel()
        writer.transport.abort()


def _is_query_header(header: bytes) -> bool:
    """Whether it counts one question at most, and few records, as the firewall asks of UDP."""
    return len(header) == _HEADER_SIZE and header[5] <= 1 and not any(header[4::2])


def _socket_of(writer: asyncio.StreamWriter) -> socket.socket:
    """A copy that outlasts the stream."""
    return socket.socket(fileno=socket.dup(writer.get_extra_info("socket").fileno()))


async def serve_dns(
    resolver: NameResolver, address: str, port: int, allowed: Callable[[str], bool]
) -> DnsListener:
    """Port 0 picks a free one. Raises `Failure` if the address cannot be bound."""
    try:
        udp, tcp = _bind_both(address, port)
    except OSError as error:
        place = show_endpoint(address, port)
        raise Failure(f"cannot listen for DNS on {place}: {error.strerror}") from error
    listener = DnsListener(resolver, udp, allowed)
    await listener.start(tcp)
    return listener


def _bind_both(address: str, port: int) -> tuple[socket.socket, socket.socket]:
    # A port that the kernel picks for TCP may be taken for UDP.
    for _ in range(_PORT_ATTEMPTS if port == 0 else 0):
        try:
            return _bind_pair(address, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return _bind_pair(address, port)


def _bind_pair(address: str, port: int) -> tuple[socket.socket, socket.socket]:
    with contextlib.ExitStack() as on_failure:
        tcp = on_failure.enter_context(_new_socket(address, socket.SOCK_STREAM))
        if sys.platform != "win32":  # there it would let two programs share the port
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_UNSENT)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MAX_PIPELINED * wire.MIN_UDP_SIZE)
        tcp.bind((address, port))
        tcp.listen()
        udp = on_failure.enter_context(_new_socket(address, socket.SOCK_DGRAM))
        udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
        if sys.platform != "win32" and HAS_ANCILLARY:
            if address == "0.0.0.0":
                udp.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
            elif as_address(address) == "::":
                udp.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
        udp.bind(tcp.getsockname())
        on_failure.pop_all()
    return udp, tcp


def _new_socket(address: str, kind: socket.SocketKind) -> socket.socket:
    created = socket.socket(family_of(address), kind)
    created.setblocking(False)
    if created.family == socket.AF_INET6:
        created.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return created


def _as_source(level: int, kind: int, info: bytes) -> tuple[int, int, bytes]:
    """Turns a query's destination into its reply's source, and leaves the interface to routing."""
    if level == socket.IPPROTO_IP:
        return level, kind, bytes(4) + info[8:12] + bytes(4)
    is_link_local = info.startswith(b"\xfe\x80")
    return level, kind, info if is_link_local else info[:16] + bytes(4)


def _endpoint(peer: Any) -> Endpoint:
    host: str = peer[0]
    return (as_address(host) or host) if ":" in host else host, peer[1]


def _spawn(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task
