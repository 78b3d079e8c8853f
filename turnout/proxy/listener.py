"""A listening socket that keeps accepting through a shortage of descriptors."""

import asyncio
import os
import socket
from collections.abc import Callable

from turnout.core.addresses import Endpoint, as_address, family_of, show_endpoint
from turnout.core.errors import Failure
from turnout.fastpath.bridge import Express
from turnout.proxy.gate import Gate
from turnout.relay.intake import Entrance
from turnout.relay.sockets import tune

BACKLOG = 4096
ACCEPTS_PER_TURN = 64
ACCEPT_PAUSE_SECONDS = 0.1

OnAccept = Callable[[str, socket.socket, Endpoint], None]


def canonical_endpoint(name: tuple[str, int]) -> Endpoint:
    """A socket's address without zone or IPv4 mapping."""
    address = name[0]
    return (as_address(address) or address) if ":" in address else address, name[1]


class Listener:
    _socket: socket.socket

    def __init__(
        self, kind: str, wanted: Endpoint, gate: Gate, on_accept: OnAccept, express: Express | None
    ) -> None:
        self.kind = kind
        self.wanted = wanted
        self.address, self.port = wanted
        self._gate = gate
        self._express = express
        self._on_accept = on_accept
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None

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
            cause = os.strerror(code) if code else error
            where = show_endpoint(self.address, self.port)
            raise Failure(f"cannot listen on {where} (proxy.{self.kind}_port): {cause}") from error
        self._socket.setblocking(False)
        tune(self._socket)  # accepted sockets inherit it
        self.port = self._socket.getsockname()[1]

    def serve(self, kind: str) -> None:
        """Starts accepting, or changes the protocol."""
        self._unwatch()
        self.kind = kind
        self._watch()

    def close(self) -> None:
        self._unwatch()
        self._socket.close()

    def _unwatch(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        self._loop.remove_reader(self._socket.fileno())
        if self._express:
            self._express.stop_listening(self._socket)

    def _watch(self) -> None:
        express = self._express if self.kind == "socks" else None
        if not (express and express.listen(self._socket, Entrance.SOCKS, self._wait_out)):
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _wait_out(self, error: OSError) -> None:
        """The socket stays readable, so trying again at once would spin."""
        self._gate.complain("cannot accept proxy connections for now", str(error))
        self._unwatch()
        self._pause = self._loop.call_later(ACCEPT_PAUSE_SECONDS, self._watch)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                sock, peer = self._socket.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                self._wait_out(error)
                return
            self._on_accept(self.kind, sock, canonical_endpoint(peer))
