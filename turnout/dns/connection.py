"""A reusable connection to a server, and the length-prefixed framing of TCP and DoT."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Final, cast

from turnout.dns import wire

IDLE_SECONDS: Final = 20.0
FIRST_BYTE_SECONDS: Final = 4.0
STALE_SECONDS: Final = 2.0  # the silence after which a connection that once worked is given up
MAX_PIPELINED: Final = 100


def with_free_id(query: bytes, taken: Container[int]) -> tuple[int, bytes]:
    while (query_id := secrets.randbits(16)) in taken:
        pass
    return query_id, query_id.to_bytes(2) + query[2:]


class Connection(asyncio.Protocol, ABC):
    """Matches replies to waiting askers by a number that each kind of connection chooses."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.closed = False
        self.askers = 0
        self._waiting: dict[int, asyncio.Future[bytes]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._patience = FIRST_BYTE_SECONDS
        self._expecting = False

    @property
    def capacity(self) -> int:
        """How many queries it can carry at once."""
        return MAX_PIPELINED

    @abstractmethod
    async def ask(self, query: bytes) -> bytes:
        """Raises `ConnectionError` if the connection ends first, `ValueError` for a bad reply."""

    @abstractmethod
    def _read(self, data: bytes) -> None: ...

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._close_after(IDLE_SECONDS)

    def data_received(self, data: bytes) -> None:
        if not self.closed:
            self._expecting, self._patience = False, STALE_SECONDS
            self._close_after(IDLE_SECONDS)
            self._read(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("closed the connection")

    def pause_writing(self) -> None:
        self.close("stopped reading")

    def close(self, reason: str = "the connection was dropped") -> None:
        if self.closed:
            return
        self.closed = True
        if self._timer:
            self._timer.cancel()
        self._transport.abort()
        for key in self._waiting:
            self._settle(key, ConnectionError(reason))

    def _close_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self.close, "went silent")

    async def _request(self, key: int, data: bytes) -> bytes:
        if self.closed or self._transport.is_closing():
            raise ConnectionError("closed the connection")
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting[key] = reply
        try:
            if not self._expecting:
                self._expecting = True
                self._close_after(self._patience)
            self._transport.write(data)
            return await reply
        finally:
            del self._waiting[key]

    def _settle(self, key: int, outcome: bytes | Exception) -> None:
        reply = self._waiting.get(key)
        if reply is None or reply.done():
            return
        if isinstance(outcome, Exception):
            reply.set_exception(outcome)
        else:
            reply.set_result(outcome)


class FramedConnection(Connection):
    def __init__(self, unread: bytes = b"") -> None:
        super().__init__()
        self._buffer = bytearray(unread)

    async def ask(self, query: bytes) -> bytes:
        query_id, sent = with_free_id(query, self._waiting)
        reply = await self._request(query_id, len(sent).to_bytes(2) + sent)
        if not wire.is_reply_to(sent, reply):
            raise ValueError("answered another question")
        return reply

    def _read(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= (end := 2 + int.from_bytes(self._buffer[:2])):
            reply = bytes(self._buffer[2:end])
            del self._buffer[:end]
            self._settle(int.from_bytes(reply[:2]), reply)
