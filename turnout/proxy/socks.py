"""The SOCKS port: SOCKS5 (RFC 1928, RFC 1929), SOCKS4 and SOCKS4a."""

import asyncio
import contextlib
import socket

from turnout.core.addresses import Endpoint, family_of, pack
from turnout.core.protocols import Refusal, Refused
from turnout.ext import socks as parser
from turnout.ext.socks import parse_datagram
from turnout.fastpath.interface import Handover
from turnout.proxy.client import Client, Rejected, socks_host
from turnout.proxy.http_messages import error_response
from turnout.router.datagrams import Association

MAX_DATAGRAM = 65535
DATAGRAMS_PER_TURN = 64

CONNECT, UDP_ASSOCIATE = 1, 3
NO_PASSWORD, PASSWORD = 0, 2
SUCCEEDED, GENERAL_FAILURE, HOST_UNREACHABLE, BAD_COMMAND, BAD_ADDRESS_TYPE = 0, 1, 4, 7, 8
REPLY_CODES = {
    Refusal.NODE_DOWN: GENERAL_FAILURE,
    Refusal.OVERLOADED: GENERAL_FAILURE,
    Refusal.BLOCKED: 2,
    Refusal.UNSUPPORTED: 3,
    Refusal.NETWORK_UNREACHABLE: 3,
    Refusal.NO_SUCH_NAME: HOST_UNREACHABLE,
    Refusal.HOST_UNREACHABLE: HOST_UNREACHABLE,
    Refusal.CONNECTION_REFUSED: 5,
    Refusal.TIMED_OUT: 6,
}
GRANTED4, REJECTED4, UNKNOWN_USER4 = (bytes([0, code]) + bytes(6) for code in (90, 91, 93))

Target = tuple[bool, bytes, int]


def encode_endpoint(host: str, port: int) -> bytes:
    try:
        packed = pack(host)
    except OSError:  # a node that resolves names may report the sender by name
        name = host.encode()
        return bytes([3, len(name)]) + name + port.to_bytes(2)
    return (b"\x01" if len(packed) == 4 else b"\x04") + packed + port.to_bytes(2)


class UdpPort:
    """The UDP socket of one SOCKS5 association."""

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
            self._association = Association(
                client.router,
                client.ingress,
                (client.source, sender_port),
                self._reply,
                self.endpoint,
            )
        self._association.send(datagram[size:], host, port)

    def _reply(self, payload: bytes, host: str, port: int) -> None:
        datagram = bytes(3) + encode_endpoint(host, port) + payload
        with contextlib.suppress(OSError):  # a full buffer drops it, as a network would
            self._socket.sendto(datagram, (self._client.source, self._port))


async def serve_socks(client: Client) -> None:
    with client.gate.handshake(client.source):
        if not client.wire.unread:
            await client.wire.fill()
        version = client.wire.unread[0]
        if version == 5:
            command, target = await _handshake5(client)
        elif version == 4:
            command, target = await _handshake4(client)
        else:
            client.gate.complain("a client spoke another protocol to the SOCKS port", client.source)
            advice = "This is the SOCKS port, not an HTTP proxy. Use socks5h:// or proxy.http_port."
            raise Rejected(error_response(400, advice))
    if version == 4:
        await _connect4(client, target)
    else:
        await _obey5(client, command, target)


async def resume_socks(client: Client, handover: Handover, refused: Refused | None) -> None:
    """Carries on from where the relay stopped."""
    request = handover.request
    if refused is not None:
        raise Rejected(_reply(REPLY_CODES[refused.refusal]))
    if request is None:
        await _obey5(client, *await _late_request5(client))
    elif not handover.answered:
        await _connect5(client, request.host, request.port)
    else:
        try:
            await client.hand_over(request.host, request.port, lambda _: b"")
        except Refused:
            client.wire.reset_on_close()


async def _obey5(client: Client, command: int, target: Target) -> None:
    if command == CONNECT:
        await _connect5(client, *_destination(client, target, _NO_SUCH_HOST))
    elif command == UDP_ASSOCIATE:
        await _associate(client, target)
    else:
        raise Rejected(_reply(BAD_COMMAND))


def _reply(code: int, bound: Endpoint | None = None) -> bytes:
    return bytes([5, code, 0]) + encode_endpoint(*(bound or ("0.0.0.0", 0)))


async def _handshake5(client: Client) -> tuple[int, Target]:
    wire = client.wire
    method = PASSWORD if client.gate.needs_password else NO_PASSWORD
    if method not in await wire.take(parser.parse_greeting):
        client.gate.complain("a SOCKS5 client offered no usable way to log in", client.source)
        raise Rejected(b"\x05\xff")
    await wire.write(bytes([5, method]))
    if method == PASSWORD:
        await _log_in(client)
    return await _request5(client)


async def _late_request5(client: Client) -> tuple[int, Target]:
    with client.gate.handshake(client.source):
        return await _request5(client)


async def _request5(client: Client) -> tuple[int, Target]:
    try:
        return await client.wire.take(parser.parse_request)
    except parser.BadAddressType:
        raise Rejected(_reply(BAD_ADDRESS_TYPE)) from None
    except parser.Malformed:
        raise Rejected(_reply(GENERAL_FAILURE)) from None


async def _log_in(client: Client) -> None:
    try:
        user, password = await client.wire.take(parser.parse_password)
    except parser.Malformed:
        raise Rejected(b"\x01\x01") from None
    if not client.gate.knows(user, password, client.source):
        raise Rejected(b"\x01\x01")
    await client.wire.write(b"\x01\x00")


async def _handshake4(client: Client) -> tuple[int, Target]:
    try:
        command, target = await client.wire.take(parser.parse_request4)
    except parser.Malformed:
        raise Rejected(REJECTED4) from None
    if client.gate.needs_password:
        client.gate.complain("refused SOCKS4, which cannot carry a password", client.source)
        raise Rejected(UNKNOWN_USER4)
    if command != CONNECT:
        raise Rejected(REJECTED4)
    return command, target


def _destination(client: Client, target: Target, rejection: bytes) -> Endpoint:
    is_name, host, port = target
    try:
        if not port:
            raise ValueError("port 0")
        return socks_host(is_name, host), port
    except ValueError as error:
        client.gate.complain("refused an invalid destination", f"{client.source}: {error}")
        raise Rejected(rejection) from None


_NO_SUCH_HOST = _reply(HOST_UNREACHABLE)


async def _connect5(client: Client, host: str, port: int) -> None:
    try:
        await client.hand_over(host, port, lambda bound: _reply(SUCCEEDED, bound))
    except Refused as refused:
        raise Rejected(_reply(REPLY_CODES[refused.refusal])) from None


async def _connect4(client: Client, target: Target) -> None:
    host, port = _destination(client, target, REJECTED4)
    try:
        await client.hand_over(host, port, lambda _: GRANTED4)
    except Refused:
        raise Rejected(REJECTED4) from None


def _declared_port(client: Client, target: Target) -> int:
    """The port that the client will send from; 0 if unknown, or declared from behind a NAT."""
    is_name, host, port = target
    try:
        return port if socks_host(is_name, host) in ("0.0.0.0", "::", client.source) else 0
    except ValueError:
        return 0


async def _associate(client: Client, target: Target) -> None:
    try:
        port = UdpPort(client, _declared_port(client, target))
    except OSError as error:
        client.gate.complain("cannot open a UDP port for a SOCKS client", str(error))
        raise Rejected(_reply(GENERAL_FAILURE)) from None
    try:
        await client.wire.write(_reply(SUCCEEDED, port.endpoint))
        await client.wire.drain()
    finally:
        port.close()
