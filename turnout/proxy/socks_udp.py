"""The UDP port of one SOCKS5 association."""

import asyncio
import contextlib
import socket

from turnout.core.addresses import Endpoint, family_of, pack
from turnout.ext.socks import parse_datagram
from turnout.proxy.client import Client
from turnout.proxy.hosts import socks_host
from turnout.router.datagrams import Association

MAX_DATAGRAM = 65535
DATAGRAMS_PER_TURN = 64


def encode_endpoint(host: str, port: int) -> bytes:
    try:
        packed = pack(host)
    except OSError:  # a node that resolves names may report the sender by name
        name = host.encode()
        return bytes([3, len(name)]) + name + port.to_bytes(2)
    return (b"\x01" if len(packed) == 4 else b"\x04") + packed + port.to_bytes(2)


class UdpPort:
    def __init__(self, client: Client, declared_port: int) -> None:
        self._client = client
        self._port = declared_port
        self._loop = asyncio.get_running_loop()
        address = client.local[0]
        # A link-local address is only good with its scope.
        scope = client.wire.socket.getsockname()[2:] if ":" in address else ()
        self._socket = socket.socket(family_of(address), socket.SOCK_DGRAM)
        try:
            self._socket.setblocking(False)
            self._socket.bind((address, 0, *scope))
        except OSError:
            self._socket.close()
            raise
        self.endpoint: Endpoint = (address, self._socket.getsockname()[1])
        self._association: Association | None = None
        self._loop.add_reader(self._socket.fileno(), self._receive)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        if self._association is not None:
            self._association.close()

    def _receive(self) -> None:
        for _ in range(DATAGRAMS_PER_TURN):
            try:
                datagram, sender = self._socket.recvfrom(MAX_DATAGRAM)
            except OSError:
                return
            if sender[0].partition("%")[0] == self._client.source and self._port in (0, sender[1]):
                self._forward(datagram, sender[1])

    def _forward(self, datagram: bytes, sender_port: int) -> None:
        client = self._client
        try:
            size, (is_name, given, port) = parse_datagram(datagram)
            host = socks_host(is_name, given)
        except ValueError:
            client.gate.complain("dropped a fragmented or malformed SOCKS datagram", client.source)
            return
        if self._association is None:
            # Only now is the client's socket known, by which the router finds its owner.
            self._port = sender_port
            self._association = client.router.associate(
                client.ingress, (client.source, sender_port), self._reply, self.endpoint
            )
        self._association.send(datagram[size:], host, port)

    def _reply(self, payload: bytes, host: str, port: int) -> None:
        datagram = bytes(3) + encode_endpoint(host, port) + payload
        with contextlib.suppress(OSError):  # a full buffer drops it, as a network would
            self._socket.sendto(datagram, (self._client.source, self._port))
