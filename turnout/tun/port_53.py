"""Answers DNS inside the TUN, whichever server was meant, where no firewall redirects it."""

import asyncio
import contextlib
import logging
import socket

from turnout.core.log_throttle import Complaints
from turnout.dns.quota import Quota
from turnout.dns.resolver import NameResolver
from turnout.dns.server import MAX_CONNECTIONS, MAX_UDP_QUERIES, serve_stream
from turnout.ext.packets import Packet
from turnout.tun.crafting import ACK, RST, SYN, datagram, reset_for
from turnout.tun.path import Ends, KernelPath
from turnout.tun.tcp import HANDSHAKE_PATIENCE, TcpIntake

log = logging.getLogger(__name__)

LINGER_SECONDS = 1.0  # the session must outlast the last segments


class Port53:
    def __init__(self, resolver: NameResolver, path: KernelPath, tcp: TcpIntake) -> None:
        self._resolver, self._path, self._tcp = resolver, path, tcp
        self._queries: set[asyncio.Task[None]] = set()
        self._connections: dict[Ends, asyncio.Task[None]] = {}
        self._query_quota, self._connection_quota = Quota(MAX_UDP_QUERIES), Quota(MAX_CONNECTIONS)
        self._complaints = Complaints(log)

    def receive(self, packet: Packet) -> None:
        ends, source = packet.ends, packet.source
        if packet.protocol == socket.IPPROTO_UDP:
            if self._query_quota.has_room(source):
                self._queries.add(task := asyncio.create_task(self._answer(packet)))
                task.add_done_callback(self._queries.discard)
                self._query_quota.hold(source, task)
            else:
                self._complaints.report("queries", f"too many DNS queries from {source} at once")
        elif ends in self._connections or packet.flags & RST:
            return
        elif packet.flags & (SYN | ACK) == SYN and self._connection_quota.has_room(source):
            self._connections[ends] = task = asyncio.create_task(self._serve(packet))
            task.add_done_callback(lambda _: self._connections.pop(ends))
            self._connection_quota.hold(source, task)
        else:
            self._path.reply(reset_for(packet), packet.source)

    async def close(self) -> None:
        tasks = [*self._queries, *self._connections.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _answer(self, query: Packet) -> None:
        asker = query.source, query.source_port
        if reply := await self._resolver.answer(query.payload, asker, "udp"):
            self._path.reply(datagram((query.destination, 53), asker, reply), query.source)

    async def _serve(self, syn: Packet) -> None:
        with contextlib.suppress(OSError), self._tcp.probed(syn.ends) as accepted:
            self._tcp.receive(syn)
            connection = await asyncio.wait_for(accepted, HANDSHAKE_PATIENCE)
            streams = await asyncio.open_connection(sock=connection)
            await serve_stream(self._resolver, *streams, (syn.source, syn.source_port))
            await asyncio.sleep(LINGER_SECONDS)
