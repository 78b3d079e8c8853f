"""Sends one HTTP GET with httpcore, over a stream that the caller has dialled.

httpcore and anyio cost memory and time to load, so import this module only when it is needed.
"""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Mapping

import anyio
import httpcore

from turnout.config.urls import Url
from turnout.core.protocols import Stream

MAX_HEAD_BYTES = 64 << 10


class BadReply(Exception):
    """The reply is not HTTP, or ends early. It has no message, since httpcore's quote the reply."""

    def __init__(self, is_empty: bool) -> None:
        self.is_empty = is_empty


class _Connection(httpcore.AsyncHTTP11Connection):
    MAX_INCOMPLETE_EVENT_SIZE = MAX_HEAD_BYTES


class _NetworkStream(httpcore.AsyncNetworkStream):
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, unread: bytes
    ) -> None:
        self._reader, self._writer, self._unread = reader, writer, unread
        self.has_read = False

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        async with asyncio.timeout(timeout):
            data, self._unread = self._unread or await self._reader.read(max_bytes), b""
        self.has_read |= bool(data)
        return data

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if not self._writer.is_closing():  # uvloop would raise; the next read tells the cause
            self._writer.write(buffer)

    async def aclose(self) -> None:
        self._writer.transport.abort()


async def warm_up() -> None:
    """Makes anyio load its asyncio backend now, and not within a request that is timed."""
    await anyio.sleep(0)


@contextlib.asynccontextmanager
async def get(
    url: Url,
    stream: Stream,
    tls: ssl.SSLContext | None,
    headers: Mapping[str, str],
    silence: float | None = None,
) -> AsyncIterator[httpcore.Response]:
    """Gives the response once its head is in, and closes `stream` afterwards.

    `silence` bounds the TLS handshake and each read. Raises `BadReply` or `OSError`.
    """
    async with asyncio.timeout(silence):
        reader, writer = await asyncio.open_connection(
            sock=stream.socket, ssl=tls, server_hostname=url.host if tls else None
        )
    network = _NetworkStream(reader, writer, stream.unread)
    try:
        place = httpcore.URL(
            scheme=url.scheme, host=url.host.encode(), port=url.port, target=url.target.encode()
        )
        fields = {"Host": url.authority, **headers, "Connection": "close"}
        request = httpcore.Request(
            "GET",
            place,
            headers=[(name.encode(), value.encode()) for name, value in fields.items() if value],
            extensions={"timeout": {"read": silence}},
        )
        yield await _Connection(place.origin, network).handle_async_request(request)
    except httpcore.ProtocolError:
        raise BadReply(is_empty=not network.has_read) from None
    finally:
        await network.aclose()
