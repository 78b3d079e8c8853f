"""What the control API sends and takes. Field names are part of the public interface."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from turnout.config.edits import ProfileContents, SetGateway, SetKillSwitch
from turnout.control.limits import MAX_LOG_ENTRIES, MAX_OVERRIDE_SECONDS
from turnout.core.facts import Transport
from turnout.core.verdict import ActionKind, Mode, Reason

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
    reason: Reason = "rule"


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


class NodeStatus(Struct, kw_only=True):
    name: str
    description: str
    selected: bool
    up: bool
    problem: str | None = None
    latency_ms: float | None = None  # of the last check or test, if that worked
    member: str | None = None  # the one that a group uses now
    tried: bool = True  # false for one of many nodes that nothing has used; `up` is then a guess


class NodeTestRequest(Struct, forbid_unknown_fields=True):
    names: list[str] = []  # none: every node
    url: str | None = None


class NodeTest(Struct, kw_only=True):
    name: str
    ok: bool
    latency_ms: float | None = None
    problem: str | None = None


class Listener(Struct):
    kind: Literal["socks", "http", "dns"]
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


class RuleInfo(Struct, kw_only=True):
    number: int
    rule: str
    condition: str
    action: str
    line: int
    until: float | None = None  # when a temporary rule ends


class Outline(Struct, kw_only=True):
    """The profiles and the nodes, with no secret. `enabled`, `mode` and `rules` are in use."""

    config: str
    revision: str
    profile: str | None
    enabled: bool
    mode: Mode
    selected: str | None
    rules: list[RuleInfo]
    nodes: dict[str, str]  # each one's description, and each group's
    groups: dict[str, list[str]] = {}  # each one's members; a subscription is a group too
    subscriptions: list[str] = []
    profiles: dict[str, ProfileContents] = {}  # `default` too
    presets: dict[str, list[str]] = {}  # the user's own
    lists: list[str] = []
    history: bool = True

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


class Problem(Struct):
    """The body of every error reply: 400 bad input or config, 409 a stale revision, 500 other."""

    error: str


class ExplainOutcome(Struct):
    """One answer of a batch: the explanation, or what is wrong with the query."""

    explanation: Explanation | None = None
    error: str | None = None
