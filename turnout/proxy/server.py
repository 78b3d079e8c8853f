"""The proxy ports, and the connections on them that the relay has not taken over."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Literal

from turnout.config.model import ProxySettings
from turnout.core.addresses import Endpoint, as_address, family_of, show_endpoint
from turnout.core.errors import Failure, describe_errno
from turnout.core.protocols import Refused
from turnout.fastpath.accept_loop import AcceptLoop
from turnout.fastpath.bridge import FastPath
from turnout.fastpath.interface import Handover, Ingress
from turnout.proxy.client import READ_SIZE, Client, Gate, Rejected, Wire
from turnout.proxy.http import resume_http, serve_http
from turnout.proxy.http_messages import error_response
from turnout.proxy.socks import resume_socks, serve_socks
from turnout.relay.sockets import tune
from turnout.router.router import Router
from turnout.router.shares import Shares
from turnout.router.table import DESCRIPTORS_EACH

BACKLOG = 4096
MAX_CLIENTS = 16_384  # connections that the relay has not taken over

log = logging.getLogger(__name__)

Kind = Literal["socks", "http", "mixed"]
OnAccept = Callable[[Kind, socket.socket, Endpoint], None]
_Protocol = Callable[[Client], Awaitable[None]]


async def _serve_mixed(client: Client) -> None:
    """SOCKS begins with its version, which no HTTP method does."""
    if not client.wire.unread:
        with client.gate.handshake(client.source):
            await client.wire.fill()
    if client.wire.unread[0] in (4, 5):
        await serve_socks(replace(client, ingress="socks"))
    else:
        await serve_http(replace(client, ingress="http"))


_PROTOCOLS: dict[Kind, _Protocol] = {
    "socks": serve_socks,
    "http": serve_http,
    "mixed": _serve_mixed,
}
_INGRESSES: dict[Kind, Ingress] = {
    "socks": Ingress.SOCKS,
    "http": Ingress.HTTP,
    "mixed": Ingress.MIXED,
}


def canonical_endpoint(name: tuple[str, int]) -> Endpoint:
    """A socket's address without zone or IPv4 mapping."""
    address = name[0]
    return (as_address(address) or address) if ":" in address else address, name[1]


class Listener:
    """One proxy port, which can be closed and opened again."""

    _socket: socket.socket

    def __init__(
        self,
        kind: Kind,
        wanted: Endpoint,
        gate: Gate,
        on_accept: OnAccept,
        fast_path: FastPath | None,
    ) -> None:
        self.kind = kind
        self.wanted = wanted
        self.address, self.port = wanted
        self._gate = gate
        self._fast_path = fast_path
        self._on_accept = on_accept
        self._accepting: AcceptLoop | None = None

    def open(self) -> None:
        family = family_of(self.address)
        try:
            self._socket = socket.create_server(
                (self.address, self.port),
                family=family,
                backlog=BACKLOG,
                dualstack_ipv6=self.address == "::",
            )
        except (OSError, ValueError) as error:
            code = getattr(error, "errno", None)
            cause = describe_errno(code) if code else error
            where = show_endpoint(self.address, self.port)
            raise Failure(f"cannot listen on {where} (proxy.{self.kind}_port): {cause}") from error
        self._socket.setblocking(False)
        tune(self._socket)  # accepted sockets inherit it
        self.port = self._socket.getsockname()[1]

    def serve(self, kind: Kind) -> None:
        """Starts accepting, or changes the protocol."""
        self._stop()
        self.kind = kind
        self._accepting = AcceptLoop(
            self._socket, self._accept, self._complain, self._fast_path, _INGRESSES[kind]
        )

    def close(self) -> None:
        self._stop()
        self._socket.close()

    def _stop(self) -> None:
        if self._accepting is not None:
            self._accepting.stop()
            self._accepting = None

    def _accept(self, sock: socket.socket, peer: Endpoint) -> None:
        self._on_accept(self.kind, sock, canonical_endpoint(peer))

    def _complain(self, error: OSError) -> None:
        self._gate.complain("cannot accept proxy connections for now", str(error))


class ProxyServer:
    def __init__(self, router: Router, fast_path: FastPath | None) -> None:
        self._router, self._fast_path = router, fast_path
        self._gate = Gate()
        self._listeners: list[Listener] = []
        self._clients: dict[asyncio.Task[None], tuple[Wire, str]] = {}
        self._places = Shares("proxy connections", MAX_CLIENTS, router.table.shortages)
        self._descriptors = router.table.descriptors

    @property
    def listeners(self) -> list[tuple[Kind, str, int]]:
        return [(each.kind, each.address, each.port) for each in self._listeners]

    async def apply(self, settings: ProxySettings) -> None:
        """Takes on all of `settings`, or raises `Failure` and changes nothing.

        It never yields, so no client meets a new listener under the old access rules.
        """
        spare, fast_path = list(self._listeners), self._fast_path
        chosen: dict[Kind, Listener] = {}
        ports: dict[Kind, int | None] = {
            "socks": settings.socks_port,
            "http": settings.http_port,
            "mixed": settings.mixed_port,
        }
        for kind, port in ports.items():
            if port is None:
                continue
            wanted = (settings.address, port)
            # Port 0 asks for any free port, so it does not identify a listener by itself.
            kept = [old for old in spare if old.wanted == wanted and (port or old.kind == kind)]
            if kept:
                spare.remove(kept[0])
                chosen[kind] = kept[0]
            else:
                chosen[kind] = Listener(kind, wanted, self._gate, self._accept, fast_path)
        _replace(spare, [each for each in chosen.values() if each not in self._listeners])
        self._listeners = list(chosen.values())
        self._gate.configure(settings)
        if fast_path:
            for kind, ingress in _INGRESSES.items():
                fast_path.open(ingress, self._gate.unchecked, partial(self._take_over, kind))
        for kind, listener in chosen.items():  # last, since the relay's threads accept at once
            listener.serve(kind)

    async def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        self._listeners = []
        if self._fast_path:
            for ingress in _INGRESSES.values():
                self._fast_path.close(ingress)
        for task in self._clients:
            task.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)

    def _accept(self, kind: Kind, sock: socket.socket, peer: Endpoint) -> None:
        self._start(kind, Wire(sock), peer, _PROTOCOLS[kind])

    def _take_over(self, kind: Kind, handover: Handover, refused: Refused | None) -> None:
        protocol = _PROTOCOLS[kind]
        if handover.greeted or handover.request:
            resume = resume_http if kind == "http" else resume_socks
            protocol = partial(resume, handover=handover, refused=refused)
        wire = Wire(handover.socket, handover.unread)
        self._start(kind, wire, handover.peer, protocol, handover.answered)

    def _start(
        self, kind: Kind, wire: Wire, peer: Endpoint, protocol: _Protocol, is_granted: bool = False
    ) -> None:
        source = peer[0]
        if not self._gate.admits(source):
            wire.close()
            return
        if not (self._places.admits(source) and self._descriptors.admits(source)):
            _turn_away(wire, with_status=kind == "http" and not is_granted)
            return
        # The second descriptor is the upstream's while it is dialled, or the UDP port's.
        self._descriptors.take(source, DESCRIPTORS_EACH)
        self._places.take(source)
        task = asyncio.create_task(self._serve(kind, wire, peer, protocol))
        self._clients[task] = wire, source
        task.add_done_callback(self._finish)

    async def _serve(self, kind: Kind, wire: Wire, peer: Endpoint, protocol: _Protocol) -> None:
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


def _turn_away(wire: Wire, with_status: bool) -> None:
    """At once, since waiting to hear the client would hold what there is too little of."""
    if with_status:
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
