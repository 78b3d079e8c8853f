"""The proxy ports, and the connections on them that the relay has not taken over."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable

from turnout.config.model import ProxySettings
from turnout.core.addresses import Endpoint
from turnout.core.protocols import Refused
from turnout.proxy.client import Client, Rejected
from turnout.proxy.gate import Gate
from turnout.proxy.http import serve_http
from turnout.proxy.http_messages import error_response
from turnout.proxy.listener import Listener, canonical_endpoint
from turnout.proxy.socks import resume_socks, serve_socks
from turnout.proxy.wire import READ_SIZE, Wire
from turnout.relay.intake import Entrance, Handover
from turnout.router.router import Router
from turnout.router.shares import Shares
from turnout.router.table import DESCRIPTORS_EACH

MAX_CLIENTS = 16_384  # connections that the relay has not taken over

log = logging.getLogger(__name__)

_Protocol = Callable[[Client], Awaitable[None]]
_PROTOCOLS: dict[str, _Protocol] = {"socks": serve_socks, "http": serve_http}


class ProxyServer:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._gate = Gate()
        self._listeners: list[Listener] = []
        self._clients: dict[asyncio.Task[None], tuple[Wire, str]] = {}
        self._places = Shares("proxy connections", MAX_CLIENTS, router.table.shortages)
        self._descriptors = router.table.descriptors

    @property
    def listeners(self) -> list[tuple[str, str, int]]:
        return [(each.kind, each.address, each.port) for each in self._listeners]

    async def apply(self, settings: ProxySettings) -> None:
        """Takes on all of `settings`, or raises `Failure` and changes nothing.

        It never yields, so no client meets a new listener under the old access rules.
        """
        spare, express = list(self._listeners), self._router.express
        chosen: dict[str, Listener] = {}
        for kind, port in (("socks", settings.socks_port), ("http", settings.http_port)):
            if port is None:
                continue
            wanted = (settings.address, port)
            # Port 0 asks for any free port, so it does not identify a listener by itself.
            kept = [old for old in spare if old.wanted == wanted and (port or old.kind == kind)]
            if kept:
                spare.remove(kept[0])
                chosen[kind] = kept[0]
            else:
                chosen[kind] = Listener(kind, wanted, self._gate, self._accept, express)
        _replace(spare, [each for each in chosen.values() if each not in self._listeners])
        self._listeners = list(chosen.values())
        self._gate.configure(settings)
        if express:
            express.open(Entrance.SOCKS, self._gate.unchecked, self._take_over)
        for kind, listener in chosen.items():  # last, since the relay's threads accept at once
            listener.serve(kind)

    async def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        self._listeners = []
        if self._router.express:
            self._router.express.close(Entrance.SOCKS)
        for task in self._clients:
            task.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)

    def _accept(self, kind: str, sock: socket.socket, peer: Endpoint) -> None:
        self._start(kind, Wire(sock), peer, _PROTOCOLS[kind])

    def _take_over(self, handover: Handover, refused: Refused | None) -> None:
        wire = Wire(handover.socket, handover.unread)
        self._start("socks", wire, handover.peer, lambda it: resume_socks(it, handover, refused))

    def _start(self, kind: str, wire: Wire, peer: Endpoint, protocol: _Protocol) -> None:
        source = peer[0]
        if not self._gate.admits(source):
            wire.close()
            return
        if not (self._places.admits(source) and self._descriptors.admits(source)):
            _turn_away(kind, wire)
            return
        # The second descriptor is the upstream's while it is dialled, or the UDP port's.
        self._descriptors.take(source, DESCRIPTORS_EACH)
        self._places.take(source)
        task = asyncio.create_task(self._serve(kind, wire, peer, protocol))
        self._clients[task] = wire, source
        task.add_done_callback(self._finish)

    async def _serve(self, kind: str, wire: Wire, peer: Endpoint, protocol: _Protocol) -> None:
        with contextlib.suppress(OSError, EOFError):  # the client left, or fell silent
            wire.socket.setblocking(False)
            local = canonical_endpoint(wire.socket.getsockname())
            client = Client(kind, wire, peer, local, self._router, self._gate)
            try:
                await protocol(client)
            except Rejected as rejected:
                await client.part(rejected.reply)

    def _finish(self, task: asyncio.Task[None]) -> None:
        wire, source = self._clients.pop(task)
        wire.close()
        self._descriptors.give_back(source, DESCRIPTORS_EACH)
        self._places.give_back(source)
        if not task.cancelled() and (error := task.exception()):
            log.error("a proxy connection failed", exc_info=error)


def _turn_away(kind: str, wire: Wire) -> None:
    """At once, since waiting to hear the client would hold what there is too little of."""
    if kind == "http":
        with contextlib.suppress(OSError):
            wire.socket.setblocking(False)
            wire.socket.send(error_response(503, "Too many connections are open."))
            wire.socket.recv(READ_SIZE)  # left unread, it would turn the close into a reset
    else:
        wire.reset_on_close()  # the relay may have reported success already
    wire.close()


def _replace(old: list[Listener], new: list[Listener]) -> None:
    """Opens `new` and closes `old`, or neither. Only one that holds a needed port closes first."""
    holders = {each.port: each for each in old}
    with contextlib.ExitStack() as undo:
        for listener in sorted(new, key=lambda each: each.port in holders):
            if rival := holders.pop(listener.port, None):
                rival.close()
                undo.callback(rival.serve, rival.kind)
                undo.callback(rival.open)
            listener.open()
            undo.callback(listener.close)
        undo.pop_all()
    for listener in holders.values():
        listener.close()
