"""One connection, or one destination of a UDP socket."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from turnout.apps.owners.lookup import Owner
from turnout.apps.process_model import Socket
from turnout.core.addresses import Endpoint
from turnout.core.facts import UNKNOWN, AppProtocol, Fact, Facts, Transport, Unknown
from turnout.core.protocols import Carrier, Refused
from turnout.core.verdict import BLOCK, DIRECT, Verdict

NO_FACTS = Fact(0)
NOT_JUDGED = Verdict(BLOCK, None, "default")
WEB_PORTS = (80, 443)  # where a client's next connection gives the server's name too
_NAME = int(Fact.NAME)
_OF_SOCKET = int(Fact.NAME | Fact.OWNER | Fact.PROTOCOL)


class DirectWay(NamedTuple):
    """How the kernel would have sent a captured flow, where the daemon's sockets go another way."""

    link: str | None  # None: the machine's routes or firewall would not let it out
    source: str = ""


USUAL_WAY, NO_WAY = DirectWay(""), DirectWay(None)


class _Ended(NamedTuple):
    sent: int
    received: int

    def close(self) -> None:
        """It is closed already."""


@dataclass(slots=True, eq=False)
class Flow:
    """Ingress fills in the first fields; the router keeps the rest."""

    ingress: str  # socks, http or tun
    transport: Transport
    client: Endpoint
    host: str  # as the client gave it: an address or a name
    port: int
    listener: Endpoint | None = None  # the proxy port that the client connected to
    protocol: str | None = None  # for what is neither TCP nor UDP, and has no port
    app_protocol: AppProtocol | Unknown | None = UNKNOWN  # if the ingress has seen the first bytes

    id: int = 0
    started: float = 0.0
    facts: Facts = field(default_factory=Facts)
    # While the name is unknown: what it may be, going by DNS answers. None stands for no name.
    possible_names: tuple[str | None, ...] = ()
    owner: Owner | None = None
    owner_keys: frozenset[str] | None = None  # the tests that its owner was put to
    doubts_names: bool = False  # they are no reason to skip sniffing, even if they agree
    tried: int = 0  # the bits of the facts that were looked for, found or not
    unsettled: Fact = NO_FACTS  # facts whose lack made the most protective candidate win
    addresses: tuple[str, ...] = ()  # what the name resolved to, if a rule needed that
    is_unlocated: bool = False  # its name decided its route, and its address could not be learned
    lookup_failure: Refused | None = None
    verdict: Verdict = NOT_JUDGED
    route: str = BLOCK  # direct, block, a node or a group, or tunnel when none is selected
    member: str | None = None  # of a group: the node that it was given, and keeps
    carrier: Carrier | None = None
    in_kernel: bool = False
    is_local: bool = False  # known to be this machine's, even if it has just lost the address
    was_queued: bool = False  # judged while the kernel held its packet, and so its socket
    link: int = 0  # the index of the one that its queued packet was routed to
    sender: Socket | None = None  # what had its port before it was judged, if that was noted
    is_checked_later: bool = False  # if it goes direct, the kernel holds its hello for the daemon
    direct_way: DirectWay = USUAL_WAY
    has_stand_in: bool = False  # `host` is a stand-in address, so only the daemon can carry it
    stands_for: str | None = None  # the name that it was lent to, if that is known

    # For reports only.
    way: str = ""  # what took it once it was decided: direct, a node, or block if it was refused
    taken: tuple[str, Verdict, bool] | None = None  # `route`, `verdict` and `in_pause` then
    in_pause: bool = False  # when it was last judged
    entered: tuple[int, int] | None = None  # the bytes sent and received that the totals hold
    seen_owner: Owner | None = None  # found although no rule asked
    was_sought: bool = False
    counted_app: str | None = None  # in the lasting totals; "" if it could not be found
    unclaimed: tuple[int, int] | None = None  # the bytes that those hold under no app yet

    def release_carrier(self) -> None:
        """Once it has ended. The log keeps the flow, and must not keep all that carried it."""
        if self.carrier is not None:
            self.carrier = _Ended(self.carrier.sent, self.carrier.received)

    def as_taken(self) -> "Flow":
        """The flow as it went. Judging it again leaves it with a route that it never took."""
        if self.taken is None or self.way in (BLOCK, self.node):
            return self
        route, verdict, in_pause = self.taken
        member = None if route == self.way else self.way
        return replace(
            self, route=route, member=member, verdict=verdict, in_pause=in_pause, unsettled=NO_FACTS
        )

    @property
    def overruled(self) -> Literal["paused", "lockdown"] | None:
        """What has set the verdict aside."""
        if self.verdict is NOT_JUDGED:
            return None
        if self.in_pause and self.route == DIRECT != self.verdict.action:
            return "paused"
        return "lockdown" if self.route == BLOCK and self.verdict.action == DIRECT else None

    @property
    def was_sniffed(self) -> bool:
        return bool(self.tried & _NAME)

    @property
    def depends_on_socket(self) -> bool:
        """Whether another socket with the same addresses and ports could get another verdict."""
        return bool(self.tried & _OF_SOCKET)

    @property
    def program(self) -> Owner | None:
        return self.owner if self.owner and self.owner.name else self.seen_owner

    @property
    def name(self) -> str | None:
        if isinstance(self.facts.name, str):
            return self.facts.name
        return next((name for name in reversed(self.possible_names) if name), None)

    @property
    def target(self) -> str:
        """The name or address that the client means."""
        return self.stands_for or self.host

    @property
    def node(self) -> str:
        return self.member or self.route

    @property
    def address(self) -> str | None:
        return self.facts.address if isinstance(self.facts.address, str) else None
