"""A validated configuration. Paths are absolute, and every default is filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from turnout.core.networks import NamedNetwork
from turnout.core.rules import Rule
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL, Mode
from turnout.nodes.account import Account
from turnout.nodes.model import Node
from turnout.nodes.subscription import Contents
from turnout.storage.downloads import DEFAULT_EVERY, Remote

KillSwitch = Literal["off", "on", "lockdown"]
Pick = Literal["fastest", "failover", "manual", "balance"]


@dataclass(frozen=True, slots=True)
class ProxySettings:
    address: str = "127.0.0.1"
    socks_port: int | None = 1080
    http_port: int | None = 8080
    users: Mapping[str, str] = field(default_factory=dict, repr=False)
    allow: tuple[str, ...] = ()  # source networks
    mixed_port: int | None = None  # SOCKS and HTTP on one port

    @property
    def ports(self) -> set[int]:
        return {port for port in (self.socks_port, self.http_port, self.mixed_port) if port}


@dataclass(frozen=True, slots=True)
class DnsServer:
    scheme: Literal["system", "udp", "tcp", "tls", "https"]
    host: str = ""  # an address; for tls and https also a name
    port: int = 53
    path: str = ""  # https only
    tls_name: str = ""  # from `#name`: the certificate's name, when `host` is an address


@dataclass(frozen=True, slots=True)
class SetServers:
    """The servers that `dns.names` gives to the names in a set."""

    reference: str  # `geosite:NAME` or `list:NAME`
    servers: tuple[DnsServer, ...]
    line: int = field(default=1, compare=False)


@dataclass(frozen=True, slots=True)
class DnsSettings:
    address: str = "127.0.0.1"
    port: int | None = 1053
    direct: tuple[DnsServer, ...] = (DnsServer("system"),)
    tunnel: tuple[DnsServer, ...] = (DnsServer("udp", "1.1.1.1"),)
    names: Mapping[str, tuple[DnsServer, ...]] = field(default_factory=dict)  # by suffix
    allow: tuple[str, ...] = ()  # source networks; empty means private ones
    canary: bool = True  # tell Firefox to leave its default DoH off
    strip_ech: bool = False
    # Fixed answers, by name or by `*.suffix`.
    hosts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    ipv6: bool = True
    sets: tuple[SetServers, ...] = ()  # the rest of `dns.names`, in the file's order
    stand_ins: bool = False  # answer tunnelled names at once, and let the node resolve them

    def fixed_addresses(self, name: str) -> list[str] | None:
        """What `hosts` gives a name, IPv4 first: its own entry, else the longest wildcard's."""
        if not self.hosts:
            return None
        found = self.hosts.get(name)
        while found is None and (name := name.partition(".")[2]):
            found = self.hosts.get(f"*.{name}")
        if found is None:
            return None
        return [a for a in found if ":" not in a] + [a for a in found if ":" in a and self.ipv6]

    @property
    def exception_servers(self) -> list[DnsServer]:
        """Every server in `dns.names`."""
        listed = (*self.names.values(), *(each.servers for each in self.sets))
        return [server for servers in listed for server in servers]


@dataclass(frozen=True, slots=True)
class ControlSettings:
    users: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class WebSettings:
    address: str = "127.0.0.1"  # any other one serves paired devices too
    port: int | None = None  # None: the port used last, or else the usual one

    @property
    def serves_devices(self) -> bool:
        return self.address != "127.0.0.1"


@dataclass(frozen=True, slots=True)
class GatewaySettings:
    enabled: bool = False
    lan: tuple[str, ...] = ()
    containers: bool = True
    sniff: frozenset[int] | Literal["all"] = frozenset({80, 443})
    offload: bool = True
    strict: bool = False

    def sniffs(self, port: int) -> bool:
        return self.strict or self.sniff == "all" or port in self.sniff


_RELEASE = "https://github.com/v2fly/{}/releases/latest/download/{}"
GEODATA = {
    "geosite": Remote(_RELEASE.format("domain-list-community", "dlc.dat")),
    "geoip": Remote(_RELEASE.format("geoip", "geoip.dat")),
    # v2fly publishes none. This is the one that mihomo uses.
    "asn": Remote(
        "https://github.com/MetaCubeX/meta-rules-dat/releases/download/latest/GeoLite2-ASN.mmdb"
    ),
}


@dataclass(frozen=True, slots=True)
class ListSettings:
    source: Path | Remote
    format: str | None = None


@dataclass(frozen=True, slots=True)
class Group:
    nodes: tuple[str, ...]  # in order of preference; subscriptions and groups spelled out
    pick: Pick = "fastest"
    every: float | None = None  # seconds between health checks
    url: str | None = field(default=None, repr=False)  # what they ask for; None: a DNS query
    listed: tuple[str, ...] = ()  # as the file names them
    match: str | None = None
    exclude: str | None = None
    tolerance: float | None = None  # seconds by which another member must be faster
    title: str | None = None
    selected: str | None = None  # as the file has it
    line: int = field(default=1, compare=False)
    # The rest is worked out, like `nodes`.
    members: tuple[str, ...] = ()  # nodes, groups, `direct` and `block`
    chosen: str | None = None  # a manual group's member; None when it has none to use
    out_of_use: frozenset[str] = frozenset()  # the nodes that manual choices leave aside

    @property
    def usable_nodes(self) -> tuple[str, ...]:
        return tuple(node for node in self.nodes if node not in self.out_of_use)


@dataclass(frozen=True, slots=True)
class Subscription:
    url: str = field(repr=False)  # empty for a file
    path: Path | None = None
    file: Contents | None = None  # what `path` held when the configuration was loaded
    every: float | None = None  # None: as often as the provider asks
    via: str | None = None
    user_agent: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    match: str | None = None  # a pattern for the remarks of entries to keep
    exclude: str | None = None  # a pattern for the remarks of entries to leave out
    device_id: str | bool = field(default=False, repr=False)  # True: one that Turnout makes up
    line: int = 1
    members: tuple[str, ...] = ()
    problem: str = ""  # why it has no members, or what its last download left out

    def interval(self, account: Account) -> float:
        """Seconds between updates."""
        return self.every or account.every or DEFAULT_EVERY


@dataclass(frozen=True, slots=True)
class OffRule:
    """A rule that is switched off. It has no number, and nothing that routes ever sees it."""

    rule: Rule
    index: int  # how many of the rules that are on stand above it
    line: int
    end: float | None = None


@dataclass(frozen=True, slots=True)
class Profile:
    enabled: bool = True
    mode: Mode = "exclusive"
    rules: tuple[Rule, ...] = ()
    lines: tuple[int, ...] = ()  # where each rule stands in the file
    engines: Mapping[str, "Profile"] = field(default_factory=dict)
    mode_line: int = 1  # the line that decides where unmatched traffic goes
    ends: Mapping[int, float] = field(default_factory=dict)  # of temporary rules, by index
    expired: int = 0  # how many of the file's rules have ended, and are left out of `rules`
    off: tuple[OffRule, ...] = ()


@dataclass(frozen=True, slots=True)
class Config:
    path: Path
    revision: str = ""  # a digest of the file's text
    proxy: ProxySettings = field(default_factory=ProxySettings)
    dns: DnsSettings = field(default_factory=DnsSettings)
    control: ControlSettings = field(default_factory=ControlSettings)
    web: WebSettings = field(default_factory=WebSettings)
    gateway: GatewaySettings = field(default_factory=GatewaySettings)
    chosen_kill_switch: KillSwitch | None = None  # None: it follows the gateway
    nodes: Mapping[str, Node] = field(default_factory=dict)
    vias: Mapping[str, str] = field(default_factory=dict)  # what some nodes are reached through
    groups: Mapping[str, Group] = field(default_factory=dict)  # each subscription is one too
    subscriptions: Mapping[str, Subscription] = field(default_factory=dict)
    remarks: Mapping[str, str] = field(default_factory=dict)  # of the subscriptions' members
    probe: str | None = field(default=None, repr=False)  # the URL that tests a node
    selected: str | None = None  # the default is already applied; None when there is no node
    lists: Mapping[str, ListSettings] = field(default_factory=dict)
    geosite: Path | Remote = GEODATA["geosite"]
    geoip: Path | Remote = GEODATA["geoip"]
    asn: Path | Remote = GEODATA["asn"]
    split_tunnel: Profile = field(default_factory=Profile)
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    profile: str | None = None
    presets: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # each one's categories
    devices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # MACs and networks
    networks: Mapping[str, NamedNetwork] = field(default_factory=dict)
    history: bool = True  # count usage, for `turnout suggest`

    @property
    def kill_switch(self) -> KillSwitch:
        return self.chosen_kill_switch or ("on" if self.gateway.enabled else "off")

    def follow_choices(self, action: str) -> str:
        """What an action comes to, through the selection and the choices of manual groups."""
        route = (self.selected or action) if action == TUNNEL else action
        while (group := self.groups.get(route)) and group.chosen:
            route = group.chosen
        return route

    def untunnelled_actions(self) -> dict[str, str]:
        """The actions that a manual choice turns into `direct` or `block`, and into which."""
        ends = {action: self.follow_choices(action) for action in (TUNNEL, *self.groups)}
        return {action: end for action, end in ends.items() if end in (DIRECT, BLOCK)}

    @property
    def active(self) -> Profile:
        return self.split_tunnel if self.profile is None else self.profiles[self.profile]
