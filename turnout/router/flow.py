"""One connection, or one destination of a UDP socket."""

from dataclasses import dataclass

from turnout.core.addresses import Endpoint
from turnout.core.facts import Facts, Transport
from turnout.core.protocols import Carrier
from turnout.core.verdict import BLOCK, Verdict


@dataclass(slots=True, eq=False)
class Flow:
    """Ingress fills in the first fields; the router keeps the rest."""

    ingress: str  # socks, http or tun
    transport: Transport
    client: Endpoint
    host: str  # as the client gave it: an address or a name
    port: int
    listener: Endpoint | None = None  # the proxy port that the client connected to

    id: int = 0
    started: float = 0.0
    facts: Facts | None = None
    verdict: Verdict | None = None
    route: str = BLOCK
    hosts: tuple[str, ...] = ()  # what to dial, in order of preference
    carrier: Carrier | None = None
