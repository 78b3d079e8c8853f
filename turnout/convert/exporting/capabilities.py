"""What each engine can express on each platform. The validator and the docs both read this."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final, NamedTuple, get_args

from turnout.engines.export_model import Engine, Platform

ENGINES: Final[tuple[Engine, ...]] = get_args(Engine)
PLATFORMS: Final[tuple[Platform, ...]] = get_args(Platform)
PHONES: Final[tuple[Platform, ...]] = ("android", "ios")
TITLES: Final = {
    "xray": "Xray",
    "sing-box": "sing-box",
    "wireguard": "WireGuard",
    "linux": "Linux",
    "macos": "macOS",
    "windows": "Windows",
    "android": "Android",
    "ios": "iOS",
}


class Cell(NamedTuple):
    supported: bool | None  # None: the row describes behaviour
    note: str = ""

    def __str__(self) -> str:
        if self.supported is None:
            return self.note
        return ("yes" if self.supported else "no") + (f": {self.note}" if self.note else "")


Cells = Mapping[Platform, Cell]


class Capability(NamedTuple):
    label: str
    xray: Cells
    sing_box: Cells
    wireguard: Cells

    def cell(self, engine: Engine, platform: Platform) -> Cell:
        return (self.xray, self.sing_box, self.wireguard)[ENGINES.index(engine)][platform]


def _yes(note: str = "", only: Sequence[Platform] = PLATFORMS) -> dict[Platform, Cell]:
    return {each: Cell(True, note) if each in only else Cell(False) for each in PLATFORMS}


def _no(note: str = "") -> dict[Platform, Cell]:
    return dict.fromkeys(PLATFORMS, Cell(False, note))


def _fact(note: str, on_phones: str = "") -> dict[Platform, Cell]:
    return {each: Cell(None, on_phones or note if each in PHONES else note) for each in PLATFORMS}


_DESKTOPS: Final[tuple[Platform, ...]] = ("linux", "macos", "windows")
_YES, _NO, _ON_DESKTOPS = _yes(), _no(), _yes(only=_DESKTOPS)
_CONSENT = "the system's VPN consent"
_BY_THE_APP = "the app reconnects"

TABLE: Final[Mapping[str, Capability]] = {
    "app_name": Capability("an app by name", _ON_DESKTOPS, _ON_DESKTOPS, _NO),
    "app_path": Capability("an app by exact path", _ON_DESKTOPS, _ON_DESKTOPS, _NO),
    "app_folder": Capability("an app by folder", _ON_DESKTOPS, _ON_DESKTOPS, _NO),
    "app_package": Capability(
        "an app by package",
        _NO,
        _yes(only=("android",)),
        _yes("whole apps, included or excluded", only=("android",)),
    ),
    "app_children": Capability("what an app starts", _NO, _NO, _NO),
    "user": Capability("a local user", _NO, _yes(only=("linux",)), _NO),
    "domain_suffix": Capability("a domain and its subdomains", _YES, _YES, _NO),
    "domain_full": Capability("an exact domain", _YES, _YES, _NO),
    "domain_sub": Capability("subdomains only", _YES, _YES, _NO),
    "domain_keyword": Capability("a keyword in a domain", _YES, _YES, _NO),
    "domain_regexp": Capability("a domain by regular expression", _YES, _YES, _NO),
    "ip": Capability("an IP address", _YES, _YES, _YES),
    "cidr": Capability("a CIDR network", _YES, _YES, _YES),
    "port": Capability("a port", _YES, _YES, _NO),
    "transport": Capability("TCP or UDP", _YES, _YES, _NO),
    "source": Capability("a source address", _YES, _YES, _NO),
    "mac": Capability("a source MAC address", _NO, _NO, _NO),
    "direct": Capability("direct", _YES, _YES, _yes("left out of AllowedIPs")),
    "block": Capability("block", _YES, _YES, _NO),
    "named_node": Capability("a named node", _YES, _YES, _yes("one node in an export")),
    "selected_node": Capability("the selected node", *[_yes("as selected at export")] * 3),
    "default": Capability("a default for unmatched traffic", _YES, _YES, _YES),
    "first_match": Capability("first match wins", _YES, _YES, _yes("flattened at export")),
    "temporary": Capability("a temporary rule", _NO, _NO, _NO),
    "kill_switch": Capability("the kill switch", _NO, _NO, _NO),
    "tun": Capability("TUN mode", _ON_DESKTOPS, _YES, _YES),
    "proxy": Capability("proxy mode", _YES, _YES, _NO),
    "privileges": Capability(
        "privileges",
        _fact("administrator for TUN", _CONSENT),
        _fact("administrator for TUN", _CONSENT),
        _fact("administrator", _CONSENT),
    ),
    "live_reload": Capability(
        "live reload",
        _no("SIGHUP ends it"),
        _yes("SIGHUP", only=("linux", "macos")),
        _yes("wg syncconf, which adds no routes", only=("linux", "macos")),
    ),
    "reload_tun": Capability(
        "the TUN after a change",
        _fact("recreated"),
        _fact("recreated"),
        _fact("kept", "recreated") | {"windows": Cell(None, "recreated")},
    ),
    "reload_flows": Capability(
        "open flows after a change",
        _fact("dropped"),
        _fact("dropped"),
        _fact("kept", _BY_THE_APP) | {"windows": Cell(None, _BY_THE_APP)},
    ),
    "errors": Capability(
        "a bad config",
        _fact("exit 23; an unknown rule field is ignored", "as the app shows it"),
        _fact(
            "exit 1 with the place; a missing outbound, or an unknown field"
            " in a reject rule, passes",
            "as the app shows it",
        ),
        _fact("an unknown key or a name in AllowedIPs fails"),
    ),
}


def supports(key: str, engine: Engine, platform: Platform) -> bool:
    return bool(TABLE[key].cell(engine, platform).supported)


def matrix(engines: Sequence[Engine], platforms: Sequence[Platform]) -> list[list[str]]:
    """A heading, and a row for each capability. A cell names platforms only where they differ."""
    rows = [["capability", *(TITLES[engine] for engine in engines)]]
    for capability in TABLE.values():
        cells = ("; ".join(_variants(capability, engine, platforms)) for engine in engines)
        rows.append([capability.label, *cells])
    return rows


def markdown(engines: Sequence[Engine], platforms: Sequence[Platform]) -> list[str]:
    heading, *rows = (f"| {' | '.join(row)} |" for row in matrix(engines, platforms))
    return [heading, "|---" * (len(engines) + 1) + "|", *rows]


def _variants(row: Capability, engine: Engine, platforms: Sequence[Platform]) -> Iterator[str]:
    alike: dict[Cell, list[str]] = {}
    for platform in platforms:
        alike.setdefault(row.cell(engine, platform), []).append(TITLES[platform])
    if len(alike) == 1:
        yield from map(str, alike)
    else:
        yield from (f"{c} ({', '.join(where)})" for c, where in alike.items() if c != Cell(False))
