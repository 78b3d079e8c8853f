"""Loopback peers and recording dialers for the router."""

import asyncio
import socket

from turnout.core.protocols import Answer, Stream
from turnout.router import streams
from turnout.router.flow import Flow
from turnout.upstream.direct import DirectDialer

CLIENT = ("127.0.0.1", 40000)
TIMEOUT = 10


class Node(DirectDialer):
    """A second way out over real sockets, which tests tell from the first by its record."""

    def __init__(self):
        super().__init__(None)
        self.dialled, self.links = [], []

    async def connect(self, hosts, port):
        self.dialled.append((*hosts, port))
        return await super().connect(hosts, port)

    async def open_datagrams(self, on_datagram):
        link = await super().open_datagrams(on_datagram)
        if self.takes_names:  # the far end resolves every name to loopback
            send = link.send
            link.send = lambda payload, _name, port: send(payload, "127.0.0.1", port)
        self.links.append(link)
        return link


def with_nodes(router, *names):
    """Gives the router a recording dialer for `direct` and for each name."""
    nodes = {name: Node() for name in ("direct", *names)}
    router._dialers = nodes.__getitem__
    return nodes


def flow_to(host, port=443):
    return Flow("socks", "tcp", CLIENT, host, port)


def see(judge, name, *addresses, aliases=(), ttl=60):
    return judge.learn(Answer(name, aliases, addresses, ttl))


async def read(sock):
    async with asyncio.timeout(TIMEOUT):
        return await asyncio.get_running_loop().sock_recv(sock, 65535)


class Peers:
    """Makes sockets, and closes them all at the end."""

    def __init__(self, exits):
        self._exits = exits

    def _own(self, sock):
        sock.setblocking(False)
        return self._exits.enter_context(sock)

    def udp(self):
        sock = self._own(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
        sock.bind(("127.0.0.1", 0))
        return sock

    def listener(self):
        return self._own(socket.create_server(("127.0.0.1", 0)))

    async def accept(self, listener):
        async with asyncio.timeout(TIMEOUT):
            return self._own((await asyncio.get_running_loop().sock_accept(listener))[0])

    def call(self, router, host, port):
        """Starts a flow, and returns the client's socket, the flow and the task that carries it."""
        near, far = map(self._own, socket.socketpair())
        flow = flow_to(host, port)
        return (
            near,
            flow,
            asyncio.create_task(streams.carry(router, flow, Stream(far), lambda _: b"")),
        )
