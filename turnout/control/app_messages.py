"""What the control API says of applications."""

from typing import Literal

from msgspec import Struct

from turnout.core.app_choices import AppEntry as AppEntry
from turnout.core.app_choices import AppRoutes as AppRoutes
from turnout.core.app_choices import Apps as Apps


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
