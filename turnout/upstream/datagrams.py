"""What every UDP link shares: a socket that the event loop reads until it is closed."""

import asyncio
import errno
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Final

from turnout.core.addresses import show_endpoint
from turnout.core.protocols import DatagramHandler, DatagramLink
from turnout.core.text import printable
from turnout.upstream.sockets import SocketAddress, refusal_for

MAX_DATAGRAM: Final = 65535
READS_PER_TURN: Final = 32  # so that one busy link cannot starve the loop


class SocketLink(ABC):
    def __init__(self, sock: socket.socket, on_datagram: DatagramHandler) -> None:
        self._socket = sock
        self._on_datagram = on_datagram
        self._loop = asyncio.get_running_loop()
        self.closed = False
        self._loop.add_reader(sock.fileno(), self._read)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    @abstractmethod
    def _received(self, datagram: bytes, sender: SocketAddress) -> None: ...

    def _read(self) -> None:
        for _ in range(READS_PER_TURN):
            try:
                datagram, sender = self._socket.recvfrom(MAX_DATAGRAM)
            except OSError:  # drained, closed by the handler, or an ICMP error that is now cleared
                return
            self._received(datagram, sender)


class CheckedLink:
    """Lets `check` refuse each destination."""

    def __init__(self, link: DatagramLink, check: Callable[[str], None]) -> None:
        self._link, self._check = link, check

    @property
    def closed(self) -> bool:
        return self._link.closed

    def send(self, payload: bytes, host: str, port: int) -> None:
        self._check(host)
        self._link.send(payload, host, port)

    def close(self) -> None:
        self._link.close()


def drop_or_refuse(error: OSError, host: str, port: int) -> None:
    """A full buffer or an earlier datagram's ICMP error costs one datagram; the rest last."""
    if not isinstance(error, BlockingIOError | ConnectionError) and error.errno != errno.ENOBUFS:
        raise refusal_for(error.errno, printable(show_endpoint(host, port))) from None
