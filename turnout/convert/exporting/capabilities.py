"""The table of what each engine can express on each platform, and the check of rules against it.

The docs are generated from the same table.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final, NamedTuple, get_args

from turnout.convert.exporting.model import Engine, Export, Objection, is_package, is_path
from turnout.core.conditions import ANY_CASE, is_windows_path
from turnout.core.rules import (
    AddressIn,
    DayIn,
    DeviceIs,
    InSet,
    MacIs,
    NameIs,
    OnNetwork,
    OwnerIs,
    PortIn,
    Private,
    ProtocolIn,
    Rule,
    SourceIn,
    SourcePortIn,
    Test,
    TimeIn,
    TransportIs,
    leaves_of,
    parts_of,
)
from turnout.core.sets import RuleSet
from turnout.core.verdict import BLOCK, DIRECT
from turnout.engines.common import Platform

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

_DESKTOPS: Final[tuple[Platform, ...]] = ("linux", "macos", "windows")

_CONSENT = "the system's VPN consent"
_BY_THE_APP = "the app reconnects"

_PLAIN_TESTS = {
    PortIn: "port",
    TransportIs: "transport",
    SourceIn: "source",
    SourcePortIn: "source_port",
    ProtocolIn: "protocol",
    MacIs: "mac",
    Private: "cidr",
    TimeIn: "schedule",
    DayIn: "schedule",
    OnNetwork: "network",
}
_ADVICE = {
    "app": "route by destination instead",
    "domain": "list its addresses instead, or export to sing-box or xray",
    "user": "name the user's programs instead",
    "mac": "name the host's address instead",
    "protocol": "drop that condition, or export to sing-box",
    "block": "export to sing-box or xray",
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


_YES, _NO, _ON_DESKTOPS = _yes(), _no(), _yes(only=_DESKTOPS)
_AS_CHOSEN = _yes("as chosen at export")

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
    "app_any_case": Capability("an app's name in any case", _NO, _ON_DESKTOPS, _NO),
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
    "source_port": Capability("a source port", _YES, _YES, _NO),
    "protocol": Capability(
        "a protocol as Turnout reads it", _NO, _yes("without BitTorrent's DHT"), _NO
    ),
    "mac": Capability("a source MAC address", _NO, _NO, _NO),
    "schedule": Capability("a time or a day", _NO, _NO, _NO),
    "network": Capability("a named network", _NO, _NO, _NO),
    "direct": Capability("direct", _YES, _YES, _yes("left out of AllowedIPs")),
    "block": Capability("block", _YES, _YES, _NO),
    "named_node": Capability("a named node", _YES, _YES, _yes("one node in an export")),
    "selected_node": Capability("the selected node", *[_yes("as selected at export")] * 3),
    "fastest": Capability("a fastest group", _YES, _YES, _NO),
    "failover": Capability("a failover group", _YES, _NO, _NO),
    "manual": Capability("a manual group", _AS_CHOSEN, _yes("a selector"), _AS_CHOSEN),
    "balance": Capability("a balance group", _NO, _NO, _NO),
    "chain": Capability("a node through another", _YES, _YES, _NO),
    "interface": Capability("an interface node", _NO, _yes(only=("linux",)), _NO),
    "dns_hosts": Capability("fixed DNS answers", _NO, _YES, _NO),
    "dns_sets": Capability("DNS servers by set", _YES, _YES, _NO),
    "dns_ipv6": Capability("DNS without IPv6", _YES, _YES, _NO),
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


def own_block(export: Export) -> str:
    """The way out of any objection to a rule."""
    return f"give it rules of its own under `engines: {export.engine}:`"


def table_objections(export: Export) -> list[Objection]:
    """One for each rule that the engine cannot express. A set may be missing from `export`."""
    found = []
    for number, rule in enumerate(export.rules, 1):
        if faults := dict(_faults(rule, export)):
            advice = ", and ".join(dict.fromkeys(faults.values()))
            found.append(
                Objection(number, ", and ".join(faults), f"{advice}, or {own_block(export)}")
            )
    if None in (carriers := export.carriers()):
        reason = "there is no node for tunnel traffic"
        found.append(Objection(carriers[None], reason, "turnout node add NAME LINK"))
    return found


def dns_objections(export: Export) -> Iterator[Objection]:
    dns, engine = export.dns, TITLES[export.engine]
    advice = "take it out, or export to sing-box"
    if dns.hosts and export.engine == "xray":
        yield Objection(None, "Xray would not keep a node or a blocked name to dns.hosts", advice)
    elif dns.hosts and export.engine == "wireguard":
        yield Objection(None, f"{engine} answers no DNS, so it cannot carry dns.hosts", advice)
    if not dns.ipv6 and export.engine == "wireguard":
        yield Objection(None, f"{engine} answers no DNS, so it cannot carry dns.ipv6", advice)
    for each in dns.sets:
        if each.reference not in export.sets:
            reason = f"{each.reference} in dns.names has not been fetched"
            yield Objection(None, reason, "run `turnout list update`")


def _faults(rule: Rule, export: Export) -> Iterator[tuple[str, str]]:
    """Each as a reason and advice."""
    for test in leaves_of(rule.condition):
        if not isinstance(test, InSet):
            yield from _lacking(_needed_by(test, export), export)
            if isinstance(test, OwnerIs):
                if ANY_CASE in test.key and export.engine != "sing-box":
                    reason = f"{TITLES[export.engine]} minds the case of a program's name"
                    yield reason, f"write it without {ANY_CASE}"
                yield from _foreign_path(test.key.partition(":")[2].removeprefix(ANY_CASE), export)
            elif isinstance(test, ProtocolIn) and _misses_dht(rule, test, export):
                yield "sing-box does not recognise BitTorrent's DHT", "add `tcp`, or name the app"
        elif test.reference in export.sets:
            for key in _needed_by_set(export.sets[test.reference], export):
                for reason, advice in _lacking(key, export):
                    yield f"{reason}, which {test} holds", advice
        else:
            yield f"{test} has not been fetched", "run `turnout list update`"
    if export.target(rule.action_in(export.mode)) == BLOCK and not supports(
        "block", export.engine, export.platform
    ):
        yield f"{TITLES[export.engine]} cannot block", _ADVICE["block"]


def _misses_dht(rule: Rule, test: ProtocolIn, export: Export) -> bool:
    """A rule that sends it direct may miss some, since that exposes nothing."""
    parts = parts_of(rule.condition)
    if export.engine != "sing-box" or "bittorrent" not in test.protocols:
        return False
    is_direct = export.target(rule.action_in(export.mode)) == DIRECT
    return TransportIs("tcp") not in parts and is_direct != (test in parts)


def _lacking(key: str, export: Export) -> Iterator[tuple[str, str]]:
    engine, platform = export.engine, export.platform
    if supports(key, engine, platform):
        return
    kind = key.partition("_")[0]
    advice = _ADVICE.get(kind, "drop that condition")
    if kind == "app" and supports("app_package", engine, platform):
        advice = "name its package, as in app:org.mozilla.firefox"
    elif kind == "app" and platform == "android":
        advice = "export to sing-box or wireguard"
    what = "apps" if kind == "app" and platform == "ios" else TABLE[key].label
    yield f"{TITLES[engine]} on {TITLES[platform]} cannot match {what}", advice


def _needed_by(test: Test, export: Export) -> str:
    if isinstance(test, NameIs):
        return f"domain_{test.kind}"
    if isinstance(test, AddressIn):
        return "ip" if test.network.num_addresses == 1 else "cidr"
    if isinstance(test, DeviceIs):
        return "mac" if any(isinstance(each, MacIs) for each in test.members) else "source"
    if not isinstance(test, OwnerIs):
        return _PLAIN_TESTS[type(test)]
    kind, _, value = test.key.replace(ANY_CASE, "", 1).partition(":")
    if kind == "user":
        return "user"
    if value.endswith(("/", "\\")):
        return "app_folder"
    if is_path(value):
        return "app_path"
    return "app_package" if export.platform in PHONES and is_package(value) else "app_name"


def _needed_by_set(members: RuleSet, export: Export) -> Iterator[str]:
    for layer in members.layers():
        if layer.indexed_names or layer.keywords or layer.regexes:
            yield "domain_suffix"
        # A list names programs of many systems, and those of another one match nothing anywhere.
        if layer.owners:
            yield "app_package" if export.platform in PHONES else "app_name"


def _foreign_path(value: str, export: Export) -> Iterator[tuple[str, str]]:
    """An engine loads a path of another system, and never matches it."""
    if not is_path(value) or not supports("app_path", export.engine, export.platform):
        return
    if is_windows_path(value) != (export.platform == "windows"):
        system = TITLES[export.platform]
        yield f"no program on {system} has such a path", f"write its name or its path on {system}"
