"""Runs servers on a thread inside a namespace, so that tests can steer and inspect them."""

import asyncio
import contextlib
import socket
import threading

from tests.lab.plan import Seen


class Services:
    """Each server listens on every address of the machine, in both families."""

    def __init__(self, machine):
        self._machine = machine
        self._servers = []
        self._sockets = []
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        with machine.entered():
            self._thread.start()

    def _await(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _bind(self, kind, port):
        with self._machine.entered():
            bound = socket.socket(socket.AF_INET6, kind)
        self._sockets.append(bound)
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.setblocking(False)
        bound.bind(("::", port))
        return bound

    def tcp(self, port, handler, tls=None):
        """Awaits `handler(seen, reader, writer)` for each connection, then closes it."""

        async def serve(reader, writer):
            self._writers.add(writer)
            seen = Seen.between(*map(writer.get_extra_info, ("peername", "sockname")))
            ended = contextlib.suppress(OSError, EOFError, asyncio.CancelledError)
            with contextlib.closing(writer), ended:
                await handler(seen, reader, writer)
                await writer.drain()
            if not writer.transport.get_write_buffer_size():
                self._writers.discard(writer)

        listener = self._bind(socket.SOCK_STREAM, port)
        self._servers.append(self._await(asyncio.start_server(serve, sock=listener, ssl=tls)))

    def udp(self, port, handler):
        """Answers each datagram with `handler(seen, payload)`, from the address it was sent to."""
        bound = self._bind(socket.SOCK_DGRAM, port)
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)

        def serve():
            payload, packet_info, _, peer = bound.recvmsg(65535, 64)
            local = socket.inet_ntop(socket.AF_INET6, packet_info[0][2][:16])
            reply = handler(Seen.between(peer, (local, port)), payload)
            with contextlib.suppress(OSError):  # the way back may have gone
                bound.sendmsg([reply], packet_info, 0, peer)

        self._loop.call_soon_threadsafe(self._loop.add_reader, bound, serve)

    async def _drop_everything(self):
        for server in self._servers:
            server.close()
        for writer in list(self._writers):
            writer.transport.abort()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def close(self):
        self._await(self._drop_everything())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for bound in self._sockets:
            bound.close()
