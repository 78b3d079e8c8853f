"""What a browser is served: the web app's files, and the API after the checks on each request.

A request from another site is refused, and every route of the API but signing in needs a token.
"""

import abc
import asyncio
import contextlib
import re
import socket
from collections.abc import AsyncGenerator, Hashable
from pathlib import Path
from typing import Any

from turnout.api.backend import Backend
from turnout.api.dispatch import dispatch
from turnout.api.server import Headers, Reply, Request
from turnout.api.web_pairings import Pairing
from turnout.control import routes, transport
from turnout.control.messages import Problem
from turnout.control.routes import Document, Streamed

STATIC_ROOT = Path(__file__).parent.parent / "ui" / "web" / "static"

_PATH = re.compile(r"(/[\w-][\w.@-]*)+", re.ASCII)  # no part starts with a dot
# Not `mimetypes`: on Windows it believes the registry, which often calls scripts plain text.
_MEDIA_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".ico": "image/x-icon",
    ".jpg": "image/jpeg",
    ".js": "text/javascript; charset=utf-8",
    ".json": "application/json",
    ".mjs": "text/javascript; charset=utf-8",
    ".png": "image/png",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
    ".webmanifest": "application/manifest+json",
    ".webp": "image/webp",
    ".woff2": "font/woff2",
}

MAX_ANONYMOUS_BYTES = 65_536

_SIGN_IN = "this browser is not signed in"
_FOREIGN = "refused a request made by another site"
_ALWAYS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_PAGE_HEADERS = _ALWAYS | {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; object-src 'none'; worker-src 'none'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
}
_API_HEADERS = _ALWAYS | {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
}


def static_file(path: str) -> Document | None:
    """One of the web app's own files, which are package data and need no token."""
    if path == "/":
        path = "/index.html"
    if not _PATH.fullmatch(path):
        return None
    file = STATIC_ROOT / path[1:]
    try:
        if not (file.is_file() and file.resolve().is_relative_to(STATIC_ROOT.resolve())):
            return None
        body = file.read_bytes()
    except OSError:
        return None
    return Document(_MEDIA_TYPES.get(file.suffix, "application/octet-stream"), body)


class Site(abc.ABC):
    """Answers one listener's requests, and is its `Admission`. A subclass says who is let in."""

    def __init__(self, daemon: Backend, origin: str) -> None:
        self._daemon, self.origin = daemon, origin
        self._host = origin.partition("://")[2]
        self._streams: dict[asyncio.Task[Any], str] = {}  # each one's token

    @abc.abstractmethod
    def caller(self, connection: socket.socket) -> Hashable: ...

    @abc.abstractmethod
    def _knows(self, token: str) -> bool: ...

    @abc.abstractmethod
    def _may_stream(self, token: str) -> bool: ...

    @abc.abstractmethod
    async def _from_api(self, request: Request, token: str) -> Reply:
        """Passes the request to `_dispatch` if its token allows that."""

    def refusal(self, connection: socket.socket, headers: Headers) -> str | None:
        if headers.get("host") != self._host:
            return f"the web app answers only as {self.origin}"
        if headers.get("origin", self.origin) != self.origin:
            return _FOREIGN
        if _is_foreign(headers) and not _opens_the_page(headers):
            return _FOREIGN
        if _is_large(headers) and not self._knows(_token(headers)):
            return _SIGN_IN  # now, so that a stranger's body is never held in memory
        return None

    async def answer(self, request: Request) -> Reply:
        if request.path.startswith(routes.PREFIX):
            reply, headers = await self._from_api(request, _token(request.headers)), _API_HEADERS
        else:
            reply, headers = await _from_files(request), _PAGE_HEADERS
        return reply._replace(headers={**reply.headers, **headers})

    def end_lapsed_streams(self) -> None:
        for task, token in self._streams.items():
            if not self._may_stream(token):
                task.cancel()

    async def _dispatch(
        self, request: Request, token: str, pairing: Pairing | None = None
    ) -> Reply:
        reply = await dispatch(self._daemon, request, from_browser=True, pairing=pairing)
        if isinstance(reply.message, Streamed) and (task := asyncio.current_task()):
            self._streams[task] = token
            task.add_done_callback(lambda ended: self._streams.pop(ended, None))
            reply = reply._replace(message=Streamed(self._with_sign_out(reply.message, token)))
        return reply

    async def _with_sign_out(self, stream: Streamed, token: str) -> AsyncGenerator[bytes]:
        """Tells a page that it was signed out, or the closing port would look like a crash."""
        try:
            async with contextlib.aclosing(stream.pieces) as pieces:
                async for piece in pieces:
                    yield piece
        except asyncio.CancelledError:
            if not self._knows(token):
                yield b": signed out\n\n"
            raise

    def _may_control(self, asker: int | None) -> bool:
        return asker is None or transport.may_control(asker, self._daemon.config.control.users)


async def _from_files(request: Request) -> Reply:
    if request.method not in ("GET", "HEAD"):
        return Reply(405, Problem("the web app's files can only be read"))
    file = await asyncio.to_thread(static_file, request.path)
    return Reply(200, file) if file else Reply(404, Problem("the web app has no such file"))


def _token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _is_foreign(headers: Headers) -> bool:
    """`same-site` is foreign too: that is any other port of this address."""
    return headers.get("sec-fetch-site", "none") not in ("none", "same-origin")


def _opens_the_page(headers: Headers) -> bool:
    """`turnout web` comes by way of a file, which browsers count as another site."""
    asked = headers[":method"], headers[":path"], headers.get("sec-fetch-dest")
    return asked == ("GET", "/", "document")


def _is_large(headers: Headers) -> bool:
    length = headers.get("content-length", "0")
    return "transfer-encoding" in headers or len(length) > 9 or int(length) > MAX_ANONYMOUS_BYTES
