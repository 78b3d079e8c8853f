"""Conditions that match a flow, for the front ends to offer as a new rule."""

from collections.abc import Iterator
from ipaddress import ip_address

from turnout.control.messages import FlowInfo
from turnout.control.rule_messages import Proposal
from turnout.core.addresses import as_address
from turnout.core.conditions import PREFIXES, parse_network
from turnout.core.grammar import parse_rule
from turnout.core.names import normalise_name
from turnout.core.rules import AddressIn, Test, leaves_of
from turnout.core.sites import registrable
from turnout.core.text import printable


def propose_rules(flow: FlowInfo) -> list[Proposal]:
    """The likeliest first. What no rule can spell is left out."""
    proposals: dict[str, Proposal] = {}
    for label, *wanted in _candidates(flow):
        try:
            tests = [_test(prefix, value) for prefix, value in wanted]
            rule = parse_rule(" ".join(map(str, tests)))
        except ValueError:
            continue
        if set(leaves_of(rule.condition)) == set(tests):  # the text means what it was made from
            proposals.setdefault(rule.text, Proposal(printable(label), rule.text))
    return list(proposals.values())


def _candidates(flow: FlowInfo) -> Iterator[tuple[str, *tuple[tuple[str, str], ...]]]:
    """A label, then each condition as a prefix and its value."""
    name, place = _plain_name(flow.name), None
    if name:
        if site := registrable(name):
            yield f"All of {site}", ("domain", site)
        yield f"Only {name}", (place := ("full", name))
    if address := as_address(flow.address or ""):
        yield f"The address {address}", ("", address)
        place = place or ("", address)
    if app := flow.app_id or flow.app:
        yield f"Everything from {flow.app or app}", ("app", app)
        if place:
            yield f"{flow.app or app}, to {place[1]} only", ("app", app), place
    source = as_address(flow.client.rpartition(":")[0].strip("[]"))
    if source and not ip_address(source).is_loopback:
        yield f"Everything from {source}", ("from", source)
    if flow.transport in ("tcp", "udp"):
        if place:
            yield f"{place[1]}, port {flow.port} only", place, ("port", str(flow.port))
        yield f"Port {flow.port}, anywhere", ("port", str(flow.port))


def _plain_name(name: str | None) -> str | None:
    try:
        return normalise_name(name) if name else None
    except ValueError:
        return None


def _test(prefix: str, value: str) -> Test:
    return PREFIXES[prefix](value) if prefix else AddressIn(parse_network(value))
