"""The types that pass between the native TCP fast path and Python."""

import socket
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from turnout.ext.classifier import NativeClassifier


class Ingress(IntEnum):
    SOCKS = 0
    REDIRECTED = 1  # by the firewall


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
    own_ports: Collection[int]
    mark: int | None  # for the sockets that it opens
    redirect_mark: int  # what a redirected connection must carry, within the mask
    mark_mask: int


class NewLink(Protocol):
    """A `Link` that may have ended before Python hears of it."""

    done: Callable[[], object] | None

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

    def note_named(self, address: bytes, named: bool) -> None:
        """An address has gained its first name, or lost its last. Its flows are handed over."""

    def leave_room(self, flows: int) -> None:
        """How many more flows may open."""

    def catch_up(self) -> None:
        """Reports at once what has happened so far."""
