"""The types that pass between the native TCP fast path and Python."""

import socket
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import IntEnum
from ipaddress import IPv4Network, IPv6Network
from typing import Protocol

from turnout.core.addresses import Endpoint
from turnout.core.protocols import Outlet
from turnout.ext.classifier import NativeClassifier


class Ingress(IntEnum):
    SOCKS = 0
    REDIRECTED = 1  # by the firewall
    HTTP = 2
    MIXED = 3  # SOCKS or HTTP, until the first byte


class Access(IntEnum):
    """Whom the relay may serve without asking Python."""

    NOBODY = 0
    LOOPBACK = 1
    ANYBODY = 2


@dataclass(frozen=True, slots=True)
class Policy:
    classifier: NativeClassifier
    direct_rule: int  # the index of any rule whose action is direct
    sniffed_ports: Collection[int] | None  # None for all
    ports_for_any_name: Collection[int]  # where a node may be given a name that has no lease
    own_ports: Collection[int]
    stand_ins: tuple[IPv4Network, IPv6Network]  # only the router knows where these lead
    mark: int | None  # for the sockets that it opens
    redirect_mark: int  # what a redirected connection must carry, within the mask
    mark_mask: int


@dataclass(frozen=True, slots=True)
class Way:
    """How a leased flow is dialled."""

    outlet: Outlet | None = None  # None: directly
    address: str = ""  # in place of a name
    was_resolved: bool = False  # the rules needed that address
    has_fallback: bool = False  # if it fails or is slow, the router dials again


class NewLink(Protocol):
    """A `Link` that may have ended before Python hears of it."""

    done: Callable[[], object] | None
    # In place of `done`, if a nameless flow's first bytes may have a name. It is given the client's
    # socket, those bytes and the upstream's socket.
    on_hello: Callable[[socket.socket, bytes, socket.socket], None] | None

    @property
    def ended(self) -> bool: ...
    @property
    def sent(self) -> int: ...
    @property
    def received(self) -> int: ...
    def close(self) -> None: ...


@dataclass(slots=True)
class NewFlow:
    ingress: int
    client: tuple[str, int]
    listener: tuple[str, int]
    host: str
    port: int
    started: float
    sniffed: bool
    name: str | None
    nameless: bool  # a name could have changed the route, and none was found
    by_name: bool
    address: str | None  # that was dialled for a name
    was_resolved: bool
    was_expected: bool  # it had a flow's lease
    node: str | None
    link: NewLink | None  # None in a handover


@dataclass(slots=True)
class Handover:
    ingress: int
    socket: socket.socket
    peer: tuple[str, int]
    unread: bytes
    greeted: bool  # the SOCKS5 greeting has been read and answered
    request: NewFlow | None  # if it has been read
    answered: bool  # the client believes that it is connected
    error: int  # why dialling failed, or 0


class Acceptor(Protocol):
    """Controls the threads that accept, decide and dial. Used only from the relay's loop."""

    on_new_flows: Callable[[list[NewFlow]], None]  # in batches, and at each `catch_up`
    on_handover: Callable[[Handover], None]

    def listen(
        self, listener: socket.socket, ingress: Ingress, on_stalled: Callable[[OSError], None]
    ) -> bool:
        """Accepts until told to stop, or until it calls `on_stalled`. False if it cannot."""

    def stop_listening(self, listener: socket.socket) -> None:
        """Must come before the socket is closed."""

    def set_access(self, ingress: Ingress, access: Access) -> None: ...

    def suspend(self) -> None:
        """Hands everything over from now on. Each flow that it let through has been reported."""

    def resume(self, policy: Policy) -> None: ...

    def lease_action(self, rule: int, way: Way, seconds: float) -> None:
        """For each flow that gets the action of the rule with that index."""

    def lease_name(self, source: str, name: str, port: int, way: Way, seconds: float) -> None: ...

    def lease_flow(self, client: Endpoint, target: Endpoint, way: Way, seconds: float) -> None:
        """For one redirected connection."""

    def revoke_leases(self) -> None:
        """`suspend` does this too."""

    def note_named(self, address: bytes, named: bool) -> None:
        """An address has gained its first name, or lost its last. Its flows are handed over."""

    def leave_room(self, flows: int) -> None:
        """How many more flows may open."""

    def catch_up(self) -> None:
        """Reports at once what has happened so far."""
