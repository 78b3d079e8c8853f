"""Rules and their conditions. `str()` of either is its canonical spelling."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from itertools import groupby
from typing import Final, Literal

from turnout.core.facts import AppProtocol, Transport
from turnout.core.verdict import DIRECT, TUNNEL, Mode

Network = IPv4Network | IPv6Network
NameKind = Literal["suffix", "full", "sub", "keyword", "regexp"]

# Written bare, these are not host names.
RESERVED_WORDS: Final = frozenset(
    {"tcp", "udp", "private", "not", "no-resolve", "direct", "block", "tunnel", "and", "or"}
)

NETWORK_SETS: Final = ("geoip:", "asn:")  # how the references start that hold only networks

DAYS: Final = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")

_NEEDS_QUOTES = re.compile(r"""[\s"'→]|->""")


def _quoted(value: str) -> str:
    return '"' + value.replace('"', '""') + '"' if _NEEDS_QUOTES.search(value) else value


def _show_network(network: Network) -> str:
    return str(network.network_address if network.prefixlen == network.max_prefixlen else network)


def _show_ports(ranges: tuple[tuple[int, int], ...]) -> str:
    return ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in ranges)


@dataclass(frozen=True, slots=True)
class NameIs:
    kind: NameKind
    value: str

    def __str__(self) -> str:
        if self.kind != "suffix":
            return f"{self.kind}:{_quoted(self.value)}"
        return f"domain:{self.value}" if self.value in RESERVED_WORDS else self.value


@dataclass(frozen=True, slots=True)
class AddressIn:
    network: Network

    def __str__(self) -> str:
        return _show_network(self.network)


@dataclass(frozen=True, slots=True)
class SourceIn:
    network: Network

    def __str__(self) -> str:
        return f"from:{_show_network(self.network)}"


@dataclass(frozen=True, slots=True)
class MacIs:
    mac: str

    def __str__(self) -> str:
        return f"from:{self.mac}"


@dataclass(frozen=True, slots=True)
class DeviceIs:
    name: str
    # Any of them must hold. They are filled in when the configuration is read.
    members: tuple[MacIs | SourceIn, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        return f"from:{_quoted(self.name)}"


@dataclass(frozen=True, slots=True)
class PortIn:
    ranges: tuple[tuple[int, int], ...]  # inclusive, sorted and apart

    def __str__(self) -> str:
        return f"port:{_show_ports(self.ranges)}"


@dataclass(frozen=True, slots=True)
class SourcePortIn:
    ranges: tuple[tuple[int, int], ...]  # as in `PortIn`

    def __str__(self) -> str:
        return f"source-port:{_show_ports(self.ranges)}"


@dataclass(frozen=True, slots=True)
class ProtocolIn:
    protocols: tuple[AppProtocol, ...]  # sorted

    def __str__(self) -> str:
        return "protocol:" + ",".join(self.protocols)


@dataclass(frozen=True, slots=True)
class TransportIs:
    transport: Transport

    def __str__(self) -> str:
        return self.transport


@dataclass(frozen=True, slots=True)
class OwnerIs:
    key: str  # such as `app:curl`; holds when it is in `Facts.owner`

    def __str__(self) -> str:
        kind, _, value = self.key.partition(":")
        return f"{kind}:{_quoted(value)}"


@dataclass(frozen=True, slots=True)
class InSet:
    reference: str  # `geosite:google@ads`, `geoip:de`, `asn:64496` or `list:NAME`

    def __str__(self) -> str:
        return self.reference


@dataclass(frozen=True, slots=True)
class Private:
    def __str__(self) -> str:
        return "private"


@dataclass(frozen=True, slots=True)
class TimeIn:
    # Minutes from midnight, without the end. An end before its start is on the next day.
    ranges: tuple[tuple[int, int], ...]

    def __str__(self) -> str:
        return "time:" + ",".join(
            "-".join(f"{minute // 60:02}:{minute % 60:02}" for minute in ends)
            for ends in self.ranges
        )


@dataclass(frozen=True, slots=True)
class DayIn:
    days: tuple[int, ...]  # sorted; 0 is Monday

    def __str__(self) -> str:
        shown = []
        for _, pairs in groupby(enumerate(self.days), lambda pair: pair[1] - pair[0]):
            run = [DAYS[day] for _, day in pairs]
            shown += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
        return "day:" + ",".join(shown)


@dataclass(frozen=True, slots=True)
class OnNetwork:
    names: tuple[str, ...]  # sorted; any of them

    def __str__(self) -> str:
        return "network:" + ",".join(self.names)


Test = (
    NameIs
    | AddressIn
    | SourceIn
    | MacIs
    | DeviceIs
    | PortIn
    | SourcePortIn
    | ProtocolIn
    | TransportIs
    | OwnerIs
    | InSet
    | Private
    | TimeIn
    | DayIn
    | OnNetwork
)


@dataclass(frozen=True, slots=True)
class Not:
    test: Test

    def __str__(self) -> str:
        return f"not {self.test}"


@dataclass(frozen=True, slots=True)
class AllOf:
    parts: tuple[Test | Not, ...]

    def __str__(self) -> str:
        return " ".join(map(str, self.parts))


Condition = Test | Not | AllOf


def parts_of(condition: Condition) -> tuple[Test | Not, ...]:
    return condition.parts if isinstance(condition, AllOf) else (condition,)


def leaves_of(condition: Condition) -> Iterator[Test]:
    for part in parts_of(condition):
        yield part.test if isinstance(part, Not) else part


@dataclass(frozen=True, slots=True)
class Rule:
    condition: Condition
    action: str | None = None  # None: the mode's
    no_resolve: bool = False
    # Always derived, so that `dataclasses.replace` cannot leave it stale.
    text: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        arrow = "" if self.action is None else f" -> {_quoted(self.action)}"
        object.__setattr__(self, "text", self.condition_text + arrow)

    def __str__(self) -> str:
        return self.text

    @property
    def condition_text(self) -> str:
        return f"{self.condition} no-resolve" if self.no_resolve else str(self.condition)

    @property
    def sets(self) -> tuple[str, ...]:
        tests = leaves_of(self.condition)
        return tuple(dict.fromkeys(test.reference for test in tests if isinstance(test, InSet)))

    @property
    def owners(self) -> tuple[str, ...]:
        tests = leaves_of(self.condition)
        return tuple(dict.fromkeys(test.key for test in tests if isinstance(test, OwnerIs)))

    @property
    def devices(self) -> tuple[DeviceIs, ...]:
        return tuple(test for test in leaves_of(self.condition) if isinstance(test, DeviceIs))

    def action_in(self, mode: Mode) -> str:
        return self.action or listed_action(mode)


def listed_action(mode: Mode) -> str:
    """Of a rule that names none."""
    return DIRECT if mode == "exclusive" else TUNNEL


def default_action(mode: Mode) -> str:
    return TUNNEL if mode == "exclusive" else DIRECT
