"""What the TCP and UDP intakes need of the system."""

import socket
from collections.abc import Sequence
from typing import Protocol

from turnout.core.addresses import Endpoint
from turnout.core.protocols import DatagramLink, Refusal, Refused
from turnout.ext.packets import Packet
from turnout.ext.translation import Translation
from turnout.router.datagrams import Shortcut
from turnout.router.flow import Flow
from turnout.router.shares import Shortages, fits, shortage

Ends = tuple[str, int, str, int]

MAX_SESSIONS = 64_512  # one for each port from 1024 up


class KernelPath(Protocol):
    @property
    def offload(self) -> bool:
        """Whether TCP and UDP flows are handed to the kernel."""

    def offloads_tcp(self, flow: Flow) -> bool:
        """`offload`, or else whether this connection cannot be carried through the TUN."""

    def can_carry(self, flow: Flow) -> bool:
        """Whether the kernel has a way out for a judged flow's route."""

    def hand_off(self, flow: Flow, packets: Sequence[Packet]) -> bool:
        """Sends on a judged flow's first packets, if the kernel can carry it. May refuse it."""

    def watch_socket(self, flow: Flow) -> bool:
        """Has a UDP flow judged again once another socket takes its port.

        False if that may have happened already: the datagrams that it holds must not be sent.
        """

    def shorten(self, flow: Flow, link: DatagramLink) -> Shortcut | None:
        """A native way between the TUN and the link for a judged UDP flow, if there is one."""

    def adopt(self, flow: Flow, packet: Packet) -> bool:
        """Lets a connection met in mid-stream go on, if it is known to be direct."""

    def expect(self, syn: Packet) -> object:
        """Prepares for the connection to reach the listener, and returns its identity there."""

    def release(self, syn: Packet) -> None:
        """Lets an expected SYN through to the listener."""

    def release_for_sniffing(self, syn: Packet) -> None:
        """Lets a SYN through to the sniffing listener. Only with `offload`."""

    def origin(self, connection: socket.socket, peer: Endpoint) -> Ends | None:
        """The ends that the client meant. None unless the connection was redirected."""

    def identify(self, connection: socket.socket, peer: Endpoint) -> object: ...

    def give_up(self, identity: object) -> None: ...

    def reply(self, packet: bytes, client: str) -> None: ...


def open_session(translation: Translation, syn: Packet, shortages: Shortages) -> int:
    """Takes one of the portable path's TCP sessions, which can outlast their flows by hours.

    Returns the port that the listener will see.
    """
    total = translation.count
    if fits(syn.source, translation.held_by(syn), total, MAX_SESSIONS):
        return translation.open(syn)
    shortages.report(why := shortage(syn.source, "TCP sessions", total, MAX_SESSIONS))
    raise Refused(Refusal.OVERLOADED, why)
