"""Accepts TLS connections from a network, counting each from before its handshake."""

import asyncio
import contextlib
import socket
import ssl
from collections import Counter
from collections.abc import Callable

from turnout.api.server import Accept
from turnout.core.tasks import readable, supervise

MAX_PER_ADDRESS = 32
MAX_CONNECTIONS = 256
HANDSHAKE_SECONDS = 20.0
CLOSING_SECONDS = 10.0


class TlsAcceptor:
    def __init__(
        self,
        listener: socket.socket,
        context: ssl.SSLContext,
        admits: Callable[[str], bool],
        accept: Accept,
    ) -> None:
        """`admits` is given the peer's address before anything is read or sent."""
        self._listener, self._context = listener, context
        self._admits, self._accept = admits, accept
        self._open: dict[asyncio.Task[None], str] = {}  # each one's address, the oldest first
        self._is_closed = False
        listener.setblocking(False)
        self._accepting = supervise("accept the web app's devices", self._run)

    def close(self) -> None:
        """Accepts no more. Connections that were handed over are their owner's to close."""
        self._is_closed = True
        self._accepting.cancel()

    async def wait_closed(self) -> None:
        """Returns once the loop has let go of the listener."""
        await asyncio.wait([self._accepting])

    async def _run(self) -> None:
        while True:
            await readable(self._listener.fileno())
            with contextlib.suppress(BlockingIOError, ConnectionError):
                connection, peer = self._listener.accept()
                if self._admits(peer[0]):
                    self._make_room(peer[0])
                    task = asyncio.create_task(self._hold(connection))
                    self._open[task] = peer[0]
                    task.add_done_callback(lambda ended: self._open.pop(ended, None))
                else:
                    connection.close()

    def _make_room(self, address: str) -> None:
        counts = Counter(self._open.values())
        if counts[address] < MAX_PER_ADDRESS:
            if len(self._open) < MAX_CONNECTIONS:
                return
            [(address, _)] = counts.most_common(1)
        oldest = next(task for task, each in self._open.items() if each == address)
        del self._open[oldest]
        oldest.cancel()

    async def _hold(self, connection: socket.socket) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        with contextlib.suppress(OSError):  # a browser hangs up to ask about the certificate
            transport, _ = await loop.connect_accepted_socket(
                lambda: protocol,
                connection,
                ssl=self._context,
                ssl_handshake_timeout=HANDSHAKE_SECONDS,
                ssl_shutdown_timeout=CLOSING_SECONDS,
            )
            try:
                if not (self._is_closed or transport.is_closing()):
                    writer = asyncio.StreamWriter(transport, protocol, reader, loop)
                    self._accept(reader, writer)
                    await writer.wait_closed()
            finally:
                transport.abort()
