"""What may pass, as one value. docs/security.md gives the same for each state in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from turnout.core.addresses import Endpoint
from turnout.core.errors import Failure
from turnout.core.facts import Transport
from turnout.core.protocols import Exit

Range = tuple[str, str]  # the first and the last address; no two touch or overlap

LIVE_TABLE = "turnout"  # steers, and dies with the daemon
PERSISTENT_TABLE = "turnout_guard"  # stays


@dataclass(frozen=True, slots=True)
class Capture:
    """Where the daemon listens in one address family."""

    network: str  # the TUN's subnet
    address: str
    relay_port: int
    sniff_port: int
    dns_port: int


@dataclass(frozen=True, slots=True)
class Steering:
    """The part of the policy that dies with the daemon."""

    tun: str
    captures: tuple[Capture, ...]
    gateway: bool  # False: only port 53 is captured
    offload: bool
    paused: bool = False
    tests_owners: bool = False  # a verdict may depend on the program or user
    # From before the daemon started, so that older connections are told apart.
    listening_ports: frozenset[int] = frozenset()
    client_udp_ports: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Guests:
    """The other hosts whose traffic passes through this machine and obeys the rules."""

    lan: tuple[str, ...] = ()
    bridges: bool = False  # every bridge that is not an uplink
    uplinks: tuple[str, ...] = ()
    lan_networks: tuple[str, ...] = ()
    bridge_networks: tuple[str, ...] = ()
    # The IP versions that are forwarded for the LAN's sake alone, so that nothing may come in.
    sealed: tuple[int, ...] = ()
    router_networks: tuple[str, ...] = ()  # of the LAN's, those that the main router reaches itself


@dataclass(frozen=True, slots=True)
class ClientSocket:
    """A socket of the program that keeps an `interface:` node's link up."""

    transport: Transport
    is_ipv6: bool
    port: int
    uid: int | None  # None for the kernel's
    source: str = ""
    peer: Endpoint | None = None


@dataclass(frozen=True, slots=True)
class Policy:
    steering: Steering | None = None
    kill_switch: bool = False  # the guard stays when the daemon is gone
    guests: Guests = Guests()
    exits: tuple[Exit, ...] = ()
    direct: tuple[Range, ...] = ()  # what goes direct whatever the name, app or port
    direct_now: tuple[Range, ...] | None = None  # the same at this time and on this network
    private: tuple[Range, ...] = ()  # the private networks that no rule takes
    sniffed_ports: frozenset[int] | None = frozenset({80, 443})  # None: every port
    vpn_clients: frozenset[ClientSocket] = frozenset()

    @property
    def persists(self) -> bool:
        return self.kill_switch or bool(self.guests.lan)


@dataclass(frozen=True, slots=True)
class Learned:
    """What DNS answers say of one address."""

    bypass: bool  # False: a private address that a name rule takes
    expires: float


Changes = Mapping[str, Learned | None]


class FirewallError(Failure):
    """The system refused a change, or a question."""


class Firewall(Protocol):
    """What the daemon needs of a firewall. Calls block; make them from one thread."""

    learned: dict[str, Learned]

    def apply(self, policy: Policy, changes: Changes, repair: bool = False) -> None:
        """One transaction. `repair` trusts nothing of what was written before."""

    def learn(self, changes: Changes) -> None: ...

    def tables(self) -> set[str]:
        """Which of `LIVE_TABLE` and `PERSISTENT_TABLE` the kernel holds."""

    def held(self, table: str) -> dict[str, int]:
        """How many elements the kernel holds as `bypass`, `direct` and `withheld`."""

    def close(self) -> None:
        """Leaves what a crash would."""
