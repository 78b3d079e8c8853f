"""Writes a whole profile as a configuration for stock sing-box, 1.12 or later."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Final

from turnout.convert.exporting import formulas as f
from turnout.convert.exporting.formulas import IPV4, IPV6, common, networks_of
from turnout.convert.exporting.model import Export, Objection, is_path, with_exe
from turnout.convert.exporting.plan import TUN_ADDRESSES, Ask, ExportPlan, Lookup, Step, spelled
from turnout.core.addresses import as_address
from turnout.core.conditions import ANY_CASE
from turnout.core.private import PRIVATE_NETWORKS
from turnout.core.verdict import BLOCK, DIRECT
from turnout.engines import sing_box
from turnout.engines.common import Json, duration
from turnout.lists.singbox import name_field
from turnout.nodes.interface import Interface
from turnout.nodes.wireguard import WireGuard

MAX_INLINE_VALUES: Final = 32  # a longer list is written once, as a rule set

_REJECT: Json = {"action": "reject", "no_drop": True}
_ANY_ADDRESS = f.leaf("address", IPV4 + IPV6)
_PROXIES = ["socks", "http", "mixed"]


def objections(export: Export) -> list[Objection]:
    try:
        plan = ExportPlan(export)
    except f.Inexpressible as error:
        return [Objection(None, *error.args)]
    return list(dict.fromkeys(plan.objections()))


def cautions(export: Export) -> list[str]:
    plan, dns = ExportPlan(export), export.dns
    found = list(plan.cautions())
    listed = (dns.direct, dns.tunnel, *dns.names.values(), *(each.servers for each in dns.sets))
    if any(len(servers) > 1 for servers in listed):
        found.append("sing-box asks only the first DNS server of each list")
    if not export.tun and any("address" in f.kinds(step.when) for step in plan.by_name):
        found.append("sing-box refuses a name that reaches an address rule and does not resolve")
    if "bittorrent" in plan.protocols:
        found.append("sing-box does not recognise BitTorrent's DHT")
    if {"tls", "http", "quic"}.intersection(plan.protocols):
        found.append("to tell the protocol, sing-box reads a flow's name on every port and uses it")
    if not export.tun and any("source_port" in f.kinds(step.when) for step in plan.by_address):
        found.append("for UDP by SOCKS, sing-box may take the source port of the TCP connection")
    if export.tun and any(isinstance(node, Interface) for node in plan.nodes.values()):
        found.append("sing-box captures the client that keeps a link up; give it a direct rule")
    return found


def required_tags(export: Export) -> dict[str, str]:
    """The build tags that the export's nodes need, each with what it is for."""
    nodes = ExportPlan(export).nodes.values()
    return {tag: use for node in nodes for tag, use in sing_box.required_tags(node).items()}


def render(export: Export) -> str:
    """For an export with no `objections`."""
    return json.dumps(_Writer(ExportPlan(export)).config(), indent=2) + "\n"


def _logical(mode: str, rules: Sequence[Json]) -> Json:
    rules = [rule for rule in rules if rule]
    if len(rules) < 2:
        return rules[0] if rules else {}
    return {"type": "logical", "mode": mode, "rules": rules}


def _ipv4_decides(leaf: f.Leaf) -> f.Formula:
    """sing-box tests all of a name's addresses, where Turnout lets IPv4 decide if there is one."""
    if leaf.kind != "address":
        return leaf
    four, six = (f.leaf("address", common(leaf.values, family)) for family in (IPV4, IPV6))
    return f.any_of(four, f.all_of(six, f.negate(f.leaf("address", IPV4))))


class _Writer:
    def __init__(self, plan: ExportPlan) -> None:
        self.plan, self.export = plan, plan.export
        self.rule_sets: dict[f.Leaf, Json] = {}
        self.servers: dict[Ask | str, Json] = {}  # a name stands for its fixed answer

    def config(self) -> Json:
        export, plan = self.export, self.plan
        inbounds, rules = self._tun() if export.tun else self._listeners()
        if not plan.dotted:
            rules.append({"domain_regex": [r"\.$"], **_REJECT})
        rules += self._flow_rules()
        dns = self._dns()
        direct = self._server(plan.usual(DIRECT)[0])
        written = list(map(self._outbound, plan.nodes))
        plain: Json = {"type": "direct", "tag": DIRECT}
        if not export.dns.ipv6:
            plain["domain_resolver"] = self._resolver(DIRECT)
        route: Json = {
            "rules": rules,
            "rule_set": list(self.rule_sets.values()),
            "default_domain_resolver": {"server": direct},
            "auto_detect_interface": export.tun,
        }
        if not rules[-1].keys() - {"outbound"}:
            route["final"] = rules.pop()["outbound"]
        return {
            "log": {"level": "warn"},
            "dns": {"servers": list(self.servers.values()), **dns},
            "inbounds": inbounds,
            "outbounds": [
                *(each for each in written if each["type"] != "wireguard"),
                *map(self._group, plan.groups),
                plain,
            ],
            "endpoints": [each for each in written if each["type"] == "wireguard"],
            "route": route,
        }

    def _flow_rules(self) -> list[Json]:
        steps, protocols = self.plan.flows(by_name=False), self.plan.protocols
        sniffing = self._sniffing()
        by_protocol = [{"action": "sniff", "sniffer": protocols}] if protocols else []
        if self.export.tun:
            return [*sniffing, *by_protocol, *map(self._rule, steps)]
        if not protocols:
            return [*self._named_rules(), *sniffing, *map(self._rule, steps)]
        # Sniffing has to come first and gives names, but only these flows have an address yet.
        return [
            *(self._match(_ANY_ADDRESS) | rule for rule in sniffing),
            *by_protocol,
            *(self._rule(s._replace(when=f.all_of(_ANY_ADDRESS, s.when))) for s in steps),
            *self._named_rules(),
            dict(_REJECT),
        ]

    def _outbound(self, name: str) -> Json:
        node, via = self.plan.nodes[name], self.plan.vias.get(name)
        if isinstance(node, Interface):
            bound = {"bind_interface": node.link, "domain_resolver": self._resolver(name)}
            return {"type": "direct", "tag": name, **bound}
        outbound, hosts = sing_box.outbound(node, name), self.plan.hosts_of(name)
        if via:
            outbound["detour"] = via
        if hosts and (fixed := self._fixed_server(hosts)):
            outbound["domain_resolver"] = fixed
        elif via and hosts and isinstance(node, WireGuard):  # the others leave it to the front
            outbound["domain_resolver"] = self._server(self.plan.usual(via)[0])
        return outbound

    def _resolver(self, route: str) -> Json:
        families = {} if self.export.dns.ipv6 else {"strategy": "ipv4_only"}
        return {"server": self._server(self.plan.usual(route)[0]), **families}

    def _fixed_server(self, hosts: list[str]) -> str | None:
        """A DNS server that gives these names their addresses, if `dns.hosts` has them all."""
        answers = {host: self.export.dns.fixed_addresses(host) for host in hosts}
        if not all(answers.values()):
            return None
        entry = {"type": "hosts", "tag": f"dns-{len(self.servers) + 1}", "predefined": answers}
        return str(self.servers.setdefault(" ".join(hosts), entry)["tag"])

    def _group(self, name: str) -> Json:
        group = self.export.groups[name]
        outbound: Json = {"type": "urltest", "tag": name, "outbounds": list(group.members)}
        if group.pick == "manual":
            return outbound | {"type": "selector", "default": group.members[0]}
        if group.tolerance is not None:  # milliseconds in 16 bits, where 0 means the default
            outbound["tolerance"] = min(max(round(group.tolerance * 1000), 1), 30000)
        if group.url:
            outbound["url"] = group.url
        if group.every:  # sing-box wants the idle time to be the longer
            outbound |= {
                "interval": duration(group.every),
                "idle_timeout": duration(group.every * 10),
            }
        return outbound

    def _tun(self) -> tuple[list[Json], list[Json]]:
        tun = {"type": "tun", "tag": "tun", "address": list(TUN_ADDRESSES)}
        return (
            [tun | {"auto_route": True, "strict_route": True}],
            [{"port": [53], "action": "hijack-dns"}],
        )

    def _listeners(self) -> tuple[list[Json], list[Json]]:
        proxy, dns = self.export.proxy, self.export.dns
        users = [{"username": user, "password": password} for user, password in proxy.users.items()]
        inbounds: list[Json] = []
        rules: list[Json] = []
        for tag, settings, address, port, allow in (
            ("socks", {"users": users}, proxy.address, proxy.socks_port, proxy.allow),
            ("http", {"users": users}, proxy.address, proxy.http_port, proxy.allow),
            ("mixed", {"users": users}, proxy.address, proxy.mixed_port, proxy.allow),
            ("dns", {"type": "direct"}, dns.address, dns.port, dns.allow or PRIVATE_NETWORKS),
        ):
            if port is None:
                continue
            inbounds.append({"type": tag, "tag": tag, "listen": address, "listen_port": port})
            inbounds[-1].update(settings)
            if allow and (others := self.plan.strangers(allow)):
                rules.append({"inbound": [tag], "source_ip_cidr": others, **_REJECT})
        return inbounds, [*rules, {"inbound": ["dns"], "action": "hijack-dns"}]

    def _sniffing(self) -> list[Json]:
        ports = self.export.sniff
        if not ports or not any("name" in f.kinds(step.when) for step in self.plan.by_address):
            return []
        return [{"action": "sniff"} | ({} if ports == "all" else {"port": sorted(ports)})]

    def _named_rules(self) -> list[Json]:
        """Settles every flow that came with a name, before sniffing gives names to the others."""
        rules = []
        resolve = {
            "action": "resolve",
            "strategy": "prefer_ipv4" if self.export.dns.ipv6 else "ipv4_only",
        }
        if self.plan.fixed:  # or a node would be handed the name
            rules.append(self._match(f.any_of(*(names for names, _ in self.plan.fixed))) | resolve)
        excepted = f.any_of(
            f.leaf("name", (("suffix", suffix) for suffix in self.export.dns.names)),
            *(f.names_in(self.export.sets[each.reference]) for each in self.export.dns.sets),
        )
        resolved = False
        for step in self.plan.flows(by_name=True):
            if "address" in f.kinds(step.when) and not resolved:
                maybe = f.assume(step.when, ["address"], f.TRUE)
                resolved = maybe == f.TRUE
                rules.append(self._match(f.all_of(f.ANY_NAME, maybe)) | resolve)
            when = f.all_of(f.ANY_NAME, f.rewrite(step.when, _ipv4_decides))
            # A direct outbound has one resolver, and only this action follows the DNS rules.
            is_plain = step.route == DIRECT or isinstance(
                self.plan.nodes.get(step.route), Interface
            )
            if is_plain and excepted != f.FALSE:
                rules.append(self._match(f.all_of(when, excepted)) | resolve)
            rules.append(self._rule(step._replace(when=when)))
        return rules

    def _rule(self, step: Step) -> Json:
        return self._match(step.when) | (
            _REJECT if step.route == BLOCK else {"outbound": step.route}
        )

    def _match(self, formula: f.Formula) -> Json:
        """One fact to a plain rule, since sing-box would join names and addresses by `or`."""
        if isinstance(formula, f.Join):
            return _logical(formula.mode, list(map(self._match, formula.parts)))
        if isinstance(formula, f.Negation):
            inner = self._match(formula.leaf)
            return {"type": "logical", "mode": "and", "rules": [inner], "invert": True}
        if len(formula.values) <= MAX_INLINE_VALUES or formula.kind == "user":
            return self._fields(formula)
        if formula not in self.rule_sets:
            tag, rules = f"set-{len(self.rule_sets) + 1}", [self._fields(formula)]
            self.rule_sets[formula] = {"type": "inline", "tag": tag, "rules": rules}
        return {"rule_set": [self.rule_sets[formula]["tag"]]}

    def _fields(self, leaf: f.Leaf) -> Json:
        values = leaf.values
        match leaf.kind:
            case "name":
                entries = spelled(values, self.plan.dotted)
                return _gathered(name_field(*entry) for entry in entries)
            case "address" | "source":
                return {
                    "ip_cidr" if leaf.kind == "address" else "source_ip_cidr": networks_of(values)
                }
            case "port" | "source_port":
                return _gathered(
                    (leaf.kind, a) if a == b else (f"{leaf.kind}_range", f"{a}:{b}")
                    for a, b in values
                )
            case "protocol":
                return {"protocol": list(values)}
            case "transport":
                return {"network": list(f.TRANSPORTS[values[0][0] : values[0][1] + 1])}
            case "user":
                owners = _gathered(
                    ("user_id", int(v)) if v.isdecimal() else ("user", v) for v in values
                )
            case "program":
                owners = _gathered(map(self._program, values))
        return _logical("or", [{field: listed} for field, listed in owners.items()])

    def _program(self, program: str) -> tuple[str, str]:
        is_blind, program = program.startswith(ANY_CASE), program.removeprefix(ANY_CASE)
        if self.export.platform == "android":
            return "package_name", program
        if self.export.platform == "windows":
            program = with_exe(program).replace("/", "\\")
        if program.endswith(("/", "\\")):
            any_case = "(?i)" * (is_blind or self.export.platform == "windows")
            return "process_path_regex", f"{any_case}^{_escaped(program)}"
        if is_blind:
            start = "^" if is_path(program) else r"(^|[/\\])"
            return "process_path_regex", f"(?i){start}{_escaped(program)}$"
        return "process_path" if is_path(program) else "process_name", program

    def _dns(self) -> Json:
        plan = self.plan
        lookups = plan.lookups(plan.name_routes())
        rules = self._fixed_answers()
        rules += [rule for each in plan.chained_lookups() for rule in self._dns_rules(each, {})]
        if not self.export.tun:
            # A proxied flow's own look-up knows its port, transport and program too.
            for_flows = plan.lookups(plan.name_routes(["address"]))
            if for_flows != lookups:
                scope = {"inbound": _PROXIES}
                rules += [rule for each in for_flows for rule in self._dns_rules(each, scope)]
        rules += [rule for each in lookups for rule in self._dns_rules(each, {})]
        dns: Json = {"rules": rules, "reverse_mapping": self.export.tun}
        if not rules[-1].keys() - {"server"}:
            dns["final"] = rules.pop()["server"]
        return dns

    def _fixed_answers(self) -> list[Json]:
        blocked: f.Formula = f.FALSE
        passed: f.Formula = f.FALSE
        for step in self.plan.name_routes() if self.plan.fixed else ():
            if step.route == BLOCK:
                blocked = f.any_of(blocked, f.all_of(step.when, f.negate(passed)))
            else:
                passed = f.any_of(passed, step.when)
        rules: list[Json] = []
        for names, addresses in self.plan.fixed:
            four = [f"*. 60 IN A {each}" for each in addresses if ":" not in each]
            six = [f"*. 60 IN AAAA {each}" for each in addresses if ":" in each]
            if not self.export.tun:  # a flow's look-up has no type, and its rules do the blocking
                match = _logical("and", [{"inbound": _PROXIES}, self._match(names)])
                rules.append(match | {"action": "predefined", "answer": four + six})
            if (answered := f.all_of(names, f.negate(blocked))) == f.FALSE:
                continue
            for scope, answer in (
                ({"query_type": ["A"]}, four),
                ({"query_type": ["AAAA"]}, six),
                ({}, []),
            ):
                match = _logical("and", [scope, self._match(answered)])
                rules.append(match | {"action": "predefined", "rcode": "NOERROR", "answer": answer})
        return rules

    def _dns_rules(self, lookup: Lookup, scope: Json) -> list[Json]:
        match = _logical("and", [scope, self._match(lookup.when)])
        if not lookup.asks:
            return [match | {"action": "predefined", "rcode": "NXDOMAIN"}]
        rule = match | {"server": self._server(lookup.asks[0])}
        if self.export.dns.ipv6 and self.plan.has_ipv6(lookup.asks[0].route):
            return [rule]
        no_ipv6 = _logical("and", [match, {"query_type": ["AAAA"]}])
        return [no_ipv6 | {"action": "predefined", "rcode": "NOERROR"}, rule]

    def _server(self, ask: Ask) -> str:
        server, route = ask
        if ask not in self.servers:
            entry: Json = {"type": "local", "tag": f"dns-{len(self.servers) + 1}"}
            self.servers[ask] = entry
            if server.scheme != "system":
                by_tcp = server.scheme == "udp" and self.plan.lacks_udp(route)
                entry["type"] = "tcp" if by_tcp else server.scheme
                entry |= {"server": server.host, "server_port": server.port}
                if route != DIRECT:
                    entry["detour"] = route
                if server.path:
                    entry["path"] = server.path
                if server.tls_name:
                    entry["tls"] = {"enabled": True, "server_name": server.tls_name}
                if not as_address(server.host):
                    entry["domain_resolver"] = self._fixed_server([server.host]) or self._server(
                        self.plan.bootstrap()[0]
                    )
        return str(self.servers[ask]["tag"])


def _gathered(pairs: Iterable[tuple[str, object]]) -> Json:
    fields: Json = {}
    for field, value in pairs:
        fields.setdefault(field, []).append(value)
    return fields


def _escaped(text: str) -> str:
    """`re.escape` also escapes characters whose escapes RE2 refuses."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
