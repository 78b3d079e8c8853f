"""Works out where a device's traffic goes now, by asking the rules in force."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from turnout.config.devices import device_rule
from turnout.control.messages import DeviceState, NodeStatus
from turnout.core.facts import UNKNOWN, Facts, Unknown
from turnout.core.verdict import BLOCK, DIRECT, Verdict
from turnout.router.snapshot import Snapshot, facts_of_address

_OWN_RULES = {
    "block": "It is blocked until the block is lifted.",
    "schedule": "Its schedule blocks it now.",
    "route": "It has a route of its own.",
}


class DeviceRoute(NamedTuple):
    state: DeviceState
    label: str
    detail: str


def route_of(
    snapshot: Snapshot,
    nodes: Mapping[str, NodeStatus],
    addresses: Sequence[str],
    mac: str | Unknown | None,
) -> DeviceRoute:
    """Of traffic that no rule picks out by its destination, with a word on the rest."""
    sources: list[str | None] = [each for each in addresses if not each.startswith("fe80:")]
    found: dict[str, tuple[str, Verdict]] = {}
    has_exceptions = False
    for source in sources or [None]:
        facts = Facts(source=source, mac=mac)
        verdict = snapshot.decide(facts).safest
        route = snapshot.route(verdict, facts)
        found.setdefault(route, (source or "", verdict))
        anything = replace(facts_of_address(""), name=UNKNOWN, address=UNKNOWN)
        anything = replace(anything, source=source, mac=mac, owner=None)
        has_exceptions |= any(
            each.rule is not None and snapshot.route(each, facts) != route
            for each in snapshot.decide(anything).candidates
        )
    each_way = {route: _describe(snapshot, nodes, route, it[1]) for route, it in found.items()}
    if len(each_way) > 1:
        ways = "; ".join(f"{found[route][0]}: {it.label}" for route, it in each_way.items())
        return DeviceRoute("mixed", "Differs by address", f"{ways}.")
    [only] = each_way.values()
    if has_exceptions:
        return only._replace(
            detail=f"{only.detail} Other rules send some of its traffic elsewhere."
        )
    return only


def _describe(
    snapshot: Snapshot, nodes: Mapping[str, NodeStatus], route: str, verdict: Verdict
) -> DeviceRoute:
    why = "No rule picks it out, so it takes the default route."
    if verdict.rule:
        own = device_rule(snapshot.classifier.rules[verdict.rule - 1])
        why = _OWN_RULES[own.kind] if own else f"Rule {verdict.rule} decides: {verdict.text}."
    if route == BLOCK:
        is_locked = verdict.action == DIRECT
        why = "It would go direct, which lockdown forbids." if is_locked else why
        return DeviceRoute("blocked", "Blocked", why)
    if route == DIRECT:
        return DeviceRoute("direct", "Direct", why)
    if (node := nodes.get(route)) is None:
        return DeviceRoute("down", "No VPN server", "Its traffic is refused until you add one.")
    name = node.title or node.name
    if not node.up:
        detail = f"Nothing gets through {name}, and its traffic is not sent direct instead."
        return DeviceRoute("down", "VPN is down", detail)
    return DeviceRoute("vpn", "VPN" if route == snapshot.config.selected else f"VPN: {name}", why)
