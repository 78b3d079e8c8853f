"""Records what the machine sends on its uplink, as its provider would see it."""

import socket
import struct
from typing import NamedTuple

ETH_P_ALL, ETH_P_IP, ETH_P_IPV6 = 0x0003, 0x0800, 0x86DD
SOL_PACKET, PACKET_STATISTICS, PACKET_IGNORE_OUTGOING = 263, 6, 23
SO_RCVBUFFORCE = 33
BUFFER_BYTES = 256 << 20


class Packet(NamedTuple):
    destination: str
    port: int | None  # for TCP and UDP
    data: bytes


def _parse(ethertype, data):
    if ethertype == ETH_P_IP:
        destination = socket.inet_ntop(socket.AF_INET, data[16:20])
        protocol, body = data[9], data[(data[0] & 15) * 4 :]
    else:
        destination = socket.inet_ntop(socket.AF_INET6, data[24:40])
        protocol, body = data[6], data[40:]
    has_ports = protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP)
    return Packet(destination, int.from_bytes(body[2:4]) if has_ports else None, data)


class Wire:
    """Taps the far end of the link, out of reach of the machine's firewall.

    The kernel queues the packets until a test asks, so no answer lags behind the traffic.
    """

    def __init__(self, router, link):
        self._packets = []
        self._tap = router.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        self._tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, BUFFER_BYTES)
        self._tap.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
        self._tap.setblocking(False)
        self._tap.bind((link, ETH_P_ALL))

    def packets(self):
        while True:
            try:
                data, (_, ethertype, *_) = self._tap.recvfrom(1 << 17)
            except BlockingIOError:
                break
            if ethertype in (ETH_P_IP, ETH_P_IPV6):
                self._packets.append(_parse(ethertype, data))
        _, dropped = struct.unpack("II", self._tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        assert dropped == 0, "the recorder missed packets, so it cannot rule out a leak"
        return list(self._packets)

    def close(self):
        self._tap.close()

    def take(self):
        """The packets so far, which are then forgotten."""
        taken, self._packets = self.packets(), []
        return taken

    def forget(self):
        self.take()

    def to(self, *addresses):
        """The destination and port of each packet sent to one of these addresses."""
        return [packet[:2] for packet in self.packets() if packet.destination in addresses]

    def shows(self, text):
        """Whether a packet held `text` in any case, as it is or in DNS's encoding of names."""
        plain = text.lower().encode()
        labels = b"".join(bytes([len(label)]) + label for label in plain.split(b"."))
        contents = (packet.data.lower() for packet in self.packets())
        return any(plain in data or labels in data for data in contents)
