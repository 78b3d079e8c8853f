"""Writes a whole profile as a configuration for stock Xray.

Xray's rules have one list for each fact and no `not`, so the steps are flattened first. A negated
range is complemented. For negated names or programs, the rules below are repeated for just the
flows that the `not` lets through, ahead of the rule itself.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, Generic, NamedTuple, TypeVar

from turnout.convert.exporting import formulas as f
from turnout.convert.exporting.formulas import (
    IPV4,
    IPV6,
    SPANNED,
    Formula,
    Inexpressible,
    Leaf,
    Negation,
    Spans,
    common,
    networks_of,
    without,
)
from turnout.convert.exporting.model import Export, Objection, is_path, with_exe
from turnout.convert.exporting.plan import (
    BESIDES_NAME,
    TUN_ADDRESSES,
    Ask,
    Entry,
    ExportPlan,
    Lookup,
    Step,
    common_names,
    compact,
    names_without,
    spelled,
)
from turnout.core.addresses import show_endpoint
from turnout.core.conditions import ANY_CASE
from turnout.core.private import PRIVATE_NETWORKS
from turnout.core.verdict import BLOCK, DIRECT
from turnout.engines import xray
from turnout.engines.common import Json, duration
from turnout.nodes.wireguard import WireGuard

MAX_ADDED_RULES: Final = 5000

_WHOLE: dict[str, Spans] = {
    "address": IPV4 + IPV6,
    "source": IPV4 + IPV6,
    "port": ((1, 65535),),
    "source_port": ((1, 65535),),
    "transport": ((0, 1),),
}
_TOO_MANY = (
    f"without `not`, Xray would need over {MAX_ADDED_RULES} more rules to keep the order",
    "put the exception in a rule of its own above, or export to sing-box",
)

# Xray gives these, and names of one label, to its `localhost` server whatever that is told to take.
_RESERVED = ("local", "localdomain", "localhost", "lan", "home.arpa", "example", "invalid", "test")

_T = TypeVar("_T")

NXDOMAIN: Final = 3
DEFAULT_PROBE: Final = "https://www.gstatic.com/generate_204"
DEFAULT_PROBE_SECONDS: Final = 60

_PREFIXES = {"suffix": "domain:", "sub": "domain:."}
_RESOLVED = {"domainStrategy": "ForceIPv4v6"}  # never the system's resolver behind the rules' back


Clause = dict[str, tuple[Any, ...]]  # the values of each fact; all facts must match


class Row(NamedTuple, Generic[_T]):
    clause: Clause
    result: _T


class Refusal(Exception):
    def __init__(self, objections: list[Objection]) -> None:
        self.objections = objections


def flatten(steps: Sequence[tuple[Formula, _T, int | None]]) -> list[Row[_T]]:
    """Takes each step's condition, result and rule number. The last step must always hold."""
    rows: list[Row[_T]] = []
    objections = []
    for when, result, rule in reversed(steps):
        try:
            for clause, unless in _clauses(when):
                ahead = [row for each in unless for row in _within(rows, clause, each)]
                while ahead and ahead[-1].result == result:
                    ahead.pop()
                rows[:0] = [*ahead, Row(clause, result)]
                if len(rows) > MAX_ADDED_RULES + 4 * len(steps):
                    raise Refusal([Objection(rule, *_TOO_MANY)])
        except Inexpressible as error:
            objections.append(Objection(rule, *error.args))
    if objections:
        raise Refusal(objections[::-1])
    end = next((at for at, row in enumerate(rows) if not row.clause), len(rows))
    return rows[: end + 1]


def _within(rows: Sequence[Row[_T]], clause: Clause, excepted: Leaf) -> Iterator[Row[_T]]:
    if (part := meet(clause, {excepted.kind: excepted.values})) is None:
        return
    for row in rows:
        if (shared := meet(part, row.clause)) is not None:
            yield Row(shared, row.result)
            if shared == part:
                return


def _clauses(formula: Formula) -> list[tuple[Clause, tuple[Leaf, ...]]]:
    """The ways in which it can hold: each a clause, and the leaves that must not match."""
    if isinstance(formula, Leaf):
        return [({formula.kind: formula.values}, ())]
    if isinstance(formula, Negation):
        kind = formula.leaf.kind
        if kind not in SPANNED:
            return [({}, (formula.leaf,))]
        rest = without(_WHOLE[kind], formula.leaf.values)
        return [({kind: rest}, ())] if rest else []
    if formula.mode == "or":
        return [each for part in formula.parts for each in _clauses(part)]
    found: list[tuple[Clause, tuple[Leaf, ...]]] = [({}, ())]
    for options in map(_clauses, formula.parts):
        if len(found) * len(options) > MAX_ADDED_RULES:
            raise Inexpressible(*_TOO_MANY)
        found = [
            (shared, unless + more)
            for clause, unless in found
            for option, more in options
            if (shared := meet(clause, option)) is not None
        ]
    return found


def meet(left: Clause, right: Clause) -> Clause | None:
    """Both at once; None if no flow can match that."""
    result = left | right
    # Names last: they may be inexpressible where another fact would have ruled the clause out.
    for kind in sorted(left.keys() & right.keys(), key=lambda kind: kind not in SPANNED):
        join: Any = common if kind in SPANNED else common_names if kind == "name" else _programs
        if not (values := join(left[kind], right[kind])):
            return None
        result[kind] = values
    return result


def _programs(left: Sequence[str], right: Sequence[str]) -> tuple[str, ...]:
    found = []
    for pair in ((a, b) for a in left for b in right):
        for wide, narrow in (pair, pair[::-1]):
            is_folder = wide.endswith("/")
            if narrow.startswith(wide) if is_folder else wide in (narrow, narrow.split("/")[-1]):
                found.append(narrow)
            elif is_folder and not is_path(narrow):
                raise Inexpressible(
                    "Xray cannot test a program's name and its folder together",
                    "give the program's exact path",
                )
    return tuple(dict.fromkeys(found))


def ahead_of_system(rows: list[Row[tuple[Ask, ...]]]) -> list[Row[tuple[Ask, ...]]]:
    """Repeats, before the system's resolver, the claims of later servers on reserved names."""
    start, taken, ahead = None, list[Entry](), []
    for at, (clause, asks) in enumerate(rows):
        names = clause.get("name", (("any", ""),))
        if any(ask.server.scheme == "system" for ask in asks):
            start = at if start is None else start
            taken += names
        elif start is not None and (left := tuple(names_without(_reserved(names), taken))):
            ahead.append(Row({"name": left}, asks))
    return [*rows[:start], *ahead, *rows[start:]] if ahead else rows


def _reserved(names: Sequence[Entry]) -> list[Entry]:
    plain = [each for each in names if each[0] != "regexp"]
    found = list(common_names(plain, [("single", ""), *(("suffix", s) for s in _RESERVED)]))
    ending = "|".join(map(re.escape, _RESERVED))
    for kind, text in names:
        if kind == "regexp":
            as_it_is = re.search(ending, text) is not None
            found.append((kind, text if as_it_is else rf"(?:{text}).*\b(?:{ending})$"))
    return found


def objections(export: Export) -> list[Objection]:
    try:
        plan = ExportPlan(export)
    except f.Inexpressible as error:
        return [Objection(None, *error.args)]
    found = list(plan.objections())
    if not found:
        try:
            _Writer(plan).config()
        except Refusal as refusal:
            found += refusal.objections
    return list(dict.fromkeys(found))


def cautions(export: Export) -> list[str]:
    plan = ExportPlan(export)
    found = list(plan.cautions())
    if any("name" in f.kinds(step.when) for step in plan.by_address):
        found.append(
            "Xray matches name rules only where it can read the name from HTTP, TLS or QUIC"
            if export.tun
            else "Xray matches name rules only when the client gives the proxy a name"
        )
    groups = plan.groups.values()
    if len({(group.url, group.every) for group in groups}) > 1:
        found.append("Xray checks all groups with one URL, at the shortest of their intervals")
    if any(group.tolerance for group in groups):
        found.append("Xray has no tolerance: a group takes whichever member is fastest")
    if not export.dns.ipv6 and plan.node_hosts():
        found.append("with dns.ipv6 off, Xray also resolves the nodes' names to IPv4 only")
    programs = (each for step in plan.by_address for each in f.leaves(step.when))
    if any(ANY_CASE in name for each in programs if each.kind == "program" for name in each.values):
        found.append("Xray minds the case of the programs' names in a list")
    return found


def render(export: Export) -> str:
    """For an export with no `objections`."""
    config = xray.with_minimum(_Writer(ExportPlan(export)).config(), export.platform)
    return json.dumps(config, indent=2) + "\n"


def _tag(route: str) -> str:
    """Closed by a bracket, since a balancer selects its outbounds by prefix."""
    return route if route in (DIRECT, BLOCK) else f"[{route}]"


def _names(entries: Sequence[Entry], dotted: bool = False) -> list[str]:
    return [_PREFIXES.get(kind, f"{kind}:") + value for kind, value in spelled(entries, dotted)]


class _Writer:
    def __init__(self, plan: ExportPlan) -> None:
        self.plan, self.export = plan, plan.export
        # What no rule takes goes to the first outbound.
        self.outbounds: list[Json] = [
            {"tag": BLOCK, "protocol": "blackhole"},
            {"tag": DIRECT, "protocol": "freedom", "streamSettings": {"sockopt": _RESOLVED}},
        ]
        self.rules: list[Json] = []
        self.balancers: list[Json] = []
        self.servers: dict[Ask, Json] = {}

    def config(self) -> Json:
        self._add_nodes()
        observatory = self._add_groups()
        flows = self._tun_rows() if self.export.tun else self._proxy_rows()
        dns = self._dns()
        inbounds = self._tun() if self.export.tun else self._listeners()
        if not self.plan.dotted:
            self.rules.append({"domain": [r"regexp:\.$"], "outboundTag": BLOCK})
        self.rules += [self._match(clause) | self._to(route) for clause, route in flows]
        routing = {
            "domainStrategy": "AsIs" if self.export.tun else "IPOnDemand",
            "rules": [{"type": "field", **rule} for rule in self.rules],
            "balancers": self.balancers,
        }
        return {
            "log": {"loglevel": "warning", "access": "none"},
            "policy": xray.policy(),
            "dns": dns,
            "inbounds": inbounds,
            "outbounds": self.outbounds,
            "routing": routing,
            **observatory,
        }

    def _to(self, route: str) -> Json:
        return {"balancerTag" if route in self.export.groups else "outboundTag": _tag(route)}

    def _add_nodes(self) -> None:
        for name, node in self.plan.nodes.items():
            outbound = xray.outbound(node, _tag(name))
            via = self.plan.vias.get(name)
            outbound["streamSettings"]["sockopt"] = {"dialerProxy": _tag(via)} if via else _RESOLVED
            if isinstance(node, WireGuard):  # or it would ask servers of its own choice
                families = "v4" * node.carries(4) + "v6" * node.carries(6)
                outbound["targetStrategy"] = f"ForceIP{families}"
            self.outbounds.append(outbound)

    def _reentry(self, tag: str, target: Json, group: str = "") -> str:
        """An outbound that leads to `target`, for places where a balancer cannot be named."""
        outbound: Json = {"tag": tag, "protocol": "loopback", "settings": {"inboundTag": tag}}
        if group and any(
            isinstance(self.plan.nodes[n], WireGuard) for n in self.plan.members(group)
        ):
            # Past a loopback nothing is resolved, so WireGuard would ask servers of its choice.
            outbound["targetStrategy"] = "ForceIPv4v6"
        self.outbounds.append(outbound)
        self.rules.append({"inboundTag": [tag], **target})
        return tag

    def _add_groups(self) -> Json:
        groups = self.plan.groups
        held = {member for group in groups.values() for member in group.members}
        for name, group in groups.items():
            if name in held or name in self.plan.vias.values():
                self._reentry(_tag(name), self._to(name), name)
            tags = list(map(_tag, group.members))
            if group.pick == "fastest":
                self._balance(_tag(name), tags, "leastPing", tags[0])
                continue
            fallback = tags[0]
            for place in range(len(tags) - 1, 0, -1):
                link = f"{name} choice {place + 1}"
                self._balance(link, [tags[place]], "roundRobin", fallback)
                fallback = self._reentry(f"to {link}", {"balancerTag": link}, name)
            self._balance(_tag(name), tags[:1], "roundRobin", fallback)
        if not groups:
            return {}
        seconds = min(group.every or DEFAULT_PROBE_SECONDS for group in groups.values())
        watch = {
            "subjectSelector": sorted(map(_tag, held)),
            "probeURL": next((group.url for group in groups.values() if group.url), DEFAULT_PROBE),
            "probeInterval": duration(seconds),
            "enableConcurrency": True,
        }
        return {"observatory": watch}

    def _balance(self, tag: str, members: list[str], strategy: str, fallback: str) -> None:
        self.balancers.append(
            {
                "tag": tag,
                "selector": members,
                "strategy": {"type": strategy},
                "fallbackTag": fallback,
            }
        )

    def _rows(self, steps: Iterable[Step]) -> list[Row[str]]:
        return flatten([(f.rewrite(s.when, self._native), s.route, s.rule) for s in steps])

    def _native(self, leaf: f.Leaf) -> f.Formula:
        if leaf.kind == "user":
            raise Refusal([Objection(None, "Xray cannot match a user", "export to sing-box")])
        if leaf.kind == "program":
            leaf = Leaf("program", tuple(each.removeprefix(ANY_CASE) for each in leaf.values))
        if leaf.kind != "program" or self.export.platform != "windows":
            return leaf
        # Xray tells a path from a name by its forward slashes, on Windows too.
        return f.leaf("program", (with_exe(each).replace("\\", "/") for each in leaf.values))

    def _tun_rows(self) -> list[Row[str]]:
        return self._rows(self.plan.flows(by_name=False))

    def _proxy_rows(self) -> list[Row[str]]:
        """The rules for flows that have a name, and then for those that have only an address."""
        steps = self.plan.flows(by_name=True)
        if self._must_block_first():
            first = next(step.rule for step in self.plan.by_name if step.route == BLOCK)
            steps.insert(0, Step(self.plan.blocked_unresolved(), BLOCK, first))
        named = [
            Row({"name": f.ANY_NAME.values} | row.clause, row.result)
            for row in _ipv4_first(self._rows(steps))
        ]
        nameless = (s._replace(when=f.absent(s.when, "name")) for s in self.plan.flows(False))
        return named + self._rows(compact(nameless))

    def _must_block_first(self) -> bool:
        """Whether an address rule could take a flow whose name Turnout would not resolve."""
        steps = self.plan.by_name
        start = next((n for n, s in enumerate(steps) if "address" in f.kinds(s.when)), len(steps))
        blocks = [f.assume(s.when, ["address"], f.FALSE) for s in steps[start:] if s.route == BLOCK]
        blocks = [each for each in blocks if each != f.FALSE]
        by_more_than_name = any(f.kinds(each) - {"name"} for each in blocks)
        return by_more_than_name or bool(blocks and self._rescuers())

    def _rescuers(self) -> list[Step]:
        """The steps that carry some flows to a name that a later step blocks."""
        steps = self.plan.by_name
        last = max((n for n, step in enumerate(steps) if step.route == BLOCK), default=0)
        sure = (s._replace(when=f.assume(s.when, ["address"], f.FALSE)) for s in steps[:last])
        return [step for step in sure if step.route != BLOCK and f.kinds(step.when) - {"name"}]

    def _match(self, clause: Clause) -> Json:
        rule: Json = {}
        for kind, values in clause.items():
            if kind == "name":
                rule["domain"] = _names(values, self.plan.dotted)
            elif kind in ("address", "source"):
                rule["ip" if kind == "address" else kind] = networks_of(values)
            elif kind in ("port", "source_port"):
                rule["port" if kind == "port" else "sourcePort"] = ",".join(
                    f"{a}" if a == b else f"{a}-{b}" for a, b in values
                )
            elif kind == "transport":
                rule["network"] = ",".join(f.TRANSPORTS[values[0][0] : values[0][1] + 1])
            else:
                rule["process"] = list(values)
        return rule or {"network": "tcp,udp"}

    def _dns(self) -> Json:
        plan = self.plan
        routes = plan.name_routes()
        self._answer_clients(routes)
        if not self.export.tun:
            routes = list(self._with_rescued(routes))
        lookups = [
            Lookup(f.leaf("name", (("full", host) for host in hosts)), asks)
            for hosts, asks in (
                (plan.server_hosts(), plan.bootstrap()),
                (plan.node_hosts(), plan.usual(DIRECT)),
            )
        ]
        lookups += plan.chained_lookups()
        servers: list[Json] = []
        for clause, asks in ahead_of_system(flatten([*lookups, *plan.lookups(routes)])):
            scope = {"domains": _names(clause["name"]), "skipFallback": True} if clause else {}
            listed = [self._server(ask) | scope for ask in asks] or [self._nowhere() | scope]
            listed[-1]["finalQuery"] = True  # a failure must not pass the name to another route
            servers += listed
        self.rules.append({"inboundTag": ["dns blocked"], "outboundTag": BLOCK})
        families = {} if self.export.dns.ipv6 else {"queryStrategy": "UseIPv4"}
        return {"servers": servers, "disableFallbackIfMatch": True, **families}

    def _with_rescued(self, routes: Iterable[Step]) -> Iterator[Step]:
        """Xray has one resolver for all flows, so it must know a name that any flow may reach."""
        rescuers = sorted(self._rescuers(), key=lambda step: step.route == DIRECT)
        for step in routes:
            for each in rescuers if step.route == BLOCK else ():
                if (each.rule or 0) < (step.rule or 0):
                    maybe = f.assume(each.when, BESIDES_NAME, f.TRUE)
                    yield each._replace(when=f.all_of(step.when, maybe))
            yield step

    @staticmethod
    def _nowhere() -> Json:
        return {"address": "tcp://127.0.0.1:9", "tag": "dns blocked", "timeoutMs": 1}

    def _answer_clients(self, routes: Sequence[Step]) -> None:
        rows = flatten([(step.when, step.route == BLOCK, step.rule) for step in routes])
        while rows and not rows[-1].result:
            rows.pop()
        rules: list[Json] = []
        for clause, blocked in rows:
            scope = {"domain": _names(clause["name"])} if clause else {}
            if blocked:
                rules.append({"action": "return", "rCode": NXDOMAIN, **scope})
            else:
                rules.append({"action": "hijack", "qType": "1,28", **scope})
        self.outbounds.append({"tag": "dns", "protocol": "dns", "settings": {"rules": rules}})

    def _server(self, ask: Ask) -> Json:
        if ask not in self.servers:
            self.servers[ask] = self._new_server(ask, f"dns {len(self.servers) + 1}")
        return self.servers[ask]

    def _new_server(self, ask: Ask, tag: str) -> Json:
        server, target = ask.server, self._to(ask.route)
        if server.scheme == "system":
            return {"address": "localhost"}
        place = show_endpoint(server.host, server.port)
        entry: Json = {"address": f"tcp://{place}", "tag": tag}
        if server.scheme == "udp" and not self.plan.lacks_udp(ask.route):
            entry |= {"address": server.host, "port": server.port}
        elif server.scheme == "https":
            shown = show_endpoint(server.tls_name or server.host, server.port)
            entry["address"] = f"https://{shown}{server.path}"
        if server.scheme == "tls" or server.tls_name:
            # Xray has no DoT client: DNS over TCP goes through an outbound that adds the TLS.
            stream: Json = {"sockopt": {"dialerProxy": self._reentry(f"{tag} route", target)}}
            if server.scheme == "tls":
                tls = {"serverName": server.tls_name or server.host, "alpn": ["dot"]}
                # Xray 26.10 otherwise trusts only the authorities that it was built with.
                trust = {"fingerprint": "unsafe", "useSystemCA": True}
                stream |= {"security": "tls", "tlsSettings": tls | trust}
            wrapper = {"tag": tag, "protocol": "freedom", "settings": {"redirect": place}}
            self.outbounds.append(wrapper | {"streamSettings": stream})
            target = {"outboundTag": tag}
        self.rules.append({"inboundTag": [tag], **target})
        return entry if self.plan.has_ipv6(ask.route) else entry | {"queryStrategy": "UseIPv4"}

    def _tun(self) -> list[Json]:
        self.rules.append({"inboundTag": ["tun"], "port": "53", "outboundTag": "dns"})
        self.rules.append({"ip": list(TUN_ADDRESSES), "outboundTag": BLOCK})  # or it would loop
        settings: Json = {
            "name": "utun19" if self.export.platform in ("macos", "ios") else "xray0",
            "gateway": list(TUN_ADDRESSES),
            # Halves, which outrank the default routes without replacing them.
            "autoSystemRoutingTable": ["0.0.0.0/1", "128.0.0.0/1", "::/1", "8000::/1"],
            "autoOutboundsInterface": "auto",
        }
        if self.export.platform == "windows":
            settings["dns"] = ["172.19.0.2"]
        sniffing = {"enabled": True, "destOverride": ["http", "tls", "quic"], "routeOnly": True}
        return [{"tag": "tun", "protocol": "tun", "settings": settings, "sniffing": sniffing}]

    def _listeners(self) -> list[Json]:
        proxy, dns = self.export.proxy, self.export.dns
        accounts = [{"user": user, "pass": password} for user, password in proxy.users.items()]
        socks = {"auth": "password" if accounts else "noauth", "accounts": accounts, "udp": True}
        # The address is never dialled: the `dns` outbound answers.
        questions = {"address": "127.0.0.1", "port": 53, "network": "tcp,udp"}
        inbounds = []
        for tag, protocol, address, port, settings, allow in (
            ("socks", "socks", proxy.address, proxy.socks_port, socks, proxy.allow),
            ("http", "http", proxy.address, proxy.http_port, {"accounts": accounts}, proxy.allow),
            # Xray's SOCKS port answers HTTP too.
            ("mixed", "socks", proxy.address, proxy.mixed_port, socks, proxy.allow),
            (
                "dns",
                "dokodemo-door",
                dns.address,
                dns.port,
                questions,
                dns.allow or PRIVATE_NETWORKS,
            ),
        ):
            if port is None:
                continue
            listener = {"tag": tag, "protocol": protocol, "listen": address, "port": port}
            inbounds.append(listener | {"settings": settings})
            if allow and (others := self.plan.strangers(allow)):
                self.rules.append({"inboundTag": [tag], "source": others, "outboundTag": BLOCK})
        self.rules.append({"inboundTag": ["dns"], "outboundTag": "dns"})
        return inbounds


def _ipv4_first(rows: list[Row[str]]) -> list[Row[str]]:
    """Xray tests all of a name's addresses, where Turnout lets IPv4 decide if there is one."""
    with_ipv6 = (n for n, row in enumerate(rows) if common(row.clause.get("address", ()), IPV6))
    start = next(with_ipv6, len(rows))
    result = rows[:start]
    for clause, route in rows[start:]:
        if (narrowed := meet(clause, {"address": IPV4})) is not None:
            result.append(Row(narrowed, route))
    for clause, route in rows[start:]:
        if (
            narrowed := meet(clause, {"address": IPV6}) if "address" in clause else clause
        ) is not None:
            result.append(Row(narrowed, route))
    return result
