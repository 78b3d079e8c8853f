"""Serves the web app to paired devices, over TLS.

Each listener is bound to one address and one link of the LAN, so the kernel itself refuses what
comes in on any other link, whichever address it is for.
"""

import asyncio
import contextlib
import logging
import math
import socket
import sys
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from turnout.api.backend import Backend
from turnout.api.server import Accept, Acceptor, Denied, Reply, Request, serving
from turnout.api.tls_acceptor import TlsAcceptor
from turnout.api.web_certificate import Certificate, load_certificate
from turnout.api.web_pairings import Guesses, Pairings
from turnout.api.web_site import Site
from turnout.control import routes
from turnout.control.messages import Problem, Session, Ticket
from turnout.core.addresses import family_of
from turnout.core.errors import Failure
from turnout.core.tasks import readable, supervise
from turnout.nodes.interface import Interface

if TYPE_CHECKING:
    from turnout.api.lan_links_linux import Lan, Place

log = logging.getLogger(__name__)

RETRY_SECONDS = 5.0  # for a port that is taken
SETTLE_SECONDS = 0.2  # changes come in bursts

# The first of these words in a User-Agent names the device.
_KINDS = {
    **{word: word for word in ("iPhone", "iPad", "Android", "Windows")},
    "Macintosh": "Mac or iPad",
    "CrOS": "Chromebook",
    "Linux": "Linux",
}


class PairedSite(Site):
    """Lets in paired devices. No connection counts as a local user's."""

    def __init__(self, daemon: Backend, origin: str, pairings: Pairings, guesses: Guesses) -> None:
        super().__init__(daemon, origin)
        self._pairings, self._guesses = pairings, guesses

    def caller(self, connection: socket.socket) -> Hashable:
        return str(connection.getpeername()[0])

    def _knows(self, token: str) -> bool:
        return self._pairings.find(token) is not None

    def _may_stream(self, token: str) -> bool:
        pairing = self._pairings.find(token)
        return pairing is not None and self._may_control(pairing.asker)

    async def _from_api(self, request: Request, token: str) -> Reply:
        try:
            address = str(self.caller(request.connection))
        except OSError:
            return Reply(400, Problem("the connection has ended"))
        is_pairing = (request.method, request.path) == ("POST", routes.WEB_SESSION.path)
        pairing = None if is_pairing else self._pairings.find(token)
        # A device that shares the guesser's address, behind another router, carries on.
        if (wait := self._guesses.wait_for(address)) and not (
            pairing and pairing.address == address
        ):
            problem = Problem("too many wrong tries from this device; wait a minute")
            return Reply(429, problem, {"Retry-After": str(math.ceil(wait))})
        if is_pairing:
            return self._pair(request, address)
        if pairing is None:
            if token:
                self._guesses.add(address)
            return Reply(401, Problem("this device is not paired"), {"WWW-Authenticate": "Bearer"})
        if not self._may_control(pairing.asker):
            return Reply(403, Problem("whoever paired this device may no longer control Turnout"))
        self._pairings.note_use(pairing, address)
        return await self._dispatch(request, token, pairing)

    def _pair(self, request: Request, address: str) -> Reply:
        agent = request.headers.get("user-agent", "")
        name = next((kind for word, kind in _KINDS.items() if word in agent), "Device")
        try:
            ticket = msgspec.json.decode(request.body, type=Ticket).ticket
            return Reply(200, Session(self._pairings.redeem(ticket, name, address)))
        except (msgspec.DecodeError, UnicodeError):
            return Reply(400, Problem("bad request: it holds no ticket"))
        except Denied as error:
            self._guesses.add(address)
            return Reply(403, Problem(str(error)))
        except Failure as error:
            return Reply(500, Problem(str(error)))


class _Listener(NamedTuple):
    site: PairedSite
    closing: contextlib.AsyncExitStack


class LanListeners:
    """Keeps the listeners in step with the settings and with the machine's links."""

    def __init__(
        self,
        daemon: Backend,
        pairings: Pairings,
        certificate_file: Path,
        hold_port: Callable[[int, int], None],
    ) -> None:
        """`hold_port` is told a port and 1 as a listener opens, and -1 as it closes."""
        self._daemon, self._pairings, self._hold_port = daemon, pairings, hold_port
        self._certificate_file = certificate_file
        self._certificate: Certificate | None = None
        self._guesses = Guesses()
        self._lan: Lan | None = None
        self._open: dict[tuple[Place, int], _Listener] = {}
        self._port = 0
        self._settings: object = None
        self._lock = asyncio.Lock()
        self._stale = asyncio.Event()
        self._must_retry = self._is_closed = False
        self._tasks = [supervise("serve the web app on the LAN", self._keep_up)]
        if sys.platform == "linux":
            self._tasks.append(supervise("watch the LAN's links", self._watch))
        self.problems: list[str] = []
        self.origins: list[str] = []  # the best for a link first

    @property
    def fingerprint(self) -> str | None:
        return self._certificate.fingerprint if self._certificate else None

    def follow(self, port: int) -> None:
        """Takes up changed settings soon, and ends lapsed streams now."""
        config = self._daemon.config
        settings = port, config.web, config.gateway.lan, self._exits()
        if settings != self._settings:
            self._port, self._settings = port, settings
            self._stale.set()
        for listener in self._open.values():
            listener.site.end_lapsed_streams()

    async def refresh(self) -> None:
        """Does now what a change has left to do."""
        async with self._lock:
            if not self._stale.is_set():
                return
            self._stale.clear()
            problems: list[str] = []
            self._must_retry = False
            try:
                await self._listen_at(await self._places(problems), problems)
            except (Failure, OSError) as error:
                await self._listen_at([], problems)
                problems.append(str(error))
                self._must_retry = True
            problems = [f"the web app is not served on the LAN: {each}" for each in problems]
            for problem in problems:
                if problem not in self.problems:
                    log.warning("%s", problem)
            self.problems = problems

    async def close(self) -> None:
        async with self._lock:
            self._is_closed = True
            for task in self._tasks:
                task.cancel()
            await self._listen_at([], [])
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep_up(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS if self._must_retry else None):
                    await self._stale.wait()
            self._stale.set()
            await self.refresh()

    async def _watch(self) -> None:
        from turnout.api.lan_links_linux import change_socket

        with change_socket() as changes:
            while True:
                with contextlib.suppress(OSError):  # emptied, or it had overflowed
                    while changes.recv(1):
                        pass
                self._stale.set()
                await readable(changes.fileno())
                await asyncio.sleep(SETTLE_SECONDS)

    def _exits(self) -> set[str]:
        nodes = self._daemon.config.nodes.values()
        return {node.link for node in nodes if isinstance(node, Interface)}

    async def _places(self, problems: list[str]) -> "list[Place]":
        config = self._daemon.config
        if self._is_closed or not config.web.serves_devices:
            return []
        if sys.platform != "linux":
            problems.append("`web.address` needs Linux")
            return []
        from turnout.api.lan_links_linux import Lan, read_links

        self._lan = self._lan or Lan()
        self._lan.update(await asyncio.to_thread(read_links))
        places = self._lan.places(config.web.address, config.gateway.lan, self._exits())
        if not places:
            problems.append(self._lan.why_nowhere(config.web.address))
        return places

    async def _listen_at(self, places: "list[Place]", problems: list[str]) -> None:
        wanted = [(place, self._port) for place in places]
        for key in self._open.keys() - wanted:
            await self._open.pop(key).closing.aclose()
        if wanted and self._certificate is None:
            addresses = {place.address for place in places}
            self._certificate = await asyncio.to_thread(
                load_certificate, self._certificate_file, addresses
            )
        for place, port in wanted:
            if (place, port) in self._open:
                continue
            try:
                self._open[place, port] = await self._listen(place, port)
            except OSError as error:
                problems.append(f"cannot open port {port} of {place.address}: {error.strerror}")
                self._must_retry = True
        self.origins = [self._open[key].site.origin for key in wanted if key in self._open]

    async def _listen(self, place: "Place", port: int) -> _Listener:
        assert self._certificate is not None and self._lan is not None
        context, admits = self._certificate.context, partial(self._lan.admits, place)

        async def start(listener: socket.socket, accept: Accept) -> Acceptor:
            acceptor = TlsAcceptor(listener, context, admits, accept)
            closing.push_async_callback(acceptor.wait_closed)
            return acceptor

        host = f"[{place.address}]" if ":" in place.address else place.address
        origin = f"https://{host}:{port}".removesuffix(":443")  # as a browser writes it
        site = PairedSite(self._daemon, origin, self._pairings, self._guesses)
        async with contextlib.AsyncExitStack() as closing:
            listener = closing.enter_context(socket.socket(family_of(place.address)))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, place.link.encode())
            listener.bind((place.address, port))
            listener.listen()
            self._hold_port(port, 1)
            closing.callback(self._hold_port, port, -1)
            await closing.enter_async_context(serving(listener, site, site.answer, start))
            return _Listener(site, closing.pop_all())
