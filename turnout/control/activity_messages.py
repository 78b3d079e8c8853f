"""What the control API says of traffic, and the events that it streams."""

from typing import Literal

from msgspec import Struct

from turnout.control.app_messages import AppStatuses
from turnout.control.messages import LogEntry, Status


class FlowQuery(Struct, forbid_unknown_fields=True):
    owners: bool = False  # also look for the applications that no rule needed


class FlowIds(Struct, forbid_unknown_fields=True):
    ids: list[int]


class Closed(Struct):
    closed: int  # the others had ended already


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
    kind: Literal["node_down", "node_up", "node_slow", "firewall_repaired", "app_rerouted"]
    level: Literal["info", "warning", "error"]
    message: str
    setting: Literal["nodes", "protection", "apps"]  # where to act on it
    subject: str | None = None  # the node's name, or the application's id


class Pulse(_Event, kw_only=True, tag="pulse"):
    """Sent at once, and then every second."""

    status: Status  # without `kernel`
    apps: AppStatuses
    traffic: list[Sample]  # the recent ones in a stream's first pulse, then those that are new


class Logged(_Event, kw_only=True, tag="log"):
    entries: list[LogEntry]
    missed: bool = False  # more were made than the stream carries


Event = Pulse | Notice | Logged


class EventQuery(Struct, forbid_unknown_fields=True):
    log: bool = False  # also send `Logged`
