"""What every system's gateway has: its listeners, and the sorting of what the TUN brings."""

import logging
import socket
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from turnout.core.addresses import Endpoint, as_address, family_of
from turnout.core.errors import Failure
from turnout.core.verdict import DIRECT
from turnout.ext.packets import Packet, parse
from turnout.fastpath.leases import Leases
from turnout.router.datagrams import Association
from turnout.router.flow import Flow
from turnout.router.router import Router
from turnout.router.shares import FairCache, Shares
from turnout.tun.addressing import TunAddress
from turnout.tun.crafting import MAX_UDP_PAYLOAD, Reassembler, datagram, port_unreachable
from turnout.tun.path import Ends, KernelPath
from turnout.tun.portless import PortlessIntake
from turnout.tun.tcp import TcpIntake

MAX_SOCKETS = 16_384

BACKLOG = 4096
MAX_EXPECTED = 4096
COMPARED_BYTES = 1024
TRANSIT_SECONDS = 1.0  # by then a packet that has not come out of the TUN was dropped on its way
_NOT_UNICAST = ("ff", "fe80:", "255.255.255.255", *(f"{first}." for first in range(224, 240)))

log = logging.getLogger(__name__)


class UdpIntake:
    """Takes UDP from the TUN, with one association for each client socket."""

    def __init__(self, router: Router, path: KernelPath) -> None:
        self._router, self._path = router, path
        self._sockets: dict[Endpoint, _ClientSocket] = {}
        self._shares = Shares("UDP mappings", MAX_SOCKETS, router.table.shortages)

    def receive(self, packet: Packet, judged: Flow | None = None) -> None:
        client = packet.source, packet.source_port
        if judged is not None:
            self._end_if_other_route(judged)
        known = self._sockets.get(client)
        if known is None:
            if not self._shares.admits(packet.source):
                destination = packet.destination, packet.destination_port
                self._path.reply(port_unreachable(client, destination, packet.payload), client[0])
                return
            known = _ClientSocket(self._router, self._path, client, lambda: self._forget(client))
            self._sockets[client] = known
            self._shares.take(packet.source)
        known.send(packet, judged)

    def association_of(self, client: Endpoint) -> Association | None:
        known = self._sockets.get(client)
        return known.association if known else None

    def expect(self, judged: Flow) -> None:
        """Keeps an earlier socket's flow from taking the datagram, or going on directly.

        A tunnelled one lasts until that arrives, since the datagrams ahead of it are its own.
        """
        association = self.association_of(judged.client)
        earlier = association and association.flow_to(judged.host, judged.port)
        if earlier and earlier.route == DIRECT:
            self._end_if_other_route(judged)
        elif association and earlier and earlier.route != judged.route:
            association.close_shortcut(judged.host, judged.port)

    def _end_if_other_route(self, judged: Flow) -> None:
        """Ends what an earlier socket on the same port has left, unless its route is the same."""
        if known := self._sockets.get(judged.client):
            known.association.drop_if_other_route(judged)

    def close(self) -> None:
        for client in list(self._sockets):
            self._forget(client)

    def _forget(self, client: Endpoint) -> None:
        if known := self._sockets.pop(client, None):
            known.association.close()
            self._shares.give_back(client[0])


class _ClientSocket:
    def __init__(
        self, router: Router, path: KernelPath, client: Endpoint, on_empty: Callable[[], None]
    ) -> None:
        self._path, self._client = path, client
        self.association: Association = Association(
            router,
            "tun",
            client,
            self._reply,
            None,
            divert=self._divert,
            shorten=path.shorten,
            on_refused=self._refuse,
            on_released=self._forget_originals,
            on_empty=on_empty,
        )
        # The packets behind held payloads. Handed on whole, they keep their TTL and ECN bits.
        self._originals: dict[Endpoint, dict[bytes, Packet]] = {}

    def send(self, packet: Packet, judged: Flow | None) -> None:
        host, port, payload = packet.destination, packet.destination_port, packet.payload
        if self.association.send(payload, host, port, judged) and self._path.offload:
            self._originals.setdefault((host, port), {})[payload] = packet

    def _forget_originals(self, flow: Flow) -> None:
        self._originals.pop((flow.host, flow.port), None)

    def _divert(self, flow: Flow, held: list[bytes]) -> bool:
        if not self._path.watch_socket(flow):
            return True
        if not self._path.offload:
            return False
        originals = self._originals.get((flow.host, flow.port), {})
        packets = [
            originals.get(payload) or parse(datagram(self._client, (flow.host, flow.port), payload))
            for payload in held
        ]
        return self._path.hand_off(flow, [packet for packet in packets if packet])

    def _reply(self, payload: bytes, host: str, port: int) -> None:
        same_family = (":" in host) == (":" in self._client[0])
        if same_family and len(payload) <= MAX_UDP_PAYLOAD and as_address(host):
            self._path.reply(datagram((host, port), self._client, payload), self._client[0])

    def _refuse(self, flow: Flow, payload: bytes) -> None:
        error = port_unreachable(self._client, (flow.host, flow.port), payload)
        self._path.reply(error, self._client[0])


class _Expected(NamedTuple):
    flow: Flow
    payload: bytes
    since: float


class Intakes:
    def __init__(
        self,
        router: Router,
        path: KernelPath,
        addresses: Iterable[TunAddress],
        leases: Leases | None = None,
    ) -> None:
        self.tcp = TcpIntake(router, path, leases)
        self.udp = UdpIntake(router, path)
        self._portless = PortlessIntake(router, path)
        self._fragments = Reassembler()
        self._expected: FairCache[tuple[int, Ends], _Expected] = FairCache(MAX_EXPECTED)
        self._own = frozenset(str(each) for address in addresses for each in address.network)

    def expect(self, packet: Packet, flow: Flow) -> None:
        """Keeps what is known of a flow whose packet is on its way to the TUN."""
        if packet.protocol == socket.IPPROTO_UDP:
            self.udp.expect(flow)
        if flow.protocol is None:
            known = _Expected(flow, packet.payload[:COMPARED_BYTES], time.monotonic())
            self._expected.put(packet.source, (packet.protocol, packet.ends), known)

    def awaits_tunnelled(self, packet: Packet) -> bool:
        """Whether a datagram with the same ends, and not direct, has yet to come out of the TUN."""
        known = self._expected.get(packet.source, (packet.protocol, packet.ends))
        if known is None or known.flow.route == DIRECT:
            return False
        return time.monotonic() < known.since + TRANSIT_SECONDS

    def expected(self, packet: Packet) -> Flow | None:
        """The flow that this very packet was judged for. It may be the first of a run."""
        key = packet.protocol, packet.ends
        known = self._expected.get(packet.source, key)
        if known is None or not known.payload.startswith(packet.payload[:COMPARED_BYTES]):
            return None
        self._expected.pop(packet.source, key)
        return known.flow

    def sort(self, packet: Packet, take_dns: Callable[[Packet], None] | None = None) -> None:
        if take_dns and packet.destination_port == 53:
            take_dns(packet)
        elif packet.destination in self._own or packet.destination.startswith(_NOT_UNICAST):
            return
        elif packet.is_fragment:
            if whole := self._fragments.add(packet):
                self.sort(whole, take_dns)
        elif packet.protocol == socket.IPPROTO_TCP:
            self.tcp.receive(packet, self.expected(packet))
        elif packet.protocol == socket.IPPROTO_UDP:
            self.udp.receive(packet, self.expected(packet))
        else:
            self._portless.receive(packet)

    async def close(self) -> None:
        self._portless.close()
        self.udp.close()
        await self.tcp.close()


def listen(address: str) -> socket.socket:
    try:
        listener = socket.create_server((address, 0), family=family_of(address), backlog=BACKLOG)
    except OSError as error:
        raise Failure(f"cannot listen on the TUN's address {address}: {error}") from None
    listener.setblocking(False)
    return listener


def warn_cannot_accept(error: OSError) -> None:
    log.warning("cannot accept captured connections for now: %s", error.strerror)
