"""The web app's port on loopback, and the way in to the listeners for paired devices.

Once the port has been used or chosen, the daemon holds it for as long as it runs, so that no other
program can answer a bookmark or an open tab.
"""

import asyncio
import contextlib
import logging
import socket
import sys
import time
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING

from turnout.api.backend import Backend
from turnout.api.server import Denied, Reply, Request, serving, user_at
from turnout.api.web_pairings import TICKET_SECONDS, Pairings
from turnout.api.web_sessions import Sessions, is_holder
from turnout.api.web_site import Site
from turnout.control import routes
from turnout.control.loopback import LOOPBACK
from turnout.control.messages import PairedDevice, PairedDevices, PairingLink, Problem, WebLink
from turnout.core.errors import Failure
from turnout.storage.paths import WEB_CERTIFICATE, WEB_PAIRINGS, WEB_SESSIONS

if TYPE_CHECKING:
    from turnout.api.web_lan import LanListeners

log = logging.getLogger(__name__)

USUAL_PORT = 7420
MAX_WAIT_SECONDS = 600.0  # the loop's clock stops while the machine sleeps

_SIGN_IN = "this browser is not signed in; run `turnout web`"
_ONLY_LOCAL = (
    "the web app serves only this machine; set `web.address` to its address on the LAN "
    "with `turnout config edit`"
)


class LocalSite(Site):
    """Lets in this machine's signed-in browsers."""

    def __init__(self, daemon: Backend, sessions: Sessions) -> None:
        super().__init__(daemon, f"http://{LOOPBACK}:{sessions.port}")
        self._sessions = sessions

    def caller(self, connection: socket.socket) -> Hashable:
        try:
            return str(user_at(connection))
        except Denied:
            return "unknown"

    def _knows(self, token: str) -> bool:
        return self._sessions.find(token) is not None

    def _may_stream(self, token: str) -> bool:
        grant = self._sessions.find(token)
        return grant is not None and self._may_control(grant.asker)

    async def _from_api(self, request: Request, token: str) -> Reply:
        if request.path != routes.WEB_SESSION.path:
            if (grant := self._sessions.find(token)) is None:
                return Reply(401, Problem(_SIGN_IN), {"WWW-Authenticate": "Bearer"})
            try:
                # While the daemon is away, anyone can take its port and be sent a tab's token.
                if not is_holder(grant, user_at(request.connection)):
                    raise Denied("this session belongs to another user")
                if not self._may_control(grant.asker):
                    raise Denied("permission denied; you are no longer in control.users")
            except Denied as error:
                return Reply(403, Problem(str(error)))
        return await self._dispatch(request, token)


class WebListener:
    def __init__(self, daemon: Backend, state: Path) -> None:
        self._daemon, self._state = daemon, state
        self._sessions = Sessions(state / WEB_SESSIONS)
        self._pairings = Pairings(state / WEB_PAIRINGS)
        self._site: Site | None = None
        self._lan: LanListeners | None = None  # made once it is wanted, since it loads much
        self._tasks: set[asyncio.Task[None]] = set()  # one serves; any other is closing
        self._changed = asyncio.Event()
        self._held: Counter[int] = Counter()  # how many listeners have each port
        self._problem: str | None = None  # why the chosen port is not open
        self._moved: str | None = None  # why the port is not the one that was expected
        self._is_running = False

    @property
    def warnings(self) -> list[str]:
        problems = [self._problem, *(self._lan.problems if self._lan else ())]
        return [problem for problem in problems if problem]

    async def start(self) -> None:
        """Opens the same ports as before a restart, so that open tabs carry on."""
        self._sessions.recall()
        self._pairings.recall()
        self._is_running = True
        self.review()
        if self._lan:
            await self._lan.refresh()

    def link(self, asker: int | None) -> WebLink:
        site = self._opened()
        ticket = self._sessions.new_ticket(asker)
        self.review()
        warnings, self._moved = [self._moved] if self._moved else [], None
        return WebLink(f"{site.origin}/#ticket={ticket}", warnings)

    def sign_in(self, ticket: str, user: int | None) -> str:
        try:
            return self._sessions.redeem(ticket, user)
        finally:
            self.review()

    def sign_out(self) -> int:
        try:
            return self._pairings.clear() + self._sessions.clear()
        finally:
            self.review()

    async def pairing_link(self, asker: int | None) -> PairingLink:
        import segno

        served = await self.paired_devices(None)
        if served.problem or not served.fingerprint:
            raise Failure(f"cannot pair a device: {served.problem}")
        url = f"{served.urls[0]}/#ticket={self._pairings.new_ticket(asker)}"
        image = segno.make_qr(url).svg_data_uri(scale=6, light="white")
        return PairingLink(url, image, served.fingerprint, time.time() + TICKET_SECONDS)

    async def paired_devices(self, caller: str | None) -> PairedDevices:
        devices = [
            PairedDevice(
                each.id, each.name, each.address, each.paired, each.last_seen, each.id == caller
            )
            for each in self._pairings.all()
        ]
        if self._lan is None or not self._daemon.config.web.serves_devices:
            return PairedDevices(devices, [], None, _ONLY_LOCAL)
        await self._lan.refresh()
        urls = self._lan.origins
        problem = None if urls else "; ".join(self._lan.problems) or "the daemon is stopping"
        return PairedDevices(devices, urls, self._lan.fingerprint, problem)

    def revoke(self, pairing: str) -> None:
        try:
            self._pairings.revoke(pairing)
        finally:
            self.review()

    def review(self) -> None:
        """Follows the settings, and ends the streams of anyone who may no longer be connected."""
        if not self._is_running:
            return
        settings = self._daemon.config.web
        self._problem = None
        if settings.port or self._sessions.port or settings.serves_devices:
            try:
                self._opened()
            except Failure as error:
                self._problem = str(error)
        if self._site is not None:
            self._site.end_lapsed_streams()
            self._changed.set()
        if self._lan is None and settings.serves_devices:
            from turnout.api.web_lan import LanListeners

            certificate = self._state / WEB_CERTIFICATE
            self._lan = LanListeners(self._daemon, self._pairings, certificate, self._hold)
        if self._lan is not None:
            self._lan.follow(settings.port or USUAL_PORT)

    async def close(self) -> None:
        self._site, self._is_running = None, False
        self._changed.set()
        await asyncio.gather(*self._tasks, *([self._lan.close()] if self._lan else []))

    def _opened(self) -> Site:
        """The site on the port that it should have now."""
        if not self._is_running:
            raise Failure("the daemon is stopping")
        chosen, last = self._daemon.config.web.port, self._sessions.port
        if self._site is not None and chosen in (None, last):
            return self._site
        self._site = None
        self._changed.set()
        wanted = chosen or last or USUAL_PORT
        try:
            listener = _listen(wanted)
        except OSError as error:
            listener = self._instead_of(wanted, error, may_move=chosen is None)
        self._sessions.port = port = listener.getsockname()[1]
        if port != last:
            self._drop_sessions()
        self._hold(port, 1)
        self._site, self._changed = LocalSite(self._daemon, self._sessions), asyncio.Event()
        task = asyncio.create_task(self._serve(listener, port, self._site, self._changed))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return self._site

    def _instead_of(self, port: int, error: OSError, may_move: bool) -> socket.socket:
        cause = f"cannot open port {port} for the web app: {error.strerror}"
        if self._sessions.next_end() is not None:
            log.warning("%s; browsers are signed out", cause)
            self._drop_sessions()
        if not may_move:
            raise Failure(f"{cause}; end the program that has it, or change `web.port`")
        try:
            listener = _listen(0)
        except OSError:
            raise Failure(cause) from None
        self._moved = (
            f"{cause}; it has port {listener.getsockname()[1]} from now on, so do not use a "
            "bookmark of the other. `web.port` chooses one"
        )
        log.warning("%s", self._moved)
        return listener

    def _drop_sessions(self) -> None:
        """Their pages send the tokens to whoever has the old port."""
        try:
            self._sessions.clear()
        except Failure as error:
            log.error("%s", error)

    def _hold(self, port: int, change: int) -> None:
        self._held[port] += change
        self._daemon.close_off(port, self._held[port] > 0)

    async def _serve(
        self, listener: socket.socket, port: int, site: Site, changed: asyncio.Event
    ) -> None:
        try:
            async with serving(listener, site, site.answer):
                while self._site is site:
                    changed.clear()
                    end = self._sessions.next_end()
                    wait = None if end is None else min(end - time.time(), MAX_WAIT_SECONDS)
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(wait):
                            await changed.wait()
                    site.end_lapsed_streams()
        finally:
            listener.close()
            self._hold(port, -1)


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
