"""Takes queries off a listener's UDP socket."""

import logging
import socket
import sys
import time
from typing import Any, Protocol

from turnout.core.addresses import pack
from turnout.dns import wire
from turnout.dns.cache import now
from turnout.dns.resolver import NameResolver

HAS_ANCILLARY = hasattr(socket.socket, "recvmsg")

_READS_PER_TURN = 64
_ANCILLARY_SIZE = 64

Ancillary = list[tuple[int, int, bytes]]
Received = tuple[bytes, Ancillary, Any]  # a message, its destination and its sender


class Reader(Protocol):
    def read(self) -> list[Received]:
        """One turn's queries, less those that it has answered itself."""

    def admit(self, source: str) -> None:
        """Notes that `source` has just been found to be allowed."""

    def forget_senders(self) -> None: ...


class PortableReader:
    """Answers nothing itself, so it has no senders to remember."""

    def __init__(self, udp: socket.socket) -> None:
        self._udp = udp

    def read(self) -> list[Received]:
        received = []
        for _ in range(_READS_PER_TURN):
            try:
                received.append(self._receive())
            except OSError:
                break
        return received

    def _receive(self) -> Received:
        if sys.platform != "win32" and HAS_ANCILLARY:
            message, ancillary, _, peer = self._udp.recvmsg(wire.MAX_UDP_SIZE, _ANCILLARY_SIZE)
            return message, ancillary, peer
        message, peer = self._udp.recvfrom(wire.MAX_UDP_SIZE)
        return message, [], peer

    def admit(self, source: str) -> None:
        pass

    def forget_senders(self) -> None:
        pass


class NativeReader:
    """Sends the ready replies. A sender is checked again each second, as addresses come and go."""

    def __init__(self, udp: socket.socket, resolver: NameResolver) -> None:
        from turnout.dns.batch_linux import BatchReader

        self._resolver = resolver
        self._batches = BatchReader(udp.fileno(), resolver.ready.replies)
        self._second = 0

    def read(self) -> list[Received]:
        self._resolver.check_ready()
        self._second = int(time.monotonic())
        return self._batches.serve(now(), self._second)

    def admit(self, source: str) -> None:
        self._batches.admit(pack(source), self._second)

    def forget_senders(self) -> None:
        self._batches.forget_senders()


def make_reader(udp: socket.socket, resolver: NameResolver) -> Reader:
    if sys.platform == "linux" and HAS_ANCILLARY:
        try:
            return NativeReader(udp, resolver)
        except ModuleNotFoundError:
            logging.getLogger(__name__).warning(
                "the native DNS reader was not built; using a slower one"
            )
    return PortableReader(udp)
