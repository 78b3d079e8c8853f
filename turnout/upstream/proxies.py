"""Nodes that are SOCKS5 or HTTP proxies."""

import base64
import ipaddress
import re
import socket
from abc import abstractmethod
from collections.abc import Sequence
from typing import Final

from turnout.core.addresses import Endpoint, as_address, family_of, show_endpoint
from turnout.core.facts import Transport
from turnout.core.protocols import DatagramHandler, DatagramLink, Refusal, Refused, Stream
from turnout.nodes.model import HttpProxy, SocksProxy
from turnout.upstream import socks
from turnout.upstream.handshake import Conversation, conversation, destination_name
from turnout.upstream.node_dialer import NodeDialer
from turnout.upstream.sockets import connect_tcp, open_socket, start_connect

MAX_HOSTS_TRIED: Final = 4
MAX_INTERIM_REPLIES: Final = 4

_STATUS_LINE = re.compile(rb"HTTP/1\.\d +([1-9]\d\d)\b")
_HTTP_REFUSALS: Final = {
    403: Refusal.BLOCKED,
    405: Refusal.UNSUPPORTED,
    429: Refusal.OVERLOADED,
    501: Refusal.UNSUPPORTED,
    504: Refusal.TIMED_OUT,
}


class _ProxyDialer(NodeDialer[SocksProxy | HttpProxy]):
    async def connect(self, hosts: Sequence[str], port: int) -> Stream:
        failure = Refused(Refusal.NO_SUCH_NAME, "there is no address to connect to")
        for host in hosts[:MAX_HOSTS_TRIED]:
            stream, _ = await self._reach_proxy()
            try:
                async with conversation(*stream) as talk:
                    await self._open_tunnel(talk, host, port)
                return talk.stream()
            except Refused as refused:
                failure = self._blame(refused)
                if refused.refusal in (Refusal.NODE_DOWN, Refusal.TIMED_OUT):
                    break
        raise failure

    @abstractmethod
    async def _open_tunnel(self, talk: Conversation, host: str, port: int) -> None: ...

    async def _reach_proxy(self) -> tuple[Stream, str]:
        await self._require_up()
        try:
            return await self._dial_proxy()
        except Refused as refused:
            self.suspect()
            raise self._unreachable(refused) from None

    async def _dial_proxy(self) -> tuple[Stream, str]:
        sock, address = await connect_tcp(self.health.addresses, self.node.port, self._mark)
        return Stream(sock), address

    def _blame(self, refused: Refused) -> Refused:
        return Refused(refused.refusal, f"node {self.name}: {refused}")


class SocksDialer(_ProxyDialer):
    async def _open_tunnel(self, talk: Conversation, host: str, port: int) -> None:
        await socks.request(talk, socks.CONNECT, (host, port), self._login)

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink:
        return await self._associate(on_datagram)

    async def _associate(self, on_datagram: DatagramHandler) -> DatagramLink:
        control, proxy = await self._reach_proxy()
        try:
            async with conversation(*control) as talk:
                host, port = await self._request_relay(talk, proxy)
                address = relay_address(host, proxy)
                relay = open_socket(family_of(address), socket.SOCK_DGRAM, self._mark)
                if not port or start_connect(relay, (address, port)):
                    relay.close()
                    raise Refused(Refusal.UNSUPPORTED, "the proxy's UDP relay cannot be reached")
        except Refused as refused:
            raise self._blame(refused) from None
        return socks.SocksLink(relay, control.socket, on_datagram)

    async def _request_relay(self, talk: Conversation, proxy: str) -> Endpoint:
        # A NAT may stand between us, so our own endpoint is left open.
        anyone = ("::" if ":" in proxy else "0.0.0.0", 0)
        return await socks.request(talk, socks.UDP_ASSOCIATE, anyone, self._login)

    @property
    def _login(self) -> tuple[str, str]:
        return self.node.username, self.node.password


def relay_address(announced: str, proxy: str) -> str:
    """Proxies often announce a wildcard, a name, or an address that only they can reach."""
    if as_address(announced) is None:
        return proxy
    if as_address(proxy) is None:  # only its front knows its address
        return announced if ipaddress.ip_address(announced).is_global else proxy
    relay, server = ipaddress.ip_address(announced), ipaddress.ip_address(proxy)
    hidden = (relay.is_loopback and not server.is_loopback) or (
        server.is_global and not relay.is_global
    )
    return proxy if relay.is_unspecified or hidden else announced


class HttpDialer(_ProxyDialer):
    def check(self, host: str, transport: Transport) -> None:
        if transport == "udp":
            raise self._no_udp()
        super().check(host, transport)

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink:
        raise self._no_udp()

    def _no_udp(self) -> Refused:
        return Refused(Refusal.UNSUPPORTED, f"node {self.name} is an HTTP proxy and has no UDP")

    async def _open_tunnel(self, talk: Conversation, host: str, port: int) -> None:
        target = show_endpoint(as_address(host) or destination_name(host).decode(), port)
        lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
        if self.node.username or self.node.password:
            token = base64.b64encode(f"{self.node.username}:{self.node.password}".encode())
            lines.append(f"Proxy-Authorization: Basic {token.decode()}")
        await talk.send("\r\n".join([*lines, "", ""]).encode())
        status = await _final_status(talk)
        if status == 407:
            raise Refused(Refusal.NODE_DOWN, "the proxy wants another user name or password")
        if not 200 <= status < 300:
            refusal = _HTTP_REFUSALS.get(status, Refusal.HOST_UNREACHABLE)
            raise Refused(refusal, f"the proxy answered with status {status}")


async def _final_status(talk: Conversation) -> int:
    for _ in range(MAX_INTERIM_REPLIES + 1):
        match = _STATUS_LINE.match(b"".join(await talk.take_header()))
        if match is None or match[1] == b"101":  # what follows that is not HTTP
            break
        if int(match[1]) >= 200:
            return int(match[1])
    raise Refused(Refusal.NODE_DOWN, "the proxy does not speak HTTP")
