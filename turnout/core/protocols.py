"""The interfaces between the parts. The daemon injects an implementation of each."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Protocol

from turnout.core.addresses import Endpoint
from turnout.core.facts import Transport
from turnout.core.verdict import Verdict


class Refusal(Enum):
    BLOCKED = "blocked"
    NODE_DOWN = "node down"
    UNSUPPORTED = "unsupported"  # the route lacks UDP, this address family or this network
    NO_SUCH_NAME = "no such name"
    NETWORK_UNREACHABLE = "network unreachable"
    HOST_UNREACHABLE = "host unreachable"
    CONNECTION_REFUSED = "connection refused"
    TIMED_OUT = "timed out"
    OVERLOADED = "overloaded"


class Refused(Exception):
    """A flow cannot take its route. The message is for the user, and holds no secret."""

    def __init__(self, refusal: Refusal, message: str) -> None:
        super().__init__(message)
        self.refusal = refusal


class Stream(NamedTuple):
    """A connected, non-blocking socket that no event loop watches, and bytes read off it early."""

    socket: socket.socket
    unread: bytes = b""


class Outlet(NamedTuple):
    """A SOCKS5 port on loopback that leads to a node."""

    node: str
    port: int
    login: bytes  # all that is sent ahead of the request

    def __repr__(self) -> str:
        return f"Outlet({self.node!r}, {self.port})"


class Carrier(Protocol):
    """Whatever moves a flow's bytes. Counts are from the client's side and outlast `close`."""

    @property
    def sent(self) -> int: ...

    @property
    def received(self) -> int: ...

    def close(self) -> None: ...


DatagramHandler = Callable[[bytes, str, int], None]  # payload, the sender's host and port


class DatagramLink(Protocol):
    """One outside UDP port, good for any number of destinations."""

    @property
    def closed(self) -> bool: ...

    def send(self, payload: bytes, host: str, port: int) -> None:
        """Sends or drops, never queues. Raises `Refused` for what can never be delivered."""

    def close(self) -> None: ...


class Dialer(Protocol):
    """A way out: direct, or through one node. Every failure is a `Refused`."""

    @property
    def name(self) -> str:
        """`direct`, or the node's name."""

    @property
    def takes_names(self) -> bool:
        """Whether hosts may be names, which the far end resolves."""

    @property
    def ipv6(self) -> bool: ...

    @property
    def dns_servers(self) -> Sequence[str]:
        """The addresses of the node's own resolvers, if it names any."""

    def describe(self) -> str: ...

    def check(self, host: str, transport: Transport) -> None:
        """Refuses, without I/O, what this route is known not to carry right now."""

    def suspect(self) -> None:
        """Notes that a flow ended with no answer, so that the node's health gets a look."""

    async def connect(self, hosts: Sequence[str], port: int) -> Stream:
        """Connects to one of `hosts`, which are alternatives in order of preference."""

    async def open_datagrams(self, on_datagram: DatagramHandler) -> DatagramLink: ...


@dataclass(frozen=True, slots=True)
class NameRoute:
    """How a name is asked: by the route that its traffic takes."""

    route: str  # `direct`, `block`, a node's name, or `tunnel` when no node is selected
    claimed: bool  # a user's rule chose the route, so the name is not left to the local resolver
    portal: bool = False  # asked of the network's own servers, whose answers are kept apart
    relayed: bool = False  # a resolver asks for one program, and must not cache it for the others
    on_reply: Callable[[], None] | None = None  # to be called once, before the asker gets a reply
    # For a tunnelled name: whether the asker's traffic to all these addresses of it goes direct.
    goes_direct: Callable[[Sequence[str]], bool] | None = field(default=None, compare=False)
    verdict: Verdict | None = field(default=None, compare=False)  # what chose the route
    # Lends the name addresses that put off its look-up.
    stand_ins: Callable[[], Sequence[str]] | None = field(default=None, compare=False)
    # They only save time, so they are wanted only if the node may resolve the name.
    is_for_node: bool = field(default=False, compare=False)


class Routes(Protocol):
    async def route_name(
        self, name: str, asker: Endpoint | None, transport: Transport
    ) -> NameRoute:
        """The route for a query that came from `asker` over `transport`."""

    def dialer(self, route: str) -> Dialer:
        """Raises `Refused` for `block`, and for a node that does not exist."""


@dataclass(frozen=True, slots=True)
class Answer:
    name: str  # the name that was asked
    aliases: tuple[str, ...]  # the CNAME chain that led from it to the addresses
    addresses: tuple[str, ...]
    ttl: int  # as served
    cover_names: tuple[str, ...] = ()  # public names from its ECH configs
    asker: str = field(default="", compare=False)  # the address that what is learned is charged to
    is_from_dns: bool = True  # only a query may have been made to follow another name's CNAME


class AnswerObserver(Protocol):
    async def observe(self, answer: Answer) -> None:
        """Awaited before a client gets an answer, a cached one too, unless it is `Steady`."""


class Families(Protocol):
    """Says when one family's addresses of a name are withheld, since a rule claims the other's."""

    def may_withhold(self, name: str, asker: str, own: Sequence[str]) -> bool:
        """Whether the other family is worth a look-up."""

    def withholds(self, name: str, asker: str, own: Sequence[str], other: Sequence[str]) -> bool:
        """Whether `own` are withheld, given the addresses of the `other` family."""


class Steady(NamedTuple):
    """For this long, a repeated query takes the same route and teaches the router nothing."""

    seconds: float
    on_repeat: Callable[[], None] | None = None  # notes that the name is the latest one asked


class Resolver(Protocol):
    async def addresses(self, name: str, route: NameRoute, asker: str = "") -> Sequence[str]:
        """IPv4 first, and never empty: raises `Refused` when there is none.

        `asker` is the client whose share of the queries it takes, unless it is the daemon's own.
        """

    async def nearby(self, name: str, route: NameRoute, asker: str = "") -> Sequence[str]:
        """Asks directly for a name that was resolved by `route`. Empty if that adds nothing."""

    def may_leave_to_node(self, name: str, route: NameRoute) -> bool:
        """Whether the route's node takes names, and no setting says how this one is resolved."""

    def cached(self, name: str, route: NameRoute) -> tuple[Sequence[str], float]:
        """What `addresses` would give without asking anyone, and for how many seconds more."""

    def check_ready(self) -> None:
        """Before answers are repeated natively: notices the changes that nobody announces."""

    def describe(self, name: str, route: NameRoute) -> str:
        """Which servers would be asked, and by what route."""


@dataclass(frozen=True, slots=True)
class Exit:
    """A link by which the kernel itself carries a node's traffic."""

    link: str
    mark: int  # packets with this mark are routed into the link
    mtu: int
    is_foreign: bool = False  # another program's, so it carries other traffic too
