"""Datagrams inside a SOCKS connection to sing-box (its "UDP over TCP", version 2).

A UDP association would open a port that any local program could send to without a login.
"""

import asyncio
from typing import Final

from turnout.core.addresses import unpack
from turnout.core.protocols import DatagramHandler, Refusal, Refused, Stream
from turnout.upstream.socks import encode_endpoint

RESERVED_SUFFIX: Final = ".udp-over-tcp.arpa"
RENDEZVOUS: Final = (f"sp.v2{RESERVED_SUFFIX}", 0)
MAX_PAYLOAD: Final = 8192  # sing-box ends the session at one that overflows its buffer
MAX_BACKLOG_BYTES: Final = 1 << 18  # beyond this, datagrams are dropped as a full socket would

_IPV4, _IPV6, _NAME = 0, 1, 2
_FROM_SOCKS: Final = {1: _IPV4, 4: _IPV6, 3: _NAME}


class StreamLink:
    def __init__(self, stream: Stream, on_datagram: DatagramHandler) -> None:
        self._socket, self._incoming = stream[0], bytearray(stream[1])
        self._on_datagram = on_datagram
        self._outgoing = bytearray()
        self._begun = self.closed = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._read)

    def send(self, payload: bytes, host: str, port: int) -> None:
        if len(payload) > MAX_PAYLOAD:
            message = f"a datagram of {len(payload)} bytes is too large for this node"
            raise Refused(Refusal.UNSUPPORTED, message)
        if self.closed or len(self._outgoing) > MAX_BACKLOG_BYTES:
            return
        endpoint, waiting = encode_endpoint(host, port), bool(self._outgoing)
        if not self._begun:
            self._begun = True
            self._outgoing += b"\0" + endpoint  # not tied to this one destination
        self._outgoing += bytes([_FROM_SOCKS[endpoint[0]]]) + endpoint[1:]
        self._outgoing += len(payload).to_bytes(2) + payload
        if not waiting and not self._flush():
            self._loop.add_writer(self._socket.fileno(), self._resume)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _flush(self) -> bool:
        """Whether there is nothing left to wait for."""
        try:
            del self._outgoing[: self._socket.send(self._outgoing)]
        except BlockingIOError:
            return False
        except OSError:
            self.close()
        return self.closed or not self._outgoing

    def _resume(self) -> None:
        if self._flush() and not self.closed:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            data = self._socket.recv(65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        self._incoming += data
        while not self.closed and self._deliver_one():
            pass

    def _deliver_one(self) -> bool:
        data = self._incoming
        if len(data) < 2:
            return False
        named = data[0] == _NAME
        port_at = 2 + data[1] if named else 17 if data[0] == _IPV6 else 5
        start = port_at + 4
        end = start + int.from_bytes(data[start - 2 : start])
        if len(data) < end:
            return False
        frame = bytes(data[:end])
        del data[:end]
        host = frame[2:port_at].decode("ascii", "replace") if named else unpack(frame[1:port_at])
        self._on_datagram(frame[start:], host, int.from_bytes(frame[port_at : port_at + 2]))
        return True
