"""Takes its verdict from a relayed UDP flow when another sender has its ports.

For a system that does not report closed sockets. Where the program decided the route, the port's
socket is looked up once for each batch of datagrams. Where a hello did, a new one is watched for.
"""

import functools
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from turnout.apps.process_model import Socket
from turnout.core.verdict import DIRECT
from turnout.ext.packets import Packet
from turnout.router.flow import Flow
from turnout.router.judge import Judge
from turnout.tun.intakes import UdpIntake
from turnout.tun.path import Ends

_SPARE_ENTRIES = 1024
# The first byte's high half and the version, in an Initial packet of QUIC 1 and of QUIC 2.
_INITIALS = ((0xC, b"\0\0\0\1"), (0xD, b"\x6b\x33\x43\xcf"))


@dataclass(slots=True)
class _Sender:
    socket: Socket | None
    is_past_hello: bool = False


class ReusedPorts:
    def __init__(self, judge: Judge, udp: UdpIntake) -> None:
        self._judge, self._udp = judge, udp
        self._senders: dict[Ends, _Sender] = {}
        self._prune_at = _SPARE_ENTRIES

    def checked(self, packets: Sequence[Packet]) -> Iterator[Packet]:
        """Yields each packet once no other sender's flow would carry it.

        All must have been read already, so that each look-up is newer than they are.
        """
        socket_of = functools.cache(self._socket_of)
        for packet in packets:
            is_datagram = packet.protocol == socket.IPPROTO_UDP and not packet.is_fragment
            if is_datagram and packet.destination_port != 53:
                self._check(packet, socket_of)
            yield packet
        if len(self._senders) > self._prune_at:
            self._senders = {ends: each for ends, each in self._senders.items() if self._flow(ends)}
            self._prune_at = 2 * len(self._senders) + _SPARE_ENTRIES

    def _check(self, packet: Packet, socket_of: Callable[[Ends], Socket | None]) -> None:
        ends, payload = packet.ends, packet.payload
        flow, sender = self._flow(ends), self._senders.get(ends)
        is_hello = bool(payload) and (payload[0] >> 4, payload[1:5]) in _INITIALS
        if flow is None or sender is None or _is_stale(flow, sender, is_hello, ends, socket_of):
            if flow is not None and (association := self._udp.association_of(flow.client)):
                association.judge_afresh(flow.host, flow.port)
            snapshot = self._judge.snapshot
            tests_owners = snapshot.rule_keys or snapshot.pins
            sender = self._senders[ends] = _Sender(socket_of(ends) if tests_owners else None)
        if payload[:1] < b"\x80":  # a client sends no Initial packet after one with a short header
            sender.is_past_hello = True

    def _flow(self, ends: Ends) -> Flow | None:
        association = self._udp.association_of(ends[:2])
        return association.flow_to(*ends[2:]) if association else None

    def _socket_of(self, ends: Ends) -> Socket | None:
        return self._judge.owners.socket_of("udp", ends[:2], ends[2:])


def _is_stale(
    flow: Flow,
    sender: _Sender,
    is_hello: bool,
    ends: Ends,
    socket_of: Callable[[Ends], Socket | None],
) -> bool:
    if is_hello and sender.is_past_hello and flow.depends_on_socket:
        return True
    if flow.owner_keys is None:
        return False
    if (current := socket_of(ends)) is None:  # it has closed, and may have been anyone's
        return flow.route == DIRECT and flow.owner is not None
    return current != sender.socket
