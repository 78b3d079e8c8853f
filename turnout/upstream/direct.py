"""Dials destinations directly, through no node."""

import socket
from collections.abc import Callable, Sequence

from turnout.core.facts import Transport
from turnout.core.protocols import DatagramHandler, DatagramLink, Refusal, Refused, Stream
from turnout.core.verdict import DIRECT
from turnout.upstream.describe import describe_route
from turnout.upstream.sockets import (
    Borrow,
    SocketAddress,
    SocketLink,
    connect_tcp,
    drop_or_refuse,
    open_socket,
    socket_address,
)
from turnout.upstream.uplinks import uplinks

_MAPPED = "::ffff:"


class DirectDialer:
    name = DIRECT
    takes_names = False
    ipv6 = True
    dns_servers: Sequence[str] = ()

    def __init__(self, mark: int | None, link: str = "", source: str = "") -> None:
        """Its connections are bound to `link` and `source`, if those are given."""
        self._mark, self._link, self._source = mark, link, source

    def describe(self) -> str:
        return describe_route(DIRECT, None)

    def check(self, host: str, transport: Transport) -> None:
        """Only trying tells whether a destination can be reached."""

    def suspect(self) -> None:
        """There is no node whose health could be in doubt."""

    async def connect(self, hosts: Sequence[str], port: int) -> Stream:
        sock, _ = await connect_tcp(hosts, port, self._mark, device=self._link, source=self._source)
        return Stream(sock)

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink:
        return open_plain_link(on_datagram, self._mark)


def open_plain_link(
    on_datagram: DatagramHandler, mark: int | None, device: str = ""
) -> DatagramLink:
    try:
        sock = open_socket(socket.AF_INET6, socket.SOCK_DGRAM, mark, device)
    except Refused:  # a kernel without IPv6; any other cause strikes again here
        sock = open_socket(socket.AF_INET, socket.SOCK_DGRAM, mark, device)
    else:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return PlainLink(sock, on_datagram)


class PlainLink(SocketLink):
    """One port for both families. It is unconnected, so any peer may answer."""

    def __init__(self, sock: socket.socket, on_datagram: DatagramHandler) -> None:
        super().__init__(sock, on_datagram)
        self._dual = sock.family == socket.AF_INET6

    def lend(self, borrow: Borrow, give_back: Callable[[int], None]) -> int | None:
        return super().lend(borrow, give_back) if self._dual else None

    def send(self, payload: bytes, host: str, port: int) -> None:
        if self.closed:
            return
        address = socket_address(host, port)
        if ":" not in host:
            address = (_MAPPED + address[0], port) if self._dual else address
        elif not self._dual:
            raise Refused(Refusal.NETWORK_UNREACHABLE, "this machine has no IPv6")
        try:
            uplinks.aim(self._socket, host)
            self._socket.sendto(payload, address)
        except OSError as error:
            drop_or_refuse(error, host, port)

    def _received(self, datagram: bytes, sender: SocketAddress) -> None:
        host = sender[0].removeprefix(_MAPPED) if "." in sender[0] else sender[0].partition("%")[0]
        self._on_datagram(datagram, host, sender[1])
