"""The portable path alone: the kernel carries no flow, and TCP is rewritten to a listener."""

import contextlib
import socket
from collections.abc import Sequence

from turnout.core.addresses import Endpoint
from turnout.core.protocols import DatagramLink
from turnout.ext.packets import Packet
from turnout.ext.translation import Translation
from turnout.router.flow import Flow
from turnout.router.shares import Shortages
from turnout.tun.sessions import open_session

HEADER_SIZE = 4
# A utun puts the address family before each packet, by macOS's numbers and in network order.
_HEADERS = {4: (2).to_bytes(HEADER_SIZE), 6: (30).to_bytes(HEADER_SIZE)}


class DarwinPath:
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

    def watch_socket(self, flow: Flow) -> None:
        """macOS does not report closed sockets."""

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
