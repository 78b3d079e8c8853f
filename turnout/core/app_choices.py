"""Applications with their routes, as the pickers show and change them."""

from msgspec import Struct

from turnout.core.terms import Mode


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
    route: str | None = None  # of the first rule that takes all of it, its own or another's
    note: str | None = None  # why its traffic may go elsewhere, such as an earlier rule


class Apps(Struct, kw_only=True):
    revision: str
    mode: Mode
    enabled: bool
    apps: list[AppEntry]
    presets: dict[str, list[str]]  # the categories that each one sends through the tunnel
    warnings: list[str] = []


class AppRoutes(Struct, forbid_unknown_fields=True):
    """One edit. An application sent to a tunnel keeps its LAN traffic direct."""

    routes: dict[str, str | None]  # an action for each id; null removes its rule
    mode: Mode | None = None  # also switches to it; every other rule keeps its action
    revision: str | None = None
