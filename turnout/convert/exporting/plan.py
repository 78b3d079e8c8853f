"""Turns a profile into ordered steps, for flows and for DNS questions, in no engine's syntax.

Names are lists of (kind, name) entries. Besides a rule's kinds there are `any`, for every name, and
`single`, for those of one label.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Final, NamedTuple

from turnout.config.model import DnsServer, DnsSettings, SetServers
from turnout.convert.exporting import formulas as f
from turnout.convert.exporting.formulas import (
    FALSE,
    IPV4,
    IPV6,
    TRUE,
    Formula,
    Inexpressible,
    Spans,
    all_of,
    any_of,
    assume,
    common,
    merged,
    networks_of,
    spans_of,
    without,
)
from turnout.convert.exporting.model import Export, Objection
from turnout.core.addresses import as_address
from turnout.core.private import is_private_address
from turnout.core.regexes import compile_regex
from turnout.core.rules import default_action
from turnout.core.verdict import BLOCK, DIRECT
from turnout.nodes.interface import Interface
from turnout.nodes.model import Node, lacks_udp
from turnout.nodes.wireguard import WireGuard

MAX_PATTERNS: Final = 2000  # an engine tries them one by one

_INDEXED = ("suffix", "sub", "full")
_REGEX_TOKEN = re.compile(r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|.", re.S)

# Past this, names are not written a second time with a trailing dot; such a request is refused.
MAX_DOTTED_NAMES: Final = 5000
TUN_ADDRESSES: Final = ("172.19.0.1/30", "fdfe:dcba:9876::1/126")
CHAINED_MTU: Final = 1280
SYSTEM: Final = (DnsServer("system"),)
OWNER: Final = ("program", "user")
BESIDES_NAME: Final = ("address", "source", "port", "source_port", "transport", "protocol", *OWNER)

_UNMATCHED = ("private", "default")


Entry = tuple[str, str]


def spelled(entries: Sequence[Entry], dotted: bool) -> Iterator[Entry]:
    """In a rule's kinds. With `dotted`, a name also matches with a trailing dot."""
    for kind, value in entries:
        if kind in _INDEXED:
            yield kind, value
            if dotted:
                yield kind, f"{value}."
        elif kind == "keyword":
            ends_label = dotted and value.endswith(".")
            yield ("regexp", f"{re.escape(value)}.") if ends_label else (kind, value)
        else:
            tokens = _REGEX_TOKEN.findall({"any": ".", "single": "^[^.]+$"}.get(kind, value))
            yield "regexp", "".join(r"\.?$" if dotted and t in ("$", r"\z") else t for t in tokens)


def common_names(left: Sequence[Entry], right: Sequence[Entry]) -> tuple[Entry, ...]:
    """Entries for exactly the names that both lists hold."""
    if ("any", "") in left or ("any", "") in right:
        return tuple(right if ("any", "") in left else left)
    found: list[Entry] = []
    rests: list[list[Entry]] = []
    for ours, theirs in ((left, right), (right, left)):
        index, patterns = set(theirs), [each for each in theirs if each[0] not in _INDEXED]
        rests.append([])
        for entry in ours:
            (found if _is_covered(entry, index, patterns) else rests[-1]).append(entry)
    made = 0
    for ours, theirs in (rests, rests[::-1]):
        for pattern in (each for each in ours if each[0] not in _INDEXED):
            for other in theirs:
                if other[0] in _INDEXED or pattern < other:
                    found += (shared := _overlap(pattern, other))
                    made += len(shared)
            if made > MAX_PATTERNS:
                raise Inexpressible(
                    f"combining these names takes over {MAX_PATTERNS} regular expressions",
                    "drop the `not` or the keyword, or export to sing-box",
                )
    return tuple(dict.fromkeys(found))


def names_without(entries: Sequence[Entry], taken: Sequence[Entry]) -> Iterator[Entry]:
    """Entries for the names that `taken` lacks. A pattern takes only entries that it covers."""
    index, patterns = set(taken), [each for each in taken if each[0] not in _INDEXED]
    labels_below: dict[str, set[str]] = {}
    for kind, name in taken:
        while kind in _INDEXED and name:
            label, _, name = name.partition(".")
            labels_below.setdefault(name, set()).add(label)
    pending = list(entries)
    while pending:
        kind, name = entry = pending.pop()
        if _is_covered(entry, index, patterns):
            continue
        if kind == "suffix":
            pending += [("full", name), ("sub", name)]
        elif kind == "sub" and (labels := sorted(labels_below.get(name, ()))):
            yield "regexp", rf"(?:^|\.){_other_label(labels)}\.{re.escape(name)}$"
            pending += (("suffix", f"{label}.{name}") for label in labels)
        else:
            yield entry


def _other_label(labels: Sequence[str]) -> str:
    """A pattern for any label but these, without the look-ahead that RE2 lacks."""
    firsts = sorted({label[0] for label in labels if label})
    options = [f"[^.{re.escape(''.join(firsts))}][^.]*"]
    options += (c + _other_label([each[1:] for each in labels if each[:1] == c]) for c in firsts)
    return f"(?:{'|'.join(options)})" + "?" * ("" not in labels)


def _is_covered(entry: Entry, index: set[Entry], patterns: Sequence[Entry]) -> bool:
    kind, name = entry
    if entry in index:
        return True
    if kind in ("regexp", "single"):
        return False
    if any(each == "keyword" and word in name for each, word in patterns):
        return True
    if kind == "keyword":
        return False
    if ("suffix", name) in index or (kind == "full" and any(_holds(p, name) for p in patterns)):
        return True
    while name := name.partition(".")[2]:
        if ("suffix", name) in index or ("sub", name) in index:
            return True
    return False


def _holds(pattern: Entry, name: str) -> bool:
    kind, value = pattern
    if kind == "regexp":
        return bool(compile_regex(value).search(name))
    return "." not in name if kind == "single" else value in name


def _overlap(pattern: Entry, other: Entry) -> list[Entry]:
    """For two entries of which neither covers the other. Two patterns come in sorted order."""
    (kind, value), (other_kind, name) = pattern, other
    if other_kind == "full":
        return []
    apex = [("full", name)] if other_kind == "suffix" and _holds(pattern, name) else []
    if kind == "single":
        return apex
    if "regexp" in (kind, other_kind):
        raise Inexpressible(
            "Xray has neither `not` nor `and` for names, and here one would have to be combined "
            "with a regular expression or a keyword",
            "use suffixes, or put the exception in a rule of its own above, or export to sing-box",
        )
    if other_kind == "single":
        return [] if "." in value else [("regexp", f"^[^.]*{re.escape(value)}[^.]*$")]
    if other_kind == "keyword":
        return [("regexp", "|".join([*_in_order(value, name), *_in_order(name, value)]))]
    if value in f".{name}":
        return [("sub", name)]
    return [("regexp", "|".join(f"{each}$" for each in _in_order(value, f".{name}")))]


def _in_order(first: str, second: str) -> Iterator[str]:
    yield f"{re.escape(first)}.*{re.escape(second)}"
    for size in range(1, min(len(first), len(second)) + 1):
        if first.endswith(second[:size]):
            yield re.escape(first + second[size:])


class Step(NamedTuple):
    when: Formula
    route: str  # `direct`, `block`, a node or a group
    rule: int | None = None
    reason: str = "rule"  # or `private`, `default`


class Ask(NamedTuple):
    """A DNS server, and the route to it."""

    server: DnsServer
    route: str


class Lookup(NamedTuple):
    when: Formula
    asks: tuple[Ask, ...]  # none: the name is blocked
    rule: int | None = None


class ExportPlan:
    def __init__(self, export: Export) -> None:
        self.export = export
        self.fixed = list(_fixed_names(export.dns))
        self.by_name, self.by_address = self._steps(True), self._steps(False)
        names = (each for step in self.by_address for each in f.leaves(step.when))
        self.dotted = sum(len(n.values) for n in names if n.kind == "name") <= MAX_DOTTED_NAMES
        self.carriers = [name for name in export.carriers() if name is not None]
        used = export.below(self.carriers, fronts=True)
        self.nodes = {name: self._node(name) for name in used if name in export.nodes}
        self.groups = {name: export.groups[name] for name in used if name in export.groups}
        self.vias = {name: export.vias[name] for name in self.nodes if name in export.vias}
        self.protocols = sorted(
            {
                protocol
                for step in (*self.by_name, *self.by_address)
                for each in f.leaves(step.when)
                if each.kind == "protocol"
                for protocol in each.values
            }
        )

    def _node(self, name: str) -> Node:
        node = self.export.nodes[name]
        if isinstance(node, WireGuard) and name in self.export.vias:
            return replace(node, mtu=node.mtu or CHAINED_MTU)
        return node

    def _steps(self, by_name: bool) -> list[Step]:
        export = self.export
        steps = [
            Step(f.formula_of(rule, export, by_name), self._route(rule.action_in(export.mode)), n)
            for n, rule in enumerate(export.rules, 1)
        ]
        nearby = (names for names, at in self.fixed if at and is_private_address(at[0]))
        private = any_of(f.PRIVATE_NAME, *nearby) if by_name else f.PRIVATE_ADDRESS
        steps.append(Step(private, DIRECT, None, "private"))
        steps.append(Step(TRUE, self._route(default_action(export.mode)), None, "default"))
        return compact(steps)

    def _route(self, action: str) -> str:
        return self.export.target(action) or BLOCK

    def members(self, route: str) -> tuple[str, ...]:
        """The route's nodes, or `direct` for that route."""
        if route not in self.export.groups:
            return (route,)
        return tuple(name for name in self.export.below([route]) if name in self.nodes)

    def reach(self, route: str) -> Spans:
        """The addresses that some node of the route can carry."""
        found: list[tuple[int, int]] = []
        for node in map(self.nodes.get, self.members(route)):
            if not isinstance(node, WireGuard):
                return IPV4 + IPV6
            allowed = (network for peer in node.peers if peer.host for network in peer.allowed)
            found += spans_of(each for each in allowed if node.has_address(each.version))
        return merged(found)

    def has_ipv6(self, route: str) -> bool:
        return bool(common(self.reach(route), IPV6))

    def lacks_udp(self, route: str) -> bool:
        passed = self.export.below([route], fronts=True)
        return any(lacks_udp(self.nodes[name]) for name in passed if name in self.nodes)

    @staticmethod
    def strangers(allow: Iterable[str]) -> list[str]:
        """The sources that an allow list shuts out, which this machine's own never is."""
        return networks_of(without(IPV4 + IPV6, spans_of([*allow, "127.0.0.0/8", "::1/128"])))

    def flows(self, by_name: bool) -> list[Step]:
        """The steps, with a refusal before each whose node lacks some addresses."""
        steps = []
        for step in self.by_name if by_name else self.by_address:
            reach = self.reach(step.route)
            # A name is resolved in the node's family, so a missing family needs no rule.
            if not (by_name and reach in (IPV4, IPV6)):
                lacking = f.leaf("address", without(IPV4 + IPV6, reach))
                steps.append(Step(all_of(step.when, lacking), BLOCK, step.rule))
            steps.append(step)
        return compact(steps)

    def blocked_unresolved(self) -> Formula:
        """The flows whose name is never resolved, since a rule blocks them at any address."""
        earlier: list[Formula] = []
        blocked: list[Formula] = []
        for step in self.by_name:
            sure = assume(step.when, ["address"], FALSE)
            if step.route == BLOCK:
                blocked.append(all_of(sure, f.negate(any_of(*earlier))))
            else:
                earlier.append(sure)
        return any_of(*blocked)

    def name_routes(self, unknown: Sequence[str] = BESIDES_NAME) -> list[Step]:
        """The route of a name alone. One that some app could tunnel is not asked directly."""
        steps: list[Step] = []
        app_tunnels: list[Step] = []
        for step in self.by_name:
            sure = assume(step.when, unknown, FALSE)
            if step.route == DIRECT and step.reason != "private":
                steps += [each._replace(when=all_of(sure, each.when)) for each in app_tunnels]
            elif step.route in self.carriers and f.kinds(step.when) & set(unknown) & set(OWNER):
                maybe = assume(step.when, unknown, TRUE)
                app_tunnels.append(Step(maybe, step.route, step.rule, "default"))
            steps.append(step._replace(when=sure))
        return compact(steps)

    def lookups(self, routes: Iterable[Step]) -> list[Lookup]:
        """Who is asked for each name, given the names' routes."""
        names = self.export.dns.names
        sets = [
            (each, f.names_in(self.export.sets[each.reference])) for each in self.export.dns.sets
        ]
        found = []
        for step in routes:
            if step.route == BLOCK:
                found.append(Lookup(step.when, (), step.rule))
                continue
            usual = asks(SYSTEM, DIRECT) if step.reason == "private" else self.usual(step.route)
            for suffix in sorted(names, key=len, reverse=True):
                when = all_of(step.when, f.leaf("name", [("suffix", suffix)]))
                special = tuple(self._exception(names[suffix], step))
                found.append(Lookup(when, special or usual, step.rule))
            for each, listed in sets:
                servers = _usable(each, step)
                if servers and (when := all_of(step.when, listed)) != FALSE:
                    found.append(Lookup(when, tuple(self._exception(servers, step)), step.rule))
            found.append(Lookup(step.when, usual, step.rule))
        return found

    def _exception(self, servers: Iterable[DnsServer], step: Step) -> Iterator[Ask]:
        for server in servers:
            nearby = server.scheme == "system" or is_private_address(server.host)
            route = DIRECT if nearby and step.reason in _UNMATCHED else step.route
            if route == DIRECT or server.scheme != "system":
                yield Ask(server, route)

    def usual(self, route: str) -> tuple[Ask, ...]:
        if route == DIRECT:
            return asks(self.export.dns.direct, DIRECT)
        own: list[Ask] = []
        chosen = route
        while (group := self.groups.get(chosen)) and group.pick == "manual":
            chosen = group.members[0]
        for name in self.members(chosen):
            if (
                not isinstance(node := self.nodes[name], WireGuard | Interface)
                or not node.dns_servers
            ):
                return asks(self.export.dns.tunnel, route)
            own += (Ask(DnsServer("udp", host), name) for host in node.dns_servers)
        return tuple(own)

    def hosts_of(self, name: str) -> list[str]:
        """The names of a node's servers."""
        node = self.nodes[name]
        return _names_among(
            [peer.host for peer in node.peers] if isinstance(node, WireGuard) else [node.host]
        )

    def node_hosts(self) -> list[str]:
        """The servers' names that are resolved directly."""
        return _names_among(h for n in self.nodes if n not in self.vias for h in self.hosts_of(n))

    def chained_lookups(self) -> list[Lookup]:
        """The other servers' names, each asked through its front. Outer nodes come first."""
        outer = self.node_hosts()
        return [
            Lookup(f.leaf("name", [("full", host)]), self.usual(self.vias[name]))
            for name in sorted(self.vias, key=lambda n: len(self.export.below([n], fronts=True)))
            for host in self.hosts_of(name)
            if host not in outer
        ]

    def server_hosts(self) -> list[str]:
        dns = self.export.dns
        return _names_among(
            each.host for each in (*dns.direct, *dns.tunnel, *dns.exception_servers)
        )

    def bootstrap(self) -> tuple[Ask, ...]:
        """Who is asked for a DNS server's own name."""
        return asks([s for s in self.export.dns.direct if as_address(s.host)] or SYSTEM, DIRECT)

    def objections(self) -> Iterator[Objection]:
        for route in (*self.carriers, *self.vias.values()):
            if any(ask.server.scheme == "system" for ask in self.usual(route)):
                reason = "the engine cannot ask the system's resolver through a node"
                yield Objection(None, reason, "name a server in dns.tunnel")

    def cautions(self) -> Iterator[str]:
        if not self.dotted:
            yield "the lists are long, so a request for a name with a trailing dot is refused"
        if any("address" in f.kinds(step.when) for step in self.by_name) and not self.export.tun:
            yield "an address rule matches a name when any of its addresses of one family does"


def _usable(listed: SetServers, step: Step) -> list[DnsServer]:
    """Leaves out the servers that would draw a tunnelled name out of its tunnel."""
    if step.route == DIRECT:
        return [*listed.servers]
    takes_private = step.reason not in _UNMATCHED or listed.reference.startswith("list:")
    remote = (server for server in listed.servers if server.scheme != "system")
    return [server for server in remote if takes_private or not is_private_address(server.host)]


def _fixed_names(dns: DnsSettings) -> Iterator[tuple[Formula, list[str]]]:
    """The names that each entry of `dns.hosts` answers for, and its addresses."""
    entries = {key: ("sub", key[2:]) if key[:2] == "*." else ("full", key) for key in dns.hosts}
    for key, entry in entries.items():
        inner = entry[0] == "sub" and [
            each for other, each in entries.items() if other != key and other.endswith(key[1:])
        ]
        names = all_of(f.leaf("name", [entry]), f.negate(f.leaf("name", inner or [])))
        yield names, dns.fixed_addresses(key) or []


def asks(servers: Iterable[DnsServer], route: str) -> tuple[Ask, ...]:
    return tuple(Ask(server, route) for server in servers)


def compact(steps: Iterable[Step]) -> list[Step]:
    """Joins neighbours with one route, and drops the steps that nothing reaches."""
    kept = []
    for _, group in groupby((s for s in steps if s.when != FALSE), _joinable):
        run = list(group)
        kept.append(run[0]._replace(when=any_of(*(step.when for step in run))))
        if kept[-1].when == TRUE:
            break
    return kept


def _joinable(step: Step) -> tuple[object, ...]:
    """A compound rule stays apart, so that an objection names it."""
    return step.route, step.reason, None if isinstance(step.when, f.Leaf) else step.rule


def _names_among(hosts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(host for host in hosts if host and not as_address(host)))
