"""What is known about a flow.

A fact is known (it has a value), absent (`None`: there is none to find) or `UNKNOWN` (not fetched
yet, contested, or its look-up failed). Addresses are text as `inet_ntop` writes it, never
IPv4-mapped; names are lower-case punycode with no trailing dot.
"""

from dataclasses import dataclass
from enum import Enum, IntFlag
from typing import Final

from turnout.core.terms import APP_PROTOCOLS as APP_PROTOCOLS
from turnout.core.terms import AppProtocol as AppProtocol
from turnout.core.terms import Transport as Transport


class Unknown(Enum):
    UNKNOWN = "unknown"

    def __repr__(self) -> str:
        return "UNKNOWN"


UNKNOWN: Final = Unknown.UNKNOWN


class Fact(IntFlag):
    """The facts that a decision can still depend on."""

    PORT = 1
    TRANSPORT = 2
    SOURCE = 4
    MAC = 8
    OWNER = 16
    NAME = 32
    ADDRESS = 64
    LIST = 128  # a set that has not loaded, which no look-up on the flow can supply
    SOURCE_PORT = 256
    PROTOCOL = 512
    CIRCUMSTANCES = 4096  # the time or the network, which no look-up on the flow can supply either


@dataclass(slots=True)
class Facts:
    name: str | Unknown | None = None
    address: str | Unknown | None = None
    port: int | Unknown | None = None
    transport: Transport | Unknown | None = None
    source: str | Unknown | None = None
    mac: str | Unknown | None = None  # lower-case, with colons
    owner: frozenset[str] | Unknown | None = None  # the keys of the owner tests that hold
    # The client gave the name, not the address: `private` tests the name, and `no-resolve`
    # rules do not see the address.
    by_name: bool = False
    source_port: int | Unknown | None = None
    protocol: AppProtocol | Unknown | None = None  # what the first bytes show
