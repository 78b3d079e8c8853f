"""The meaning of the rules, written the slow and obvious way.

A truth is True, False, or the `Fact` flags that it waits for.
"""

import re
from dataclasses import dataclass, replace
from ipaddress import ip_address, ip_network

from turnout import UNKNOWN, Decision, Fact, RuleSet, Verdict
from turnout.core import rules as r
from turnout.core.private import is_private_address, is_private_name


@dataclass
class PlainSet:
    names: list
    networks: list
    owners: list
    no_resolve: bool
    exceptions: "PlainSet | None"

    def compile(self):
        return RuleSet(
            self.names,
            self.networks,
            self.owners,
            no_resolve=self.no_resolve,
            exceptions=self.exceptions and self.exceptions.compile(),
        )

    def without_networks(self):
        exceptions = self.exceptions and self.exceptions.without_networks()
        return replace(self, networks=[], exceptions=exceptions)


def negation(truth):
    return not truth if isinstance(truth, bool) else truth


def every(truths):
    waits = Fact(0)
    for truth in truths:
        if truth is False:
            return False
        if truth is not True:
            waits |= truth
    return waits or True


def some(truths):
    return negation(every(map(negation, truths)))


def ask(value, fact, predicate):
    return fact if value is UNKNOWN else value is not None and bool(predicate(value))


def name_matches(kind, value, name):
    if kind == "keyword":
        return value in name
    if kind == "regexp":
        return re.search(value, name)
    return (kind != "sub" and name == value) or (kind != "full" and name.endswith("." + value))


def in_unloaded(reference, facts):
    kind, _, category = reference.partition(":")
    if kind in ("geoip", "asn"):
        private = ask(facts.address, Fact.ADDRESS, is_private_address)
        if category == "private":
            return some([private, Fact.LIST])
        return every([negation(private), Fact.LIST])
    if kind == "geosite":
        named = ask(
            facts.name, Fact.NAME, lambda n: category == "private" or not is_private_name(n)
        )
        return every([named, Fact.LIST])
    named = ask(facts.name, Fact.NAME, lambda name: not is_private_name(name))
    return every([some([negation(holds(r.Private(), facts, {})), named]), Fact.LIST])


def in_set(members, facts):
    tests = [r.NameIs(*entry) for entry in members.names] + [*map(r.OwnerIs, members.owners)]
    if not (members.no_resolve and facts.by_name):
        tests += [r.AddressIn(ip_network(network)) for network in members.networks]
    excepted = in_set(members.exceptions, facts) if members.exceptions else False
    return every([some(holds(test, facts, {}) for test in tests), negation(excepted)])


def holds(condition, facts, sets):
    match condition:
        case r.AllOf(parts):
            return every(holds(part, facts, sets) for part in parts)
        case r.Not(test):
            return negation(holds(test, facts, sets))
        case r.NameIs(kind, value):
            return ask(facts.name, Fact.NAME, lambda name: name_matches(kind, value, name))
        case r.AddressIn(network):
            return ask(facts.address, Fact.ADDRESS, lambda text: ip_address(text) in network)
        case r.SourceIn(network):
            return ask(facts.source, Fact.SOURCE, lambda text: ip_address(text) in network)
        case r.MacIs(mac):
            return ask(facts.mac, Fact.MAC, mac.__eq__)
        case r.PortIn(ranges):
            return ask(facts.port, Fact.PORT, lambda port: any(a <= port <= b for a, b in ranges))
        case r.SourcePortIn(ranges):
            ports = [port for a, b in ranges for port in range(a, b + 1)]
            return ask(facts.source_port, Fact.SOURCE_PORT, ports.__contains__)
        case r.ProtocolIn(protocols):
            return ask(facts.protocol, Fact.PROTOCOL, protocols.__contains__)
        case r.TransportIs(transport):
            return ask(facts.transport, Fact.TRANSPORT, transport.__eq__)
        case r.OwnerIs(key):
            return ask(facts.owner, Fact.OWNER, lambda keys: key in keys)
        case r.InSet(reference):
            members = sets.get(reference)
            return in_set(members, facts) if members else in_unloaded(reference, facts)
    if facts.by_name:
        return isinstance(facts.name, str) and is_private_name(facts.name)
    return isinstance(facts.address, str) and is_private_address(facts.address)


def needs_address(test, sets):
    if not isinstance(test, r.InSet):
        return isinstance(test, r.AddressIn)
    members = sets.get(test.reference)
    if members is None:
        return test.reference.startswith(("geoip:", "asn:"))
    return members.networks and not (members.names or members.owners)


def decide(rules, mode, sets, facts):
    listed, default = ("direct", "tunnel") if mode == "exclusive" else ("tunnel", "direct")
    walked = []
    for number, rule in enumerate(rules, 1):
        tests = r.leaves_of(rule.condition)
        seen = sets
        if rule.no_resolve and facts.by_name:
            if any(needs_address(test, sets) for test in tests):
                continue
            seen = {name: each and each.without_networks() for name, each in sets.items()}
        walked.append((Verdict(rule.action or listed, number), holds(rule.condition, facts, seen)))
    walked.append((Verdict("direct", None, "private"), holds(r.Private(), facts, sets)))
    walked.append((Verdict(default, None, "default"), True))
    end = next(at for at, (_, truth) in enumerate(walked) if truth is True)
    possible = [(verdict, truth) for verdict, truth in walked[: end + 1] if truth is not False]
    needs, firsts = Fact(0), {}
    for at, (verdict, truth) in enumerate(possible[:-1]):
        firsts.setdefault(verdict.action, verdict)
        if any(later.action != verdict.action for later, _ in possible[at:]):
            needs |= truth
    return Decision((*firsts.values(), possible[-1][0]), needs)
