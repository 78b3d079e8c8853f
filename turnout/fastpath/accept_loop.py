"""Accepts from a listening socket: on the fast path if there is one, else on the event loop."""

import asyncio
import socket
from collections.abc import Callable

from turnout.core.addresses import Endpoint
from turnout.fastpath.bridge import FastPath
from turnout.fastpath.interface import Ingress

ACCEPTS_PER_TURN = 64
PAUSE_SECONDS = 0.1


class AcceptLoop:
    """Starts at once, and pauses after an error such as a lack of descriptors.

    What the fast path accepts and cannot carry goes to the taker given to `FastPath.open`.
    """

    def __init__(
        self,
        listener: socket.socket,
        on_accept: Callable[[socket.socket, Endpoint], None],
        on_error: Callable[[OSError], None],
        fast_path: FastPath | None = None,
        ingress: Ingress = Ingress.REDIRECTED,
    ) -> None:
        self._listener, self._on_accept, self._on_error = listener, on_accept, on_error
        self._fast_path, self._ingress = fast_path, ingress
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._start()

    def stop(self) -> None:
        """Must come before the socket is closed."""
        if self._timer is not None:
            self._timer.cancel()
        self._loop.remove_reader(self._listener.fileno())
        if self._fast_path:
            self._fast_path.stop_listening(self._listener)

    def _start(self) -> None:
        fast_path = self._fast_path
        if not (fast_path and fast_path.listen(self._listener, self._ingress, self._pause)):
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _pause(self, error: OSError) -> None:
        """The socket stays readable, so trying again at once would spin."""
        self._on_error(error)
        self.stop()
        self._timer = self._loop.call_later(PAUSE_SECONDS, self._start)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                connection, peer = self._listener.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                self._pause(error)
                return
            self._on_accept(connection, peer[:2])
