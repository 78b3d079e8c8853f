"""The web app's port: its sessions, its files and the checks on each request.

The port is open only while a browser is signed in or about to be. Only the hashes of tickets and
tokens are kept. A request from another site is refused, and every route of the API but signing in
needs a session.
"""

import asyncio
import contextlib
import hashlib
import logging
import re
import secrets
import socket
import sys
import time
from collections.abc import AsyncGenerator, Hashable
from pathlib import Path
from typing import Any

import msgspec

from turnout.api.backend import Backend
from turnout.api.dispatch import dispatch
from turnout.api.server import Denied, Headers, Reply, Request, serving, user_at
from turnout.control import routes, transport
from turnout.control.loopback import LOOPBACK
from turnout.control.messages import Problem
from turnout.control.routes import Document, Streamed
from turnout.core.errors import Failure
from turnout.storage.paths import WEB_SESSIONS
from turnout.storage.private import read_private, write_private

log = logging.getLogger(__name__)

SESSIONS_VERSION = 1
TICKET_SECONDS = 120.0  # time enough for a browser to start
SESSION_SECONDS = 14 * 86_400.0
MAX_PER_USER = 32  # tickets, and as many sessions; the oldest makes room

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

_SIGN_IN = "this browser is not signed in; run `turnout web`"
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

MAX_WAIT_SECONDS = 600.0  # the loop's clock stops while the machine sleeps


class Grant(msgspec.Struct, frozen=True):
    """A user is None where the system cannot name them."""

    asker: int | None  # whose right to steer the daemon this borrows
    holder: int | None  # the only user who may present it; None for anyone
    ends: float


class _Stored(msgspec.Struct):
    version: int
    port: int
    sessions: dict[str, Grant]


class Sessions:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tickets: dict[str, Grant] = {}
        self._sessions: dict[str, Grant] = {}
        self.port = 0  # where the sessions were made, and so where their pages are

    def recall(self) -> None:
        try:
            stored = msgspec.json.decode(read_private(self._path), type=_Stored)
        except FileNotFoundError:
            return
        except (OSError, msgspec.DecodeError):
            stored = None
        if stored is None or stored.version != SESSIONS_VERSION or not 0 < stored.port < 65_536:
            log.warning("cannot read %s; `turnout web` signs a browser in again", self._path)
            return
        self.port, self._sessions = stored.port, _unexpired(stored.sessions)

    def next_end(self) -> float | None:
        """None when no ticket and no session is left."""
        self._tickets, self._sessions = _unexpired(self._tickets), _unexpired(self._sessions)
        grants = (*self._tickets.values(), *self._sessions.values())
        return min((grant.ends for grant in grants), default=None)

    def new_ticket(self, asker: int | None) -> str:
        """Anyone may use root's: under sudo the browser runs as someone else."""
        grant = Grant(asker, asker or None, time.time() + TICKET_SECONDS)
        ticket, self._tickets = _with_new(self._tickets, grant)
        return ticket

    def redeem(self, ticket: str, user: int | None) -> str:
        grant = self._tickets.pop(_digest(ticket), None)
        if grant is None or grant.ends <= time.time():
            raise Denied("this link was already used, or is too old; run `turnout web` again")
        if not is_holder(grant, user):
            raise Denied("this link was made for another user; run `turnout web` yourself")
        grant = Grant(grant.asker, user, time.time() + SESSION_SECONDS)
        token, sessions = _with_new(self._sessions, grant)
        try:
            write_private(
                self._path, msgspec.json.encode(_Stored(SESSIONS_VERSION, self.port, sessions))
            )
        except OSError as error:
            log.warning("a restart will sign the browser out: %s: %s", self._path, error.strerror)
        self._sessions = sessions
        return token

    def find(self, token: str) -> Grant | None:
        grant = self._sessions.get(_digest(token))
        return grant if grant and grant.ends > time.time() else None

    def clear(self) -> int:
        count = len(_unexpired(self._sessions))
        self._tickets, self._sessions = {}, {}
        try:
            self._path.unlink(missing_ok=True)
        except OSError as error:
            raise Failure(
                f"cannot delete {self._path}, so a restart would sign the browsers in again: "
                f"{error.strerror}"
            ) from None
        return count


def is_holder(grant: Grant, user: int | None) -> bool:
    return grant.holder is None or user is None or grant.holder == user


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _unexpired(grants: dict[str, Grant]) -> dict[str, Grant]:
    now = time.time()
    return {digest: grant for digest, grant in grants.items() if grant.ends > now}


def _with_new(grants: dict[str, Grant], new: Grant) -> tuple[str, dict[str, Grant]]:
    secret = secrets.token_urlsafe(32)
    grants = _unexpired(grants) | {_digest(secret): new}
    own = [digest for digest, grant in grants.items() if grant.asker == new.asker]
    for digest in own[:-MAX_PER_USER]:
        del grants[digest]
    return secret, grants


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


class Site:
    """Answers the web listener's requests, and is its `Admission`."""

    def __init__(self, daemon: Backend, sessions: Sessions) -> None:
        self._daemon, self._sessions = daemon, sessions
        self._host = f"{LOOPBACK}:{sessions.port}"
        self._streams: dict[asyncio.Task[Any], str] = {}  # each one's token
        self.origin = f"http://{self._host}"

    def caller(self, connection: socket.socket) -> Hashable:
        try:
            return str(user_at(connection))
        except Denied:
            return "unknown"

    def refusal(self, connection: socket.socket, headers: Headers) -> str | None:
        if headers.get("host") != self._host:
            return f"the web app answers only as {self.origin}"
        if headers.get("origin", self.origin) != self.origin:
            return _FOREIGN
        if _is_foreign(headers) and not _opens_the_page(headers):
            return _FOREIGN
        if _is_large(headers) and self._sessions.find(_token(headers)) is None:
            return _SIGN_IN  # now, so that a stranger's body is never held in memory
        return None

    async def answer(self, request: Request) -> Reply:
        if request.path.startswith(routes.PREFIX):
            reply, headers = await self._from_api(request), _API_HEADERS
        else:
            reply, headers = await _from_files(request), _PAGE_HEADERS
        return reply._replace(headers={**reply.headers, **headers})

    def end_lapsed_streams(self) -> None:
        for task, token in self._streams.items():
            grant = self._sessions.find(token)
            if grant is None or not self._may_control(grant):
                task.cancel()

    async def _from_api(self, request: Request) -> Reply:
        token = _token(request.headers)
        if request.path != routes.WEB_SESSION.path:
            if (grant := self._sessions.find(token)) is None:
                return Reply(401, Problem(_SIGN_IN), {"WWW-Authenticate": "Bearer"})
            try:
                self._check(grant, request.connection)
            except Denied as error:
                return Reply(403, Problem(str(error)))
        reply = await dispatch(self._daemon, request, from_browser=True)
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
            if self._sessions.find(token) is None:
                yield b": signed out\n\n"
            raise

    def _check(self, grant: Grant, connection: socket.socket) -> None:
        # While the daemon is away, anyone can take its port and be sent an open tab's token.
        if not is_holder(grant, user_at(connection)):
            raise Denied("this session belongs to another user")
        if not self._may_control(grant):
            raise Denied("permission denied; you are no longer in control.users")

    def _may_control(self, grant: Grant) -> bool:
        users = self._daemon.config.control.users
        return grant.asker is None or transport.may_control(grant.asker, users)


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


class WebListener:
    def __init__(self, daemon: Backend, state: Path) -> None:
        self._daemon = daemon
        self._sessions = Sessions(state / WEB_SESSIONS)
        self._site: Site | None = None
        self._tasks: set[asyncio.Task[None]] = set()  # one serves; any other is closing
        self._changed = asyncio.Event()
        self._is_stopping = False

    def resume(self) -> None:
        """Opens the same port as before a restart, so that open tabs carry on."""
        self._sessions.recall()
        if self._sessions.next_end() is None:
            return
        try:
            self._open(self._sessions.port)
        except Failure as error:
            # Whoever holds the port may have been sent the tokens.
            log.warning("%s; browsers are signed out, and `turnout web` picks another", error)
            try:
                self._sessions.clear()
            except Failure as undeleted:
                log.error("%s", undeleted)

    def link(self, asker: int | None) -> str:
        site = self._site or self._open(0)
        ticket = self._sessions.new_ticket(asker)
        self.review()
        return f"{site.origin}/#ticket={ticket}"

    def sign_in(self, ticket: str, user: int | None) -> str:
        try:
            return self._sessions.redeem(ticket, user)
        finally:
            self.review()

    def sign_out(self) -> int:
        try:
            return self._sessions.clear()
        finally:
            self.review()
            self._site = None  # the next link is for a new port, which no old page shares

    def review(self) -> None:
        """Ends the streams of anyone who has lost the right to be connected."""
        if self._site is not None:
            self._site.end_lapsed_streams()
            self._changed.set()

    async def close(self) -> None:
        self.review()
        self._site, self._is_stopping = None, True
        await asyncio.gather(*self._tasks)

    def _open(self, port: int) -> Site:
        if self._is_stopping:
            raise Failure("the daemon is stopping")
        try:
            listener = _listen(port)
        except OSError as error:
            which = f"port {port}" if port else "a port"
            raise Failure(f"cannot open {which} for the web app: {error.strerror}") from None
        self._sessions.port = port = listener.getsockname()[1]
        self._daemon.close_off(port)
        self._site, self._changed = Site(self._daemon, self._sessions), asyncio.Event()
        task = asyncio.create_task(self._serve(listener, port, self._site, self._changed))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return self._site

    async def _serve(
        self, listener: socket.socket, port: int, site: Site, changed: asyncio.Event
    ) -> None:
        try:
            async with serving(listener, site, site.answer):
                while self._site is site and (end := self._sessions.next_end()) is not None:
                    changed.clear()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(min(end - time.time(), MAX_WAIT_SECONDS)):
                            await changed.wait()
                    site.end_lapsed_streams()
                if self._site is site:
                    self._site = None
        finally:
            listener.close()
            self._daemon.close_off(port, False)


def _listen(port: int) -> socket.socket:
    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(socket.socket())
        if sys.platform == "win32":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        else:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((LOOPBACK, port))
        listener.listen()
        undo.pop_all()
    return listener
