"""What the control API says of applications."""

from typing import Literal

from msgspec import Struct

from turnout.core.verdict import Mode


class AppEntry(Struct, kw_only=True):
    id: str
    name: str
    category: str
    has_icon: bool = False
    last_used: float | None = None
    running: bool = False
    favourite: bool = False
    routable: bool = True  # false when only its launcher is known
    action: str | None = None  # of the rule for the whole application, if there is one
    note: str | None = None  # why its traffic may go elsewhere, such as an earlier rule


class Apps(Struct, kw_only=True):
    revision: str
    mode: Mode
    enabled: bool
    apps: list[AppEntry]
    presets: dict[str, list[str]]  # the categories that each one sends through the tunnel
    warnings: list[str] = []


class AppQuery(Struct, forbid_unknown_fields=True):
    id: str


class AppRoutes(Struct, forbid_unknown_fields=True):
    """One edit. An application sent to a tunnel keeps its LAN traffic direct."""

    routes: dict[str, str | None]  # an action for each id; null removes its rule
    mode: Mode | None = None  # also switches to it; every other rule keeps its action
    revision: str | None = None


class Favourite(Struct, forbid_unknown_fields=True):
    id: str
    favourite: bool


class Suggested(Struct, kw_only=True):
    rule: str
    action: str
    why: str
    app_id: str | None = None  # None for a name


class AppStatus(Struct, kw_only=True):
    """Where an application's open and recent flows went. `vpn` means all but its LAN traffic."""

    id: str  # an application's id, else the program's name
    name: str
    state: Literal["vpn", "direct", "mixed", "blocked", "inactive"]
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
