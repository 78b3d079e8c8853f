"""What the control API sends and takes. Field names are part of the public interface."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct, field

from turnout.config.edits import AddList, ProfileContents, SetGateway, SetKillSwitch
from turnout.core.app_choices import AppEntry as AppEntry
from turnout.core.app_choices import AppRoutes as AppRoutes
from turnout.core.app_choices import Apps as Apps
from turnout.core.networks import Uplink
from turnout.core.terms import ActionKind, AppProtocol, Mode, Reason, Transport

# Limits that the server and its clients agree on.
MAX_REQUEST_BYTES: Final = 2 * 1024 * 1024
MAX_UPLOAD_BYTES: Final = 32 * 1024 * 1024  # a list's file
MAX_PROFILE_BYTES: Final = 1024 * 1024
MAX_EXPLAIN_BATCH: Final = 500
MAX_LOG_ENTRIES: Final = 100_000
MAX_OVERRIDE_SECONDS = 86_400  # a pause, or the wait for a confirmation
MAX_EDITED_BYTES: Final = 1536 * 1024  # a whole configuration, which grows as JSON


ProgramPath = Annotated[str, Meta(max_length=4096)]


class ExplainQuery(Struct, forbid_unknown_fields=True):
    target: str  # a name, an address, either with a port, or a URL
    ip: str | None = None
    port: int | None = None
    udp: bool = False
    app: ProgramPath | None = None
    source: str | None = None  # an address or a MAC
    resolve: bool = True
    uid: int = 0  # who runs the app
    # What a path in `app` leads to, through links and `#!`. The daemon does not go and look.
    app_paths: Annotated[list[ProgramPath], Meta(max_length=8)] = []
    protocol: AppProtocol | None = None  # what the first bytes show
    source_port: int | None = None


Overruled = Literal["paused", "lockdown"]  # what set the rule's own route aside


class Explanation(Struct, kw_only=True):
    target: str
    action: ActionKind
    node: str | None
    rule: int | None
    rule_text: str | None = None
    line: int | None = None
    reason: Reason = "rule"
    entries: list[str] = []  # the list entries that matched
    name: str | None = None
    address: str | None = None
    resolver: str | None = None
    upstream: str = ""
    refused: str | None = None  # why the upstream would refuse the flow right now
    notes: list[str] = []
    overruled: Overruled | None = None


class FlowInfo(Struct, kw_only=True):
    id: int
    started: float
    ingress: str
    transport: str
    client: str
    name: str | None
    address: str | None
    port: int
    action: ActionKind
    node: str | None
    rule: int | None
    carrier: Literal["relay", "kernel"]
    sent: int
    received: int
    app: str | None = None  # known only when a rule needed it
    app_id: str | None = None
    rule_text: str | None = None  # of the deciding rule
    overruled: Overruled | None = None
    refused: bool = False  # its route could not take it
    reason: Reason = "rule"
    device: str | None = None  # in the log: the name of the other device that it came from


class LogQuery(Struct, forbid_unknown_fields=True):
    after: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_LOG_ENTRIES)] = 100


class LogEntry(Struct, kw_only=True):
    id: int
    time: float
    kind: Literal["decision", "event"]
    level: Literal["info", "warning", "error"]
    message: str
    flow: FlowInfo | None = None


# `up` only once data has come back. `direct` and `block` are for a group that is set to them.
NodeHealth = Literal["up", "down", "untried", "direct", "block"]


class NodeStatus(Struct, kw_only=True):
    name: str
    description: str
    selected: bool
    up: bool
    problem: str | None = None
    latency_ms: float | None = None  # of the last check or test, if that worked
    member: str | None = None  # the one that a group uses now
    tried: bool = True  # false for one of many nodes that nothing has used; `up` is then a guess
    title: str | None = None  # a node's remark, or a group's title
    kind: Literal["node", "group", "subscription"] = "node"
    pick: Literal["fastest", "failover", "manual", "balance"] | None = None
    members: list[str] = []  # of a group, in order: nodes, groups, `direct` and `block`
    health: NodeHealth = "untried"  # what to show; `up` says only that no problem is known


class SubscriptionStatus(Struct, kw_only=True):
    """What the provider last said about the account. None: it did not say."""

    name: str
    nodes: int
    used: int | None = None  # in bytes, both ways
    total: int | None = None  # None also for an account without a limit
    expires: float | None = None
    notices: list[str] = []  # the provider's own words
    updated: float | None = None  # when the provider last confirmed the nodes
    every: float | None = None  # seconds between updates; None for a file
    warnings: list[str] = []  # that the quota or the time is running out


class NodeTestRequest(Struct, forbid_unknown_fields=True):
    names: list[str] = []  # none: every node
    url: str | None = None
    group: str | None = None  # without `url`, ask what this group's checks ask


class NodeTest(Struct, kw_only=True):
    name: str
    ok: bool
    latency_ms: float | None = None
    problem: str | None = None


class Listener(Struct):
    kind: Literal["socks", "http", "mixed", "dns"]
    address: str
    port: int
    transports: list[Transport]


class FlowCounts(Struct, kw_only=True):
    open: int  # relayed ones only; the kernel's are in the list of flows
    total: int
    refused: int
    nameless: int  # flows whose route depended on a name that could not be found


class KernelStatus(Struct, kw_only=True):
    """What the firewall holds, as read from the kernel."""

    steering: bool
    guard: bool  # the kill switch's own table
    bypass_addresses: int  # learned from DNS answers
    bypass_ranges: int
    withheld_addresses: int
    contested: list[str]  # addresses whose names disagree on the route; the latest few


# A kill switch that an earlier daemon left. Without root, it can only be known to be possible.
LeftoverGuard = Literal["closed", "possible"]


StateKind = Literal[
    "protected", "unproven", "paused", "cut_off", "no_node", "node_down", "no_vpn", "proxy_only"
]
StateLevel = Literal["ok", "info", "warning", "error"]


class Concern(Struct):
    """A reason why traffic is not covered as the user may think."""

    kind: StateKind
    level: StateLevel
    headline: str  # with no full stop
    detail: str  # what is blocked or open, and how to get back


class Outcome(Struct, frozen=True):
    """What an action comes to, where that is not what it says."""

    state: Literal["vpn", "direct", "mixed", "blocked"]
    label: str


class State(Struct, kw_only=True):
    """The present state in plain words. The first fields repeat the gravest concern, if any."""

    kind: StateKind = "unproven"
    level: StateLevel = "info"
    headline: str = ""
    detail: str = ""
    concerns: list[Concern] = []  # all that hold, the gravest first
    covered: str = ""  # what uses the VPN, such as "Everything"
    covered_detail: str = ""
    default_action: str = "tunnel"  # for what no rule matches
    outcomes: dict[str, Outcome] = {}  # by action, for this machine's programs right now


# broken: it is switched on, but the desktop may not be using Turnout
SystemProxyState = Literal["on", "off", "broken"]


class ProxyTarget(Struct, frozen=True):
    """What the desktop's proxy setting is to name."""

    address: str
    http_port: int
    socks_port: int | None = None
    needs_password: bool = False


class SystemProxyStatus(Struct):
    state: SystemProxyState
    target: ProxyTarget | None = None
    problem: str | None = None  # why the daemon cannot turn it on
    warning: str | None = None


class SystemProxyRequest(Struct, forbid_unknown_fields=True):
    enabled: bool


class Status(Struct, kw_only=True):
    version: str
    pid: int
    started: float
    config: str
    revision: str
    profile: str | None
    enabled: bool
    mode: Mode
    rules: int
    selected: str | None
    nodes: list[NodeStatus]
    listeners: list[Listener]
    gateway: bool
    kill_switch: str
    flows: FlowCounts
    warnings: list[str]
    kernel: KernelStatus | None = None
    leftover_guard: LeftoverGuard | None = None
    paused_until: float | None = None
    reverts_at: float | None = None  # when an unconfirmed switch is undone
    on_trial: list[SetGateway | SetKillSwitch] = []  # kept or undone together
    kill_switch_is_set: bool = False  # else it comes and goes with the gateway
    system_proxy: SystemProxyState = "off"
    subscriptions: list[SubscriptionStatus] = []
    state: State = field(default_factory=State)
    outcomes: dict[str, Outcome] = {}  # by action, as groups' choices and lockdown make them


class NetworkInfo(Struct):
    name: str
    gateway_mac: list[str]
    ssid: str | None
    here: bool | None  # None: it is not known


class Networks(Struct, kw_only=True):
    revision: str
    uplinks: list[Uplink]
    problem: str | None  # why the present network is not identified
    networks: list[NetworkInfo]
    gateway_mac: list[str] = []  # what `SetNetwork` needs to name the present network
    naming_problem: str | None = None  # why it cannot be named


InForce = Literal["yes", "no", "unknown"]
IN_FORCE_WORDS = {"yes": "holds now", "no": "not now", "unknown": "network unknown"}


class RuleInfo(Struct, kw_only=True):
    number: int
    rule: str
    condition: str
    action: str
    line: int
    until: float | None = None  # when a temporary rule ends
    in_force: InForce | None = None  # whether its `time:`, `day:` and `network:` hold now


class OffRuleInfo(RuleInfo, kw_only=True):
    """A rule that is switched off. Edits name the one with `number` 1 as `off1`."""

    after: int  # how many of the rules that are on stand above it


DeviceState = Literal["vpn", "direct", "blocked", "mixed", "down", "uncovered"]


class Schedule(Struct):
    """When a device is blocked, spelled as after `time:` and `day:`."""

    hours: str | None = None
    days: str | None = None


class DeviceInfo(Struct, kw_only=True):
    id: str  # what edits call it: the user's name for it, or else its MAC or address
    name: str  # the user's, else the one that it or DHCP gives, else its address
    is_named: bool  # by the user
    ids: list[str]  # what a name stands for, or would
    mac: str | None
    vendor: str | None
    is_random_mac: bool
    addresses: list[str]
    is_present: bool
    state: DeviceState
    route: str  # where its traffic goes now, in a word or two
    detail: str  # why, and what differs
    via: str | None = None  # its own route, if it has one
    blocked: bool = False
    blocked_until: float | None = None
    schedule: Schedule | None = None
    open_flows: int = 0
    bytes: int = 0
    direct_bytes: int = 0
    tunnel_bytes: int = 0


class DeviceList(Struct, kw_only=True):
    revision: str
    devices: list[DeviceInfo]
    notes: list[str]


class GroupOutline(Struct, kw_only=True):
    pick: Literal["fastest", "failover", "manual", "balance"]
    listed: list[str]  # as the file names them
    match: str | None = None
    exclude: str | None = None
    members: list[str] = []  # as in `NodeStatus`
    chosen: str | None = None  # in a manual group


class Outline(Struct, kw_only=True):
    """The profiles and the nodes, with no secret. `enabled`, `mode` and `rules` are in use."""

    config: str
    revision: str
    profile: str | None
    enabled: bool
    mode: Mode
    selected: str | None
    rules: list[RuleInfo]
    off: list[OffRuleInfo] = []
    nodes: dict[str, str]  # each one's description, and each group's
    groups: dict[str, list[str]] = {}  # each one's members; a subscription is a group too
    subscriptions: list[str] = []
    profiles: dict[str, ProfileContents] = {}  # `default` too
    presets: dict[str, list[str]] = {}  # the user's own
    lists: list[str] = []
    history: bool = True
    titles: dict[str, str] = {}  # nodes' remarks and groups' titles
    networks: list[str] = []
    group_outlines: dict[str, GroupOutline] = {}
    outcomes: dict[str, Outcome] = {}  # as in `Status`
    devices: dict[str, list[str]] = {}

    @property
    def active(self) -> str:
        return self.profile or "default"


class Applied(Struct, kw_only=True):
    """The outcome of a reload or an edit."""

    config: str
    revision: str
    ended_flows: int = 0
    summary: list[str] = []  # what changed, and where the traffic now goes
    warnings: list[str] = []


class UndoPreview(Struct, kw_only=True):
    """What the next undo would take back. With no `token`, there is nothing."""

    token: str | None = None
    time: float | None = None  # of the change
    summary: list[str] = []
    cautions: list[str] = []  # what it would leave unprotected, or might cut off
    discards_hand_edit: bool = False  # then it needs `force`


OverrideSeconds = Annotated[float, Meta(gt=0, le=MAX_OVERRIDE_SECONDS)]


class PauseRequest(Struct, forbid_unknown_fields=True):
    seconds: OverrideSeconds


class ExecRequest(Struct, forbid_unknown_fields=True):
    """For the process that sends it, as the kernel names that."""

    via: str


class Pinned(Struct):
    socks: tuple[str, int] | None  # a proxy port that needs no password


class TrialRequest(Struct, forbid_unknown_fields=True):
    switch: SetGateway | SetKillSwitch
    seconds: OverrideSeconds


class UpdateRequest(Struct, forbid_unknown_fields=True):
    names: list[str] = []  # empty: everything in use
    only_missing: bool = False


class Transfer(Struct, kw_only=True):
    """A download, under way or over."""

    name: str
    received: int = 0
    total: int | None = None
    done: bool = False  # and in use, unless there is an error
    changed: bool = False
    error: str | None = None

    def advance(self, received: int, total: int | None) -> None:
        self.received, self.total = received, total


class NewList(Struct, forbid_unknown_fields=True):
    list: AddList
    action: str | None = None  # also adds a rule for it


class ListQuery(Struct, forbid_unknown_fields=True):
    name: str | None = None


class SkippedLine(Struct):
    line: int | None
    text: str
    cause: str


class ListInfo(Struct, kw_only=True):
    name: str
    source: str  # a path, or a URL's scheme and host
    format: str | None = None
    size: int | None = None  # in bytes
    entries: int | None = None  # of geodata: in the categories in use
    updated: float | None = None  # when the contents last changed
    age: float | None = None  # in seconds, since then
    checked: float | None = None  # when the server last confirmed them
    every: float | None = None
    via: str | None = None
    error: str | None = None
    skipped: int = 0
    skipped_lines: list[SkippedLine] = []  # the first few


class Problem(Struct, omit_defaults=True):
    """The body of every error reply: 400 bad input or config, 409 a stale revision, 500 other."""

    error: str
    needs_root: bool = False  # the daemon runs without it


class ExplainOutcome(Struct):
    """One answer of a batch: the explanation, or what is wrong with the query."""

    explanation: Explanation | None = None
    error: str | None = None


# Rules and profiles.


class RuleRow(RuleInfo, kw_only=True):
    hits: int = 0  # flows that it has decided since the daemon started
    warnings: list[str] = field(default_factory=list)  # such as the rule that shadows it


class Rules(Struct, kw_only=True):
    """The active profile."""

    revision: str
    profile: str
    enabled: bool
    mode: Mode
    rules: list[RuleRow]
    off: list[OffRuleInfo] = []
    default: str  # the action for what no rule matches
    default_hits: int = 0
    actions: list[str]  # direct, block, tunnel, then each node and group


class RuleDraft(Struct, forbid_unknown_fields=True):
    rule: str
    via: str | None = None
    before: int | None = None
    typed: bool = False  # as in `AddRule`
    lift: bool = False


class RuleCheck(Struct, kw_only=True):
    """What adding a rule would do. Either `rule` or `error` is set."""

    revision: str = ""  # that this answer holds for
    replaces: str | None = None  # the rule whose action it would change
    rule: str | None = None  # as it would be written
    error: str | None = None
    summary: list[str] = []
    warnings: list[str] = []


class Proposal(Struct):
    """A condition that matches a flow."""

    label: str  # in plain words
    condition: str


class ProfileQuery(Struct, forbid_unknown_fields=True):
    name: str


class ProfileFile(Struct, forbid_unknown_fields=True):
    """A profile as `turnout profile export` writes it."""

    name: str
    text: str


class ProfileImport(Struct, forbid_unknown_fields=True):
    text: str
    name: str | None = None  # None: the one in the text
    replace: bool = False
    revision: str | None = None
    renames: dict[str, str] = {}  # the node or action here, for each that the text names
    with_nodes: bool = False  # also add the nodes that the text holds


# Applications.


class AppQuery(Struct, forbid_unknown_fields=True):
    id: str


class Favourite(Struct, forbid_unknown_fields=True):
    id: str
    favourite: bool


class Suggested(Struct, kw_only=True):
    rule: str
    action: str
    why: str
    app_id: str | None = None  # None for a name


AppState = Literal["vpn", "direct", "mixed", "blocked", "waiting", "inactive"]


class AppStatus(Struct, kw_only=True):
    """Where an application's open and recent flows went. `vpn` means all but its LAN traffic."""

    id: str  # an application's id, else the program's name
    name: str
    state: AppState
    detail: str = ""  # the state in a sentence, with its cause
    has_icon: bool = False
    expected: str | None = None  # the action of its own rule
    nodes: list[str] = []
    tunnel_flows: int = 0
    direct_flows: int = 0
    refused_flows: int = 0
    sent: int = 0
    received: int = 0
    last_seen: float | None = None


class AppStatuses(Struct, kw_only=True):
    """Every application that has a rule or has had traffic."""

    apps: list[AppStatus]
    on_vpn: list[str]  # ids; a mixed application is in both
    direct: list[str]
    notes: list[str] = []  # traffic that these figures cannot see
    works: bool = False  # an application uses a node from which data comes back


# Traffic and events.


class FlowQuery(Struct, forbid_unknown_fields=True):
    owners: bool = False  # also look for the applications that no rule needed


class FlowIds(Struct, forbid_unknown_fields=True):
    ids: list[int]


class Closed(Struct):
    closed: int  # the others had ended already


UsageKind = Literal["device", "app", "site", "node"]


class UsageQuery(Struct, forbid_unknown_fields=True):
    by: UsageKind = "device"
    since: Annotated[str, Meta(max_length=40)] | None = (
        None  # such as 7d; None for all that is kept
    )


class UsageRow(Struct, kw_only=True):
    """Direct and tunnelled add up to `bytes`, and so do sent and received."""

    key: str
    name: str
    bytes: int
    direct: int
    tunnelled: int
    sent: int
    received: int


class UsageReport(Struct, kw_only=True):
    by: UsageKind
    since: float | None  # the start of the first hour, day or month that it holds
    is_counting: bool = True
    total: UsageRow
    rows: list[UsageRow]  # the most bytes first
    notes: list[str]


class Total(Struct, kw_only=True):
    key: str
    flows: int = 0
    sent: int = 0
    received: int = 0


class Totals(Struct, kw_only=True):
    """Since the daemon started, the most bytes first."""

    since: float
    apps: list[Total]
    names: list[Total]
    upstreams: list[Total]  # direct, block and each node


class Sample(Struct, kw_only=True):
    """Bytes a second, over the time since the sample before."""

    time: float
    tunnel_sent: float = 0
    tunnel_received: float = 0
    direct_sent: float = 0
    direct_received: float = 0


class _Event(Struct, kw_only=True, tag_field="event"):
    pass


class Notice(_Event, kw_only=True, tag="notice"):
    id: int
    time: float
    kind: Literal[
        "node_down",
        "node_up",
        "node_slow",
        "firewall_repaired",
        "app_rerouted",
        "subscription_ending",
    ]
    level: Literal["info", "warning", "error"]
    message: str
    setting: Literal["nodes", "protection", "apps"]  # where to act on it
    subject: str | None = None  # the node's name, or the application's id


class Pulse(_Event, kw_only=True, tag="pulse"):
    """Sent at once, and then every second."""

    status: Status  # without `kernel`
    apps: AppStatuses
    traffic: list[Sample]  # the recent ones in a stream's first pulse, then those that are new
    # `status.nodes` has only those that differ from the last pulse's, without their `members`.
    only_changes: bool = False


class Logged(_Event, kw_only=True, tag="log"):
    entries: list[LogEntry]
    missed: bool = False  # more were made than the stream carries


Event = Pulse | Notice | Logged


class EventQuery(Struct, forbid_unknown_fields=True):
    log: bool = False  # also send `Logged`
    changes: bool = False  # allow pulses with `only_changes`


# The configuration file as a whole.


class ConfigText(Struct, kw_only=True):
    text: str  # as it is on disk, with a placeholder for each secret
    revision: str
    unsaved: str | None = None  # the caller's last edit that was not saved

    def __repr__(self) -> str:
        return "ConfigText()"


class NewConfigText(Struct, forbid_unknown_fields=True):
    text: str
    revision: str

    def __repr__(self) -> str:
        return "NewConfigText()"


class UnsavedText(Struct, forbid_unknown_fields=True):
    text: str | None = None  # None forgets it

    def __repr__(self) -> str:
        return "UnsavedText()"


class CheckRequest(Struct, forbid_unknown_fields=True):
    engine: Literal["xray", "sing-box", "wireguard"] | None = None
    platform: Literal["linux", "macos", "windows", "android", "ios"] | None = None


class CheckReport(Struct, kw_only=True):
    config: str
    valid: bool = False
    errors: list[str] = []
    warnings: list[str] = []
    notes: list[str] = []
    summary: str = ""  # such as "valid: 3 rules, 1 node"


class Finding(Struct, frozen=True):
    """A problem is in the way of this configuration. A warning may be, or would be of another."""

    level: Literal["problem", "warning"]
    check: str
    cause: str
    fix: str


class DoctorReport(Struct):
    ok: bool
    config: str
    findings: list[Finding]


class KeyMessage(Struct, forbid_unknown_fields=True):
    header: bytes  # as it starts each file that the key encrypts
    key: str  # as `turnout config export-key` writes it

    def __repr__(self) -> str:
        return "KeyMessage()"


# Set-up, and signing a browser in.


class Setup(Struct, kw_only=True):
    fresh: bool  # no node and no rule yet
    encrypted: bool
    # Why each cannot be switched on here and now, with what to do; None if it can.
    gateway_problem: str | None = None
    encryption_problem: str | None = None
    encryption_key: Literal["keyring", "service"] | None = None  # where a new key would be kept


class WebLink(Struct):
    url: str  # signs one browser in, once and soon
    warnings: list[str] = []

    def __repr__(self) -> str:
        return "WebLink()"


class Ticket(Struct, forbid_unknown_fields=True):
    ticket: str


class Session(Struct):
    token: str

    def __repr__(self) -> str:
        return "Session()"


class PairingLink(Struct):
    url: str  # pairs one device, once and soon
    qr_code: str  # the link as an SVG image, in a `data:` URL
    fingerprint: str  # the certificate's SHA-256
    expires: float

    def __repr__(self) -> str:
        return "PairingLink()"


class PairedDevice(Struct):
    id: str
    name: str  # the kind of device, as its browser told it
    address: str  # where it last came from
    paired: float
    last_seen: float
    is_caller: bool = False


class PairedDevices(Struct):
    devices: list[PairedDevice]
    urls: list[str]  # where they are served now
    fingerprint: str | None
    problem: str | None  # why no device can be paired now


class Revocation(Struct, forbid_unknown_fields=True):
    id: str


class SignedOut(Struct):
    sessions: int
