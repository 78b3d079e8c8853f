"""Holds each rule against the capability table."""

from collections.abc import Iterator

from turnout.convert.exporting.capabilities import PHONES, TABLE, TITLES, supports
from turnout.convert.exporting.programs import is_package, is_path
from turnout.core.conditions import is_windows_path
from turnout.core.rules import (
    AddressIn,
    InSet,
    MacIs,
    NameIs,
    OwnerIs,
    PortIn,
    Private,
    Rule,
    SourceIn,
    Test,
    TransportIs,
    leaves_of,
)
from turnout.core.sets import RuleSet
from turnout.core.verdict import BLOCK
from turnout.engines.export_model import Export, Objection

_PLAIN_TESTS = {
    PortIn: "port",
    TransportIs: "transport",
    SourceIn: "source",
    MacIs: "mac",
    Private: "cidr",
}
_ADVICE = {
    "app": "route by destination instead",
    "domain": "list its addresses instead, or export to sing-box or xray",
    "user": "name the user's programs instead",
    "mac": "name the host's address instead",
    "block": "export to sing-box or xray",
}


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


def _faults(rule: Rule, export: Export) -> Iterator[tuple[str, str]]:
    """Each as a reason and advice."""
    for test in leaves_of(rule.condition):
        if not isinstance(test, InSet):
            yield from _lacking(_needed_by(test, export), export)
            if isinstance(test, OwnerIs):
                yield from _foreign_path(test.key.partition(":")[2], export)
        elif test.reference in export.sets:
            for key in _needed_by_set(export.sets[test.reference], export):
                for reason, advice in _lacking(key, export):
                    yield f"{reason}, which {test} holds", advice
        else:
            yield f"{test} has not been fetched", "run `turnout list update`"
    if rule.action == BLOCK and not supports("block", export.engine, export.platform):
        yield f"{TITLES[export.engine]} cannot block", _ADVICE["block"]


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
    if not isinstance(test, OwnerIs):
        return _PLAIN_TESTS[type(test)]
    kind, _, value = test.key.partition(":")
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
