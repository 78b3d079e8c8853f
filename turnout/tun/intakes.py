"""What every system's gateway has: its listeners, and the sorting of what the TUN brings."""

import socket
from collections.abc import Callable, Iterable

from turnout.core.addresses import Endpoint, family_of
from turnout.core.errors import Failure
from turnout.ext.packets import Packet
from turnout.router.fair_cache import FairCache
from turnout.router.flow import Flow
from turnout.router.router import Router
from turnout.tun.addressing import TunAddress
from turnout.tun.fragments import Reassembler
from turnout.tun.path import Ends, KernelPath
from turnout.tun.portless import PortlessIntake
from turnout.tun.tcp import TcpIntake
from turnout.tun.udp import UdpIntake

BACKLOG = 4096
MAX_EXPECTED = 4096
ACCEPT_PAUSE = 0.1
_ACCEPTS_PER_TURN = 64
_NOT_UNICAST = ("ff", "fe80:", "255.255.255.255", *(f"{first}." for first in range(224, 240)))

Take = Callable[[socket.socket, Endpoint], None]


class Intakes:
    def __init__(self, router: Router, path: KernelPath, addresses: Iterable[TunAddress]) -> None:
        self.tcp = TcpIntake(router, path)
        self._udp = UdpIntake(router, path)
        self._portless = PortlessIntake(router, path)
        self._fragments = Reassembler()
        self._expected: FairCache[tuple[int, Ends], Flow] = FairCache(MAX_EXPECTED)
        self._own = frozenset(str(each) for address in addresses for each in address.network)

    def expect(self, packet: Packet, flow: Flow) -> None:
        """Keeps what is known of a flow whose packet is on its way to the TUN."""
        if packet.protocol == socket.IPPROTO_UDP:
            self._udp.end_if_other_route(flow)
        if flow.protocol is None:
            self._expected.put(packet.source, (packet.protocol, packet.ends), flow)

    def expected(self, packet: Packet) -> Flow | None:
        return self._expected.pop(packet.source, (packet.protocol, packet.ends))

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
            self._udp.receive(packet, self.expected(packet))
        else:
            self._portless.receive(packet)

    async def close(self) -> None:
        self._portless.close()
        self._udp.close()
        await self.tcp.close()


def listen(address: str) -> socket.socket:
    try:
        listener = socket.create_server((address, 0), family=family_of(address), backlog=BACKLOG)
    except OSError as error:
        raise Failure(f"cannot listen on the TUN's address {address}: {error}") from None
    listener.setblocking(False)
    return listener


def accept_some(listener: socket.socket, take: Take) -> OSError | None:
    """Returns the error, such as a lack of descriptors, that calls for a pause."""
    for _ in range(_ACCEPTS_PER_TURN):
        try:
            connection, peer = listener.accept()
        except BlockingIOError:
            break
        except ConnectionError:
            continue
        except OSError as error:
            return error
        take(connection, peer[:2])
    return None
