"""The utun, the listeners at its addresses, and the reading of its packets."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Collection, Iterator, Sequence

from turnout.core.addresses import Endpoint, pack
from turnout.core.log_throttle import LogThrottle
from turnout.core.protocols import DatagramLink
from turnout.core.quota import Quota
from turnout.dns.resolver import NameResolver
from turnout.dns.server import MAX_CONNECTIONS, MAX_UDP_QUERIES, serve_stream
from turnout.ext.packets import Packet, parse
from turnout.ext.translation import Translation
from turnout.fastpath.accept_loop import AcceptLoop
from turnout.router.flow import Flow
from turnout.router.router import Router
from turnout.router.shares import Shortages
from turnout.tun import routes_darwin
from turnout.tun.addressing import Network, TunAddress, choose_addresses
from turnout.tun.crafting import ACK, RST, SYN, datagram, reset_for
from turnout.tun.intakes import Intakes, listen, warn_cannot_accept
from turnout.tun.path import Ends, KernelPath, open_session
from turnout.tun.reused_ports import ReusedPorts
from turnout.tun.system_darwin import Mac
from turnout.tun.tcp import HANDSHAKE_TIMEOUT, TcpIntake

log = logging.getLogger(__name__)

LINGER_SECONDS = 1.0  # the session must outlast the last segments

HEADER_SIZE = 4
# A utun puts the address family before each packet, by macOS's numbers and in network order.
_HEADERS = {4: (2).to_bytes(HEADER_SIZE), 6: (30).to_bytes(HEADER_SIZE)}

_READS_PER_TURN = 128
_MAX_FRAME = HEADER_SIZE + 65_535


class Port53:
    """Answers DNS inside the TUN, whichever server was meant, where no firewall redirects it."""

    def __init__(self, resolver: NameResolver, path: KernelPath, tcp: TcpIntake) -> None:
        self._resolver, self._path, self._tcp = resolver, path, tcp
        self._queries: set[asyncio.Task[None]] = set()
        self._connections: dict[Ends, asyncio.Task[None]] = {}
        self._query_quota, self._connection_quota = Quota(MAX_UDP_QUERIES), Quota(MAX_CONNECTIONS)
        self._log_throttle = LogThrottle(log)

    def receive(self, packet: Packet) -> None:
        ends, source = packet.ends, packet.source
        if packet.protocol == socket.IPPROTO_UDP:
            if self._query_quota.has_room(source):
                self._queries.add(task := asyncio.create_task(self._answer(packet)))
                task.add_done_callback(self._queries.discard)
                self._query_quota.hold(source, task)
            else:
                self._log_throttle.report("queries", f"too many DNS queries from {source} at once")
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
            connection = await asyncio.wait_for(accepted, HANDSHAKE_TIMEOUT)
            streams = await asyncio.open_connection(sock=connection)
            await serve_stream(self._resolver, *streams, (syn.source, syn.source_port))
            await asyncio.sleep(LINGER_SECONDS)


class DarwinPath:
    """The portable path alone: the kernel carries no flow, and TCP goes to a listener."""

    offload = False

    def __init__(
        self, device: socket.socket, translation: Translation, shortages: Shortages
    ) -> None:
        self._device, self._translation, self._shortages = device, translation, shortages

    def forward(self, packet: bytes) -> bool:
        """Sends on a packet of a TCP session. False if it belongs to none."""
        if rewritten := self._translation.rewrite(packet):
            self._write(rewritten)
        return rewritten is not None

    def offloads_tcp(self, flow: Flow) -> bool:
        return False

    def can_carry(self, flow: Flow) -> bool:
        return False

    def hand_off(self, flow: Flow, packets: Sequence[Packet]) -> bool:
        return False

    def watch_socket(self, flow: Flow) -> bool:
        """macOS does not report closed sockets, so `ReusedPorts` looks at the datagrams."""
        return True

    def shorten(self, flow: Flow, link: DatagramLink) -> None:
        return None

    def adopt(self, flow: Flow, packet: Packet) -> bool:
        return False

    def expect(self, syn: Packet) -> object:
        return open_session(self._translation, syn, self._shortages)

    def release(self, syn: Packet) -> None:
        self.forward(syn.data)

    def release_for_sniffing(self, syn: Packet) -> None:
        raise AssertionError("there is no sniffing listener without offload")

    def origin(self, connection: socket.socket, peer: Endpoint) -> None:
        return None

    def identify(self, connection: socket.socket, peer: Endpoint) -> object:
        return peer[1]

    def give_up(self, identity: object) -> None:
        if isinstance(identity, int):
            self._translation.close(identity)

    def reply(self, packet: bytes, client: str) -> None:
        self._write(packet)

    def _write(self, packet: bytes) -> None:
        with contextlib.suppress(OSError):  # a loss is left to the sender, as on any link
            self._device.send(_HEADERS[packet[0] >> 4] + packet)


class Gateway:
    name: str
    addresses: tuple[TunAddress, ...]

    def __init__(self, router: Router, resolver: NameResolver, on_lost: Callable[[], None]) -> None:
        self._router, self._resolver, self._on_lost = router, resolver, on_lost
        self._loop = asyncio.get_running_loop()
        self._resources = contextlib.AsyncExitStack()
        self.relay_ports: list[int] = []
        self.lost = False

    async def open(self, mac: Mac, routes: Collection[Network]) -> None:
        """Nothing is routed into the device yet. After a failure, call `close`."""
        self._device, self.name = mac.open_utun()
        self._resources.enter_context(self._device)
        self._device.setblocking(False)
        ipv4, ipv6 = self.addresses = choose_addresses(routes, ipv6=True)
        await asyncio.to_thread(routes_darwin.configure, mac.run, self.name, self.addresses)
        listeners = [self._resources.enter_context(listen(each.own)) for each in self.addresses]
        ports = self.relay_ports = [listener.getsockname()[1] for listener in listeners]
        self._translation = Translation(pack(ipv4.own), ports[0], pack(ipv6.own), ports[1])
        self._path = DarwinPath(self._device, self._translation, self._router.table.shortages)
        self._intakes = Intakes(self._router, self._path, self.addresses)
        self._resources.push_async_callback(self._intakes.close)
        self._reused_ports = ReusedPorts(self._router.judge, self._intakes.udp)
        self._port_53 = Port53(self._resolver, self._path, self._intakes.tcp)
        self._resources.push_async_callback(self._port_53.close)
        for listener in listeners:
            accepting = AcceptLoop(listener, self._intakes.tcp.accept, warn_cannot_accept)
            self._resources.callback(accepting.stop)
        self._loop.add_reader(self._device.fileno(), self._read)
        self._resources.callback(self._loop.remove_reader, self._device.fileno())
        self._sweep()
        self._resources.callback(lambda: self._sweeper.cancel())

    async def close(self) -> None:
        await self._resources.aclose()

    def _read(self) -> None:
        packets = [
            packet
            for data in self._waiting_packets()
            if not self._path.forward(data) and (packet := parse(data))
        ]
        for packet in self._reused_ports.checked(packets):
            self._intakes.sort(packet, self._port_53.receive)

    def _waiting_packets(self) -> Iterator[bytes]:
        for _ in range(_READS_PER_TURN):
            try:
                frame = self._device.recv(_MAX_FRAME)
            except BlockingIOError:
                return
            except OSError:
                frame = b""
            if not frame:
                self.lost = True
                self._loop.remove_reader(self._device.fileno())
                self._on_lost()
                return
            yield frame[HEADER_SIZE:]

    def _sweep(self) -> None:
        self._sweeper: asyncio.TimerHandle = self._loop.call_later(1, self._sweep)
        self._translation.sweep()
