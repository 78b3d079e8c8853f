"""A proxy on a thread of its own, so that tests can be plain blocking clients and servers."""

import asyncio
import contextlib
import socket
import threading

from tests.routing import loopback_router
from turnout.config.model import ProxySettings
from turnout.core.addresses import family_of
from turnout.fastpath.bridge import attach_fast_path
from turnout.proxy.server import ProxyServer

TIMEOUT = 10
RULES = ["blocked.test -> block", "127.0.0.9 -> block", "nodeless.test -> tunnel"]
HOSTS = dict.fromkeys(["a.test", "b.test", "blocked.test", "nodeless.test"], "127.0.0.1")


class Rig:
    def __init__(self, loop, make_relay, **settings):
        self._loop = loop
        self._thread = threading.Thread(target=loop.run_forever, daemon=True)
        self._thread.start()
        self._sockets = contextlib.ExitStack()
        self._routing = loopback_router(RULES, hosts=HOSTS, make_relay=make_relay, **settings)
        self.router = self.run(self._routing.__aenter__())
        self.server = self.run(self._make_server())
        self.apply()
        self.site = self.keep(socket.create_server(("127.0.0.1", 0)))
        self.port = self.site.getsockname()[1]

    async def _make_server(self):
        return ProxyServer(self.router, attach_fast_path(self.router))

    def run(self, job):
        return asyncio.run_coroutine_threadsafe(job, self._loop).result(TIMEOUT)

    def apply(self, **changes):
        self.run(self.server.apply(ProxySettings(**{"socks_port": 0, "http_port": 0, **changes})))

    def keep(self, sock):
        sock.settimeout(TIMEOUT)
        return self._sockets.enter_context(sock)

    def endpoint(self, kind):
        return next((host, port) for each, host, port in self.server.listeners if each == kind)

    def connect(self, kind, data=b""):
        sock = self.keep(socket.create_connection(self.endpoint(kind)))
        sock.sendall(data)
        return sock

    def accept(self):
        return self.keep(self.site.accept()[0])

    def udp(self, address="127.0.0.1"):
        sock = self.keep(socket.socket(family_of(address), socket.SOCK_DGRAM))
        sock.bind((address, 0))
        return sock

    def closed_port(self):
        sock = self.keep(socket.socket())
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]

    def flows(self):
        async def listed():
            return list(self.router.table)

        return self.run(listed())

    def close(self):
        self.run(self.server.close())
        self.run(self._routing.__aexit__(None, None, None))
        self._sockets.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def read(sock, size):
    data = bytearray()
    while len(data) < size and (more := sock.recv(size - len(data))):
        data += more
    return bytes(data)


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(65536), b""))


def read_until(sock, end=b"\r\n\r\n"):
    data = b""
    while not data.endswith(end):
        more = sock.recv(1)
        assert more, f"the stream ended after {data!r}"
        data += more
    return data
