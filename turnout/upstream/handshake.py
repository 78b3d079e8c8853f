"""The exchange that opens a connection through a proxy."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

from turnout.core.protocols import Refusal, Refused, Stream
from turnout.core.tasks import readable, writable

HANDSHAKE_TIMEOUT: Final = 15.0  # includes the proxy's own look-up and dial
MAX_HEADER_BYTES: Final = 32768

_NAME = re.compile(r"[A-Za-z0-9_.*~+=-]{1,255}")


class Conversation:
    def __init__(self, sock: socket.socket, unread: bytes = b"") -> None:
        self.socket = sock
        self._buffer = unread

    async def send(self, data: bytes) -> None:
        while data:
            try:
                data = data[self.socket.send(data) :]
            except BlockingIOError:
                await writable(self.socket.fileno())

    async def take(self, size: int) -> bytes:
        while len(self._buffer) < size:
            await self._fill()
        taken, self._buffer = self._buffer[:size], self._buffer[size:]
        return taken

    async def take_header(self) -> list[bytes]:
        """The lines up to the next empty one."""
        lines: list[bytes] = []
        size = 0
        while size + len(self._buffer) <= MAX_HEADER_BYTES or b"\n" in self._buffer:
            if b"\n" not in self._buffer:
                await self._fill()
                continue
            line = await self.take(self._buffer.index(b"\n") + 1)
            if line in (b"\r\n", b"\n"):
                return lines
            lines.append(line)
            if (size := size + len(line)) > MAX_HEADER_BYTES:
                break
        raise Refused(Refusal.NODE_DOWN, "the proxy's reply header is too long")

    def stream(self) -> Stream:
        return Stream(self.socket, self._buffer)

    async def _fill(self) -> None:
        await readable(self.socket.fileno())
        try:
            data = self.socket.recv(4096)
        except BlockingIOError:
            return
        if not data:
            raise Refused(Refusal.NODE_DOWN, "the proxy hung up during the handshake")
        self._buffer += data


@asynccontextmanager
async def conversation(sock: socket.socket, unread: bytes = b"") -> AsyncIterator[Conversation]:
    """Bounds the exchange, and closes the socket unless it succeeds."""
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            yield Conversation(sock, unread)
    except BaseException as error:
        sock.close()
        if isinstance(error, TimeoutError):
            raise Refused(Refusal.TIMED_OUT, "the proxy did not answer in time") from None
        if isinstance(error, OSError):
            raise Refused(Refusal.NODE_DOWN, f"the proxy failed: {error.strerror}") from None
        raise


def is_name(host: str) -> bool:
    return _NAME.fullmatch(host) is not None


def destination_name(host: str) -> bytes:
    """A name fit to send to a proxy: nothing in it can end a field or a line."""
    if not is_name(host):
        raise Refused(Refusal.NO_SUCH_NAME, "the destination is not a valid host name")
    return host.encode()
