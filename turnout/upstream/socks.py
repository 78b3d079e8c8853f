"""The client's side of SOCKS5 (RFC 1928 and 1929)."""

import socket
from typing import Final

from turnout.core.addresses import Endpoint, as_address, pack, unpack
from turnout.core.protocols import DatagramHandler, Refusal, Refused
from turnout.upstream.handshake import Conversation, destination_name, is_name
from turnout.upstream.sockets import MAX_DATAGRAM, SocketAddress, SocketLink, drop_or_refuse

CONNECT: Final = 1
UDP_ASSOCIATE: Final = 3

_NO_LOGIN, _PASSWORD = 0, 2
_IPV4, _NAME, _IPV6 = 1, 3, 4
_ADDRESS_SIZES: Final = {_IPV4: 4, _IPV6: 16}
_DATAGRAM_PREFIX = bytes(3)  # reserved, and no fragment
_REPLIES: Final = {
    2: (Refusal.BLOCKED, "its rules forbid this"),
    3: (Refusal.NETWORK_UNREACHABLE, "network unreachable"),
    4: (Refusal.HOST_UNREACHABLE, "host unreachable"),
    5: (Refusal.CONNECTION_REFUSED, "connection refused"),
    6: (Refusal.TIMED_OUT, "timed out"),
    7: (Refusal.UNSUPPORTED, "command not supported"),
    8: (Refusal.UNSUPPORTED, "address type not supported"),
}


def encode_endpoint(host: str, port: int) -> bytes:
    if address := as_address(host):
        field = bytes([_IPV6 if ":" in address else _IPV4]) + pack(address)
    else:
        field = bytes([_NAME]) + _counted(destination_name(host))
    return field + port.to_bytes(2)


def login_messages(login: tuple[str, str]) -> tuple[bytes, bytes]:
    """The greeting, and the credentials."""
    methods = bytes([_NO_LOGIN, _PASSWORD] if any(login) else [_NO_LOGIN])
    credentials = b"\x01" + b"".join(_counted(part.encode()) for part in login)
    return b"\x05" + _counted(methods), credentials


async def request(
    talk: Conversation,
    command: int,
    endpoint: Endpoint,
    login: tuple[str, str],
    *,
    pipelined: bool = False,
) -> Endpoint:
    """Logs in, sends the command and returns the endpoint in the reply.

    `pipelined` sends everything at once, for a server that is known to ask for the password.
    """
    message = bytes([5, command, 0]) + encode_endpoint(*endpoint)
    greeting, credentials = login_messages(login)
    await talk.send(greeting + credentials + message if pipelined else greeting)
    version, method = await talk.take(2)
    if version != 5:
        raise _not_socks()
    if method not in greeting[2:]:
        raise Refused(Refusal.NODE_DOWN, "the proxy wants a login that the link does not give")
    if method == _PASSWORD:
        if not pipelined:
            await talk.send(credentials)
        if (await talk.take(2))[1]:
            raise Refused(Refusal.NODE_DOWN, "the proxy rejected the user name or password")
    if not pipelined:
        await talk.send(message)
    return await _read_reply(talk)


async def _read_reply(talk: Conversation) -> Endpoint:
    version, code = await talk.take(2)
    if version != 5:
        raise _not_socks()
    if code:
        refusal, reason = _REPLIES.get(code, (Refusal.HOST_UNREACHABLE, "general failure"))
        raise Refused(refusal, f"the proxy answered: {reason}")
    return await read_endpoint(talk)


async def read_endpoint(talk: Conversation) -> Endpoint:
    """The end of a request or a reply, from its reserved byte on."""
    _, kind = await talk.take(2)
    if kind != _NAME and kind not in _ADDRESS_SIZES:
        raise _not_socks()
    field = await talk.take(_ADDRESS_SIZES.get(kind) or (await talk.take(1))[0])
    return _decode_host(kind, field), int.from_bytes(await talk.take(2))


def _decode_host(kind: int, field: bytes) -> str:
    if kind != _NAME:
        return unpack(field)
    name = field.decode("ascii", "replace")
    return as_address(name) or name


def _counted(field: bytes) -> bytes:
    return bytes([len(field)]) + field


def _not_socks() -> Refused:
    return Refused(Refusal.NODE_DOWN, "the proxy does not speak SOCKS5")


class SocksLink(SocketLink):
    """A UDP association, which lasts as long as its control connection."""

    def __init__(
        self,
        relay: socket.socket,
        control: socket.socket,
        on_datagram: DatagramHandler,
        max_datagram: int = MAX_DATAGRAM,
    ) -> None:
        super().__init__(relay, on_datagram)
        self._control = control
        self.max_datagram = max_datagram
        control.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._loop.add_reader(control.fileno(), self._read_control)

    def send(self, payload: bytes, host: str, port: int) -> None:
        if self.closed:
            return
        datagram = encode_datagram(payload, host, port)
        if len(datagram) > self.max_datagram:
            message = f"a datagram of {len(payload)} bytes is too large for this node"
            raise Refused(Refusal.UNSUPPORTED, message)
        try:
            self._socket.send(datagram)
        except OSError as error:
            drop_or_refuse(error, host, port)

    def close(self) -> None:
        if not self.closed:
            self._loop.remove_reader(self._control.fileno())
            self._control.close()
        super().close()

    def _read_control(self) -> None:
        if has_hung_up(self._control):
            self.close()

    def _received(self, datagram: bytes, sender: SocketAddress) -> None:
        if parts := decode_datagram(datagram):
            self._on_datagram(*parts)


def has_hung_up(control: socket.socket) -> bool:
    """Reads an association's control connection, on which nothing more is said."""
    try:
        return not control.recv(4096)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def encode_datagram(payload: bytes, host: str, port: int) -> bytes:
    return _DATAGRAM_PREFIX + encode_endpoint(host, port) + payload


def decode_datagram(datagram: bytes) -> tuple[bytes, str, int] | None:
    """The payload, the host and the port. None for one that is to be dropped."""
    if len(datagram) < 7 or datagram[2]:  # fragments may be dropped, says the RFC
        return None
    kind = datagram[3]
    if kind == _NAME:
        start, end = 5, 5 + datagram[4]
    elif kind in _ADDRESS_SIZES:
        start, end = 4, 4 + _ADDRESS_SIZES[kind]
    else:
        return None
    if len(datagram) < end + 2:
        return None
    host = _decode_host(kind, datagram[start:end])
    if kind == _NAME and not is_name(host) and not as_address(host):
        return None
    return datagram[end + 2 :], host, int.from_bytes(datagram[end : end + 2])
