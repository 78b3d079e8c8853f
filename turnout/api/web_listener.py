"""The web app's port, which is open only while a browser is signed in or about to be."""

import asyncio
import contextlib
import logging
import socket
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from turnout.api.backend import Backend
from turnout.api.server import serving
from turnout.api.web_sessions import Sessions
from turnout.config.paths import WEB_SESSIONS
from turnout.control.loopback import LOOPBACK
from turnout.core.errors import Failure

if TYPE_CHECKING:
    from turnout.api.web_site import Site

log = logging.getLogger(__name__)

MAX_WAIT_SECONDS = 600.0  # the loop's clock stops while the machine sleeps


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
        """For whenever someone may have lost the right to be connected."""
        if self._site is not None:
            self._site.end_lapsed_streams()
            self._changed.set()

    async def close(self) -> None:
        self.review()
        self._site, self._is_stopping = None, True
        await asyncio.gather(*self._tasks)

    def _open(self, port: int) -> "Site":
        from turnout.api.web_site import Site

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
        self, listener: socket.socket, port: int, site: "Site", changed: asyncio.Event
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
