"""A netfilter queue: packets wait in their hook until the daemon lets them go on or drops them.

With no daemon, or a full queue, the kernel drops them. The flags that would let them pass instead
must never be set.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

from turnout.core import marks
from turnout.core.errors import Failure
from turnout.ext.packets import Packet, parse
from turnout.firewall.netlink import REQUEST, attribute, attributes, netfilter_socket

MAX_QUEUED = 8192

_PACKET, _VERDICT, _CONFIGURE = 0x300, 0x301, 0x302
_PACKET_HEADER, _VERDICT_HEADER, _MARK, _OUT_LINK, _PAYLOAD = 1, 2, 3, 6, 10
_POSTROUTING = 4
_COMMAND, _PARAMETERS, _MAX_LENGTH, _MASK, _FLAGS = 1, 2, 3, 4, 5
_BIND, _COPY_PACKET, _KEEP_SEGMENTS_JOINED = 1, 2, 4
_DROP, _REPEAT = 0, 4
_ACKNOWLEDGE, _ERROR = 4, 2
_SO_RCVBUFFORCE = 33
_BUFFER_BYTES = 16 << 20
_READS_PER_TURN = 64


class Queued(NamedTuple):
    packet: Packet
    id: bytes
    mark: int
    link: int  # the index of the link that it is routed to, or 0 before routing
    is_leaving: bool  # it has passed the forward or output chains


class Queue:
    def __init__(self, number: int, on_packet: Callable[[Queued], None]) -> None:
        self._number, self._on_packet = number, on_packet
        self._socket = netfilter_socket()
        flags = _KEEP_SEGMENTS_JOINED.to_bytes(4)
        settings = (
            attribute(_COMMAND, bytes([_BIND, 0, 0, 0]))
            + attribute(_PARAMETERS, struct.pack("!IB", 0xFFFF, _COPY_PACKET))
            + attribute(_MAX_LENGTH, MAX_QUEUED.to_bytes(4))
            + attribute(_MASK, flags)
            + attribute(_FLAGS, flags)
        )
        try:
            with contextlib.suppress(PermissionError):  # in a user namespace
                self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
            self._send(_CONFIGURE, settings, _ACKNOWLEDGE)
            kind, code = struct.unpack_from("=4xH10xi", self._socket.recv(1 << 17))
            if kind == _ERROR and code:
                raise OSError(-code, f"error {-code}")
        except OSError as error:
            self._socket.close()
            raise Failure(
                f"cannot open netfilter queue {number} ({error.strerror}). It needs the kernel's "
                "nfnetlink_queue, and no other program may use that number"
            ) from None
        self._socket.setblocking(False)
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._read)

    def repeat(self, queued: Queued, mark: int) -> None:
        """Lets the packet meet its hook again, with that mark."""
        mark |= queued.mark & ~marks.MASK
        self._judge(queued.id, _REPEAT, attribute(_MARK, mark.to_bytes(4)))

    def drop(self, queued: Queued) -> None:
        self._judge(queued.id, _DROP)

    def close(self) -> None:
        """What still waits is dropped."""
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                message = self._socket.recv(1 << 17)
            except BlockingIOError:
                return
            except OSError:  # some were dropped for lack of room, and their senders try again
                continue
            if struct.unpack_from("=H", message, 4)[0] != _PACKET:
                continue  # a verdict came too late: the packet went with its link
            fields = attributes(message[20:])
            number, hook = fields[_PACKET_HEADER][:4], fields[_PACKET_HEADER][6]
            if packet := _parse_copy(fields.get(_PAYLOAD, b"")):
                mark = int.from_bytes(fields.get(_MARK, b""))
                link = int.from_bytes(fields.get(_OUT_LINK, b""))
                self._on_packet(Queued(packet, number, mark, link, hook == _POSTROUTING))
            else:
                self._judge(number, _DROP)

    def _judge(self, number: bytes, verdict: int, extra: bytes = b"") -> None:
        self._send(_VERDICT, attribute(_VERDICT_HEADER, verdict.to_bytes(4) + number) + extra)

    def _send(self, kind: int, fields: bytes, flags: int = 0) -> None:
        header = struct.pack("=IHHII2x", 20 + len(fields), kind, REQUEST | flags, 0, 0)
        self._socket.send(header + self._number.to_bytes(2) + fields)


def _parse_copy(data: bytes) -> Packet | None:
    """The kernel cuts short the copy of a run of segments that is over 64 KiB."""
    if (packet := parse(data)) or len(data) < 0xFF00:
        return packet
    if data[0] >> 4 == 6:
        return parse(data[:4] + (len(data) - 40).to_bytes(2) + data[6:])
    return parse(data[:2] + len(data).to_bytes(2) + data[4:])
