"""Reads the server's name from a flow's first bytes.

A sniffer gives a valid host name in lower case without a trailing dot, None when there is
certainly none, or `INCOMPLETE` when more bytes could tell.
"""

from enum import Enum
from typing import Final

from turnout.core import quic
from turnout.ext.sniff import MAX_HELLO, hello_name, stream_name

__all__ = ["INCOMPLETE", "MAX_HELLO", "Incomplete", "QuicSniffer", "begins_tls", "sniff_stream"]

MAX_QUIC_DATAGRAMS = 32
MAX_QUIC_BYTES = 2 * MAX_HELLO
MAX_UNOPENED_PACKETS = 4


class Incomplete(Enum):
    INCOMPLETE = "incomplete"


INCOMPLETE: Final = Incomplete.INCOMPLETE


def sniff_stream(data: bytes) -> str | Incomplete | None:
    """The name in a TLS ClientHello or HTTP/1 request, given all of the stream so far."""
    name = stream_name(bytes(data))
    return INCOMPLETE if name == "" else name


def begins_tls(data: bytes) -> bool:
    """Whether this is surely the start of a ClientHello, so that the rest must follow."""
    return data[:2] == b"\x16\x03" and data[5:6] == b"\x01"


class QuicSniffer:
    """Takes the datagrams that one client sends to one destination. Its first answer stands."""

    def __init__(self) -> None:
        self._answer: str | Incomplete | None = INCOMPLETE
        self._datagrams = 0
        self._bytes = 0
        self._hopeful = False
        # Keys come from the first connection id and outlive it. A Retry brings new ones.
        self._attempts: dict[quic.InitialKeys, list[quic.Fragment]] = {}
        self._unopened: list[quic.Packet] = []

    @property
    def has_begun(self) -> bool:
        """Whether a part of a hello has been read, and the rest is awaited."""
        return bool(self._attempts)

    def feed(self, datagram: bytes) -> str | Incomplete | None:
        if self._answer is INCOMPLETE:
            self._datagrams += 1
            self._bytes += len(datagram)
            self._answer = self._read(bytes(datagram)) if self._bytes <= MAX_QUIC_BYTES else None
            if self._answer is INCOMPLETE and self._datagrams >= MAX_QUIC_DATAGRAMS:
                self._answer = None
            if self._answer is not INCOMPLETE:
                self._attempts.clear()
                self._unopened.clear()
        return self._answer

    def _read(self, datagram: bytes) -> str | Incomplete | None:
        for packet in quic.packets(datagram):
            if packet.kind is quic.Kind.ZERO_RTT:
                self._hopeful = True
            elif packet.kind is quic.Kind.INITIAL:
                if self._open(packet) or self._open_with_new_keys(packet):
                    self._hopeful = True
                elif len(datagram) >= quic.MIN_INITIAL_DATAGRAM:
                    # It may have overtaken the packet whose connection id gives its keys.
                    self._hopeful = True
                    self._unopened.append(packet)
                    del self._unopened[:-MAX_UNOPENED_PACKETS]
        return self._name() if self._hopeful else None

    def _open(self, packet: quic.Packet) -> bool:
        for keys, fragments in self._attempts.items():
            if (payload := keys.open(packet)) is not None:
                fragments += quic.crypto_fragments(payload)
                return True
        return False

    def _open_with_new_keys(self, packet: quic.Packet) -> bool:
        keys = quic.InitialKeys(packet.version, packet.connection_id)
        payload = keys.open(packet)
        if payload is None:
            return False
        self._attempts[keys] = quic.crypto_fragments(payload)
        self._unopened = [held for held in self._unopened if not self._open(held)]
        return True

    def _name(self) -> str | Incomplete | None:
        for fragments in self._attempts.values():
            if (name := hello_name(quic.assemble(fragments))) != "":
                return name
        if len(self._attempts) > 1:
            # The hello is the same after a Retry, so one attempt can fill the gaps of another.
            pooled = [fragment for each in self._attempts.values() for fragment in each]
            return hello_name(quic.assemble(pooled)) or INCOMPLETE
        return INCOMPLETE
