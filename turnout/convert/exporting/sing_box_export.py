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
from turnout.core.private import PRIVATE_NETWORKS
from turnout.core.verdict import BLOCK, DIRECT
from turnout.engines import sing_box
from turnout.engines.common import Json, duration
from turnout.lists.singbox import name_field

MAX_INLINE_VALUES: Final = 32  # a longer list is written once, as a rule set

_REJECT: Json = {"action": "reject", "no_drop": True}
_PROXIES = ["socks", "http", "mixed"]


def objections(export: Export) -> list[Objection]:
    try:
        plan = ExportPlan(export)
    except f.Inexpressible as error:
        return [Objection(None, *error.args)]
    found = list(plan.objections())
    for route in plan.carriers:
        rule, group = export.carriers()[route], export.groups.get(route)
        if group and group.pick == "failover" and len(group.nodes) > 1:
            reason = f"{route}: sing-box has no group that prefers its nodes in order"
            found.append(Objection(rule, reason, "use `pick: fastest`, or name one node"))
        for name in plan.members(route):
            if lack := sing_box.objection(plan.nodes[name]):
                found.append(
                    Objection(rule, f"{name}: {lack}", "use another node, or export to Xray")
                )
    return list(dict.fromkeys(found))


def cautions(export: Export) -> list[str]:
    plan, dns = ExportPlan(export), export.dns
    found = list(plan.cautions())
    if any(len(servers) > 1 for servers in (dns.direct, dns.tunnel, *dns.names.values())):
        found.append("sing-box asks only the first DNS server of each list")
    if not export.tun and any("address" in f.kinds(step.when) for step in plan.by_name):
        found.append("sing-box refuses a name that reaches an address rule and does not resolve")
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
        self.servers: dict[Ask, Json] = {}

    def config(self) -> Json:
        export, plan = self.export, self.plan
        inbounds, rules = self._tun() if export.tun else self._listeners()
        if not plan.dotted:
            rules.append({"domain_regex": [r"\.$"], **_REJECT})
        if not export.tun:
            rules += self._named_rules()
        rules += self._sniffing()
        rules += [self._rule(step) for step in plan.flows(by_name=False)]
        dns = self._dns()
        direct = self._server(plan.usual(DIRECT)[0])
        written = [sing_box.outbound(node, name) for name, node in plan.nodes.items()]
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
                *(self._group(name) for name in plan.carriers if name in export.groups),
                {"type": "direct", "tag": DIRECT},
            ],
            "endpoints": [each for each in written if each["type"] == "wireguard"],
            "route": route,
        }

    def _group(self, name: str) -> Json:
        group = self.export.groups[name]
        outbound: Json = {"type": "urltest", "tag": name, "outbounds": list(group.nodes)}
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
        resolved = False
        for step in self.plan.flows(by_name=True):
            if "address" in f.kinds(step.when) and not resolved:
                maybe = f.assume(step.when, ["address"], f.TRUE)
                resolved = maybe == f.TRUE
                resolve = {"action": "resolve", "strategy": "prefer_ipv4"}
                rules.append(self._match(f.all_of(f.ANY_NAME, maybe)) | resolve)
            when = f.all_of(f.ANY_NAME, f.rewrite(step.when, _ipv4_decides))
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
            case "port":
                return _gathered(
                    ("port", a) if a == b else ("port_range", f"{a}:{b}") for a, b in values
                )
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
        if self.export.platform == "android":
            return "package_name", program
        if self.export.platform == "windows":
            program = with_exe(program).replace("/", "\\")
        if program.endswith(("/", "\\")):
            any_case = "(?i)" * (self.export.platform == "windows")
            return "process_path_regex", f"{any_case}^{_escaped(program)}"
        return "process_path" if is_path(program) else "process_name", program

    def _dns(self) -> Json:
        plan = self.plan
        lookups = plan.lookups(plan.name_routes())
        rules: list[Json] = []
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

    def _dns_rules(self, lookup: Lookup, scope: Json) -> list[Json]:
        match = _logical("and", [scope, self._match(lookup.when)])
        if not lookup.asks:
            return [match | {"action": "predefined", "rcode": "NXDOMAIN"}]
        rule = match | {"server": self._server(lookup.asks[0])}
        if self.plan.has_ipv6(lookup.asks[0].route):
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
                    entry["domain_resolver"] = self._server(self.plan.bootstrap()[0])
        return str(self.servers[ask]["tag"])


def _gathered(pairs: Iterable[tuple[str, object]]) -> Json:
    fields: Json = {}
    for field, value in pairs:
        fields.setdefault(field, []).append(value)
    return fields


def _escaped(text: str) -> str:
    """`re.escape` also escapes characters whose escapes RE2 refuses."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
