"""A raw socket with a read buffer, watched by the loop only while someone waits on it."""

import asyncio
import socket
from collections.abc import Callable
from typing import TypeVar

from turnout.core.protocols import Stream
from turnout.core.readiness import readable, writable
from turnout.relay.sockets import reset_on_close

READ_SIZE = 64 * 1024

Message = TypeVar("Message")


class Wire:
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
