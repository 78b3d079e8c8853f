"""Reads a sing-box configuration: outbounds, endpoints, routing and DNS.

A rule's fields fall into groups: all groups must hold, and any one field of each.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from turnout.config.edits import AddList, AddNode
from turnout.convert.importing import resolving, values
from turnout.convert.importing.clash import GEODATA
from turnout.convert.importing.fields import (
    Fields,
    items,
    mapping,
    parse_json,
    shown,
    text,
    texts,
)
from turnout.convert.importing.findings import OWN_SETTINGS, Findings, ForeignRule, Remark
from turnout.convert.importing.logic import (
    ALWAYS,
    NEVER,
    UNKNOWN,
    Expression,
    Holds,
    Opposite,
    Term,
    both,
    either,
    terms_of,
)
from turnout.convert.importing.outbounds import (
    EVERYTHING,
    Choice,
    Outbounds,
    Server,
    choices_from,
    interval_of,
    server_endpoint,
    wg_quick,
)
from turnout.core.rules import InSet, NameKind
from turnout.core.text import decode_text
from turnout.core.verdict import BLOCK, DIRECT
from turnout.nodes.sing_box import link_from_sing_box

_TIES = ("inet4_bind_address", "inet6_bind_address", "netns")

MAX_NESTING = 32

_NAME_KINDS: dict[str, NameKind] = {
    "domain": "full",
    "domain_suffix": "suffix",
    "domain_keyword": "keyword",
    "domain_regex": "regexp",
}
_OWNERS = {"process_name": "process", "process_path": "process", "user": "user", "user_id": "user"}
_GROUPS = {
    **dict.fromkeys((*_NAME_KINDS, "geosite", "geoip", "ip_cidr", "ip_is_private"), "destination"),
    **dict.fromkeys(("source_ip_cidr", "source_ip_is_private", "source_geoip"), "source"),
    "port_range": "port",
    "source_port_range": "source_port",
}
_ACTION_KEYS = (
    *("type", "invert", "action", "outbound", "method", "no_drop", "sniffer", "timeout"),
    *("strategy", "server", "disable_cache", "rewrite_ttl", "client_subnet"),
    *("udp_timeout", "udp_connect", "udp_disable_domain_unmapping"),
    *("network_strategy", "fallback_delay", "override_address", "override_port"),
    *("tls_fragment", "tls_record_fragment", "tls_fragment_fallback_delay"),
)

_GROUP_KEYS = ("type", "tag", "outbounds", "default", "url", "interval", "tolerance")
_REWRITING = ("override_address", "override_port")
_FRAGMENTING = ("tls_fragment", "tls_record_fragment")
_TUN_SPLITS = (
    *("route_address", "route_exclude_address", "include_", "exclude_"),
    *("inet4_route_", "inet6_route_"),
)


def _read_outbound(
    found: Findings, outbounds: Outbounds, tag: str, entry: Fields, place: str
) -> None:
    kind, through = text(entry.get("type")), text(entry.get("detour"))
    if any(map(entry.get, _TIES)):
        raise ValueError("a route cannot be tied to a source address or a namespace")
    if not through and (interface := text(entry.get("bind_interface"))):
        through = outbounds.interface(interface, place)
    if kind == "block":
        outbounds.actions[tag] = BLOCK
    elif kind == "direct":
        if any(map(entry.get, _REWRITING)):
            raise ValueError("a flow's destination is never rewritten")
        outbounds.actions[tag] = outbounds.action(through, place) if through else DIRECT
    else:
        if mapping(entry.get("multiplex")).get("enabled"):
            found.ignore(f"{place}.multiplex", "each flow gets a connection of its own")
        if entry.get("network"):
            found.note(f"{place}.network", "the node is offered both TCP and UDP")
        handled = ("detour", "bind_interface", "multiplex", "network")
        plain = {key: value for key, value in entry.items() if key not in handled}
        if kind == "wireguard":
            node = AddNode("", wg_quick=_wireguard(plain))
        else:
            node = AddNode("", link_from_sing_box(plain))
        outbounds.add_server(tag, Server(place, node, through))


def _wireguard(outbound: Fields) -> str:
    """An endpoint, or the outbound that came before it."""
    peers = [mapping(peer, "a peer") for peer in items(outbound.get("peers"))] or [outbound]
    interface = {
        "PrivateKey": outbound.get("private_key"),
        "Address": outbound.get("address") or outbound.get("local_address"),
        "MTU": outbound.get("mtu") or 1408,  # sing-box's own
        "Reserved": peers[0].get("reserved"),
    }
    return wg_quick(interface, map(_peer, peers))


def _peer(peer: Fields) -> dict[str, object]:
    host, port = peer.get("address") or peer.get("server"), peer.get("port")
    return {
        "PublicKey": peer.get("public_key") or peer.get("peer_public_key"),
        "PresharedKey": peer.get("pre_shared_key"),
        "Endpoint": host and server_endpoint(host, port or peer.get("server_port")),
        "AllowedIPs": peer.get("allowed_ips") or EVERYTHING,
        "PersistentKeepalive": peer.get("persistent_keepalive_interval"),
    }


Groups = dict[str, list[Expression]]


class Conditions:
    def __init__(
        self,
        found: Findings,
        outbounds: Outbounds,
        inbounds: set[str],
        mode: str,
        sets: list[Fields],
    ) -> None:
        self._outbounds = outbounds
        self._found, self._inbounds, self._mode = found, inbounds, mode
        self._sets = {text(each.get("tag")): each for each in sets}
        self.unused = dict.fromkeys(self._sets)
        self.resolved: Expression = NEVER  # the flows whose names have been looked up so far

    def read(self, rule: Fields, place: str, depth: int = 0) -> Expression:
        if depth > MAX_NESTING:
            raise ValueError(f"is nested more than {MAX_NESTING} deep")
        if rule.get("type") == "logical":
            if rule.get("mode") not in ("and", "or") or not rule.get("rules"):
                raise ValueError("a logical rule needs rules, and the mode `and` or `or`")
            parts = (
                self.read(mapping(each, "a rule"), f"{place}.rules[{index}]", depth + 1)
                for index, each in enumerate(items(rule["rules"]))
            )
            condition = both(parts) if rule["mode"] == "and" else either(parts)
        else:
            groups = self._groups(rule, place)
            tags = texts(rule.get("rule_set"))
            with_sets = [self._with_set(groups, tag, place, depth) for tag in tags]
            condition = either(with_sets) if tags else _all_groups(groups)
        return Opposite(condition) if rule.get("invert") else condition

    def _groups(self, rule: Fields, place: str) -> Groups:
        groups: Groups = defaultdict(list)
        for key, value in rule.items():
            if key not in (*_ACTION_KEYS, "rule_set") and items(value) and value is not False:
                group = groups[_GROUPS.get(key, key)]
                group.append(UNKNOWN)
                with self._found.part(f"{place}.{key}"):
                    group[-1] = self._field(key, texts(value), f"{place}.{key}")
        return groups

    def _field(self, key: str, written: list[str], place: str) -> Expression:
        any_value = partial(values.any_value, self._found, place, written)
        match key:
            case _ if key in _NAME_KINDS:
                return any_value(partial(_name, _NAME_KINDS[key]))
            case _ if key in _OWNERS:
                return any_value(partial(values.prefixed, _OWNERS[key]))
            case "process_path_regex":
                return any_value(values.program_pattern)
            case "geosite":
                return any_value(partial(values.prefixed, "geosite"))
            case "geoip":
                return self._address(lambda given: any_value(partial(_country, given=given)))
            case "ip_cidr":
                return self._address(lambda given: any_value(partial(values.network, given=given)))
            case "ip_is_private":
                return self._address(partial(values.networks, values.NOT_PUBLIC))
            case "ip_version" if written in (["4"], ["6"]):
                return values.network("0.0.0.0/0" if written == ["4"] else "::/0", given=True)
            case "source_ip_cidr":
                return any_value(partial(values.prefixed, "from"))
            case "source_ip_is_private":
                return values.sources(values.NOT_PUBLIC)
            case "port" | "port_range" | "source_port" | "source_port_range":
                closed = (re.sub(":$", ":65535", re.sub("^:", "0:", each)) for each in written)
                prefix = "source-port" if key.startswith("source") else "port"
                return values.ports((each.replace(":", "-") for each in closed), prefix)
            case "network":
                return any_value(lambda _: values.transports(written))
            case "protocol":
                return any_value(partial(values.prefixed, "protocol"))
            case "package_name":
                self._found.ignore(place, "only Android has packages")
                return NEVER
            case "clash_mode":
                self._found.note(place, f"is read for the mode {shown(self._mode)} alone")
                return ALWAYS if written[0].lower() == self._mode.lower() else NEVER
            case "inbound":
                if self._inbounds and self._inbounds <= set(written):
                    return ALWAYS
                if self._inbounds and self._inbounds.isdisjoint(written):
                    self._found.ignore(place, "names no listener that carries traffic")
                    return NEVER
                raise ValueError("rules cannot tell listeners apart")
        raise ValueError("Turnout has no such condition")

    def _address(self, test: Callable[[bool], Expression]) -> Expression:
        """A name has no address until a `resolve` action has been reached."""
        if self.resolved in (ALWAYS, NEVER):
            return test(self.resolved == NEVER)
        return either([test(True), both([self.resolved, test(False)])])

    def _with_set(self, groups: Groups, tag: str, place: str, depth: int) -> Expression:
        """A set of one plain rule lends its fields to the groups; any other is a further group."""
        with self._found.part(place := f"{place}.rule_set ({tag})"):
            if tag not in self._sets:
                raise ValueError("there is no such rule set")
            rules = self._rules_of(tag, self._sets[tag])
            if isinstance(rules, str):
                more = {"destination": [self._listed(tag, rules, place)]}
            elif len(rules) == 1 and not {"rules", "invert", "rule_set"} & rules[0].keys():
                more = self._groups(rules[0], place)
            else:
                more = {"rule_set": [self.read(rule, place, depth + 1) for rule in rules]}
            shared = {*_GROUPS.values()} & groups.keys() & more.keys()
            apart = [v for side in (groups, more) for k, v in side.items() if k not in shared]
            return both(map(either, [*(groups[key] + more[key] for key in shared), *apart]))
        return UNKNOWN

    def name_keys(self, tag: str) -> list[str]:
        """The keys of `dns.names` that stand for a rule set."""
        if tag not in self._sets:
            raise ValueError(f"there is no rule set {shown(tag)}")
        if "geoip" in tag.lower():
            raise ValueError(resolving.BY_NAME_ONLY)
        if isinstance(rules := self._rules_of(tag, self._sets[tag]), str):
            return [f"list:{rules}"]
        if any(rule.keys() - {"domain", "domain_suffix"} for rule in rules):
            raise ValueError(resolving.BY_NAME_ONLY)
        return [name for rule in rules for names in rule.values() for name in texts(names)]

    def _rules_of(self, tag: str, entry: Fields) -> list[Fields] | str:
        """The set's rules, or the name of the list that stands for it."""
        self.unused.pop(tag, None)
        if entry.get("type") == "remote":
            client = entry.get("http_client")
            detour = client.get("detour") if isinstance(client, dict) else None
            place, detour = f"route.rule_set ({tag})", detour or entry.get("download_detour")
            via = self._outbounds.download_route(text(detour), place)
            every = interval_of(text(entry.get("update_interval")))
            return self._found.add_list(
                tag, AddList("", text(entry.get("url")), every=every, via=via)
            )
        if entry.get("type") == "local":
            data = self._found.read_beside(text(entry.get("path")))
            if data.startswith(b"SRS"):
                return self._found.add_copy(tag, data, f"route.rule_set ({tag})")
            entry = mapping(parse_json(decode_text(data, "replace")), "a rule set")
        return [mapping(rule, "a rule") for rule in items(entry.get("rules"))]

    def _listed(self, tag: str, name: str, place: str) -> Expression:
        test, entry = InSet(f"list:{name}"), self._sets[tag]
        source = f"{tag} {text(entry.get('url') or entry.get('path')).rpartition('/')[2]}".lower()
        if "geoip" in source:
            return self._address(partial(Holds, test))
        if self.resolved != ALWAYS and "geosite" not in source:
            self._found.note(place, "if it holds networks, names are looked up to test them")
        return Holds(test)


def _all_groups(groups: Groups) -> Expression:
    return both(map(either, groups.values()))


def _name(kind: NameKind, value: str) -> Expression:
    if kind != "regexp" and value != value.lower():
        raise values.NeverMatchesError("sing-box compares it with names in lower case")
    return values.name(kind, value)


def _country(code: str, given: bool) -> Expression:
    if code == "private":
        return values.networks(values.NOT_PUBLIC, given)
    return values.prefixed("geoip", code, given)


def read(found: Findings, document: Fields) -> None:
    route = mapping(document.get("route"), "route")
    for key in document:
        if key not in ("outbounds", "endpoints", "route", "dns"):
            found.ignore(key, OWN_SETTINGS)
    for key in route:
        if key not in ("rules", "rule_set", "final"):
            found.ignore(f"route.{key}", OWN_SETTINGS)
    outbounds = _read_outbounds(found, document, text(route.get("final")))
    inbounds = [mapping(each, "an inbound") for each in items(document.get("inbounds"))]
    for index, inbound in enumerate(inbounds):
        for key, value in inbound.items():
            if key.endswith("route_exclude_address"):
                values.bypass(found, f"inbounds[{index}].{key}", texts(value))
            elif key.startswith(_TUN_SPLITS) and value:
                found.note(f"inbounds[{index}].{key}", values.NO_CAPTURE_SPLIT)
    for kind in ("geosite", "geoip"):
        if "MetaCubeX" in text(mapping(route.get(kind), kind).get("download_url")):
            found.geodata[kind] = GEODATA[kind]  # the same codes, in a format that Turnout reads
    api = mapping(mapping(document.get("experimental"), "experimental").get("clash_api"))
    conditions = Conditions(
        found,
        outbounds,
        # A `direct` listener is there for DNS or one forwarded port.
        {text(each.get("tag")) for each in inbounds if each.get("type") != "direct"},
        text(api.get("default_mode") or "Rule"),
        [mapping(each, "a rule set") for each in items(route.get("rule_set"))],
    )
    if inbounds and all(inbound.get("domain_strategy") for inbound in inbounds):
        conditions.resolved = ALWAYS
    for index, rule in enumerate(items(route.get("rules"))):
        with found.part(place := f"route.rules[{index}]"):
            _read_rule(found, mapping(rule, "a rule"), place, conditions, outbounds)
    with found.aside("dns"):
        _read_dns(found, mapping(document.get("dns"), "dns"), outbounds, conditions)
    for tag in conditions.unused:
        found.ignore(f"route.rule_set ({tag})", "no rule uses it")
    outbounds.note_losses()


def _read_outbounds(found: Findings, document: Fields, final: str) -> Outbounds:
    outbounds = Outbounds(found)
    for section in ("outbounds", "endpoints"):
        for index, written in enumerate(items(document.get(section))):
            outbound = mapping(written, f"{section}[{index}]")
            kind = text(outbound.get("type"))
            tag = text(outbound.get("tag")) or f"{kind}-{index + 1}"
            if section == "outbounds":
                final = final or tag
            place = f"{section}[{index}] ({tag})"
            try:
                if kind in ("selector", "urltest"):
                    outbounds.choices[tag] = _choice(outbound, place)
                    for key in (key for key in outbound if key not in _GROUP_KEYS):
                        found.ignore(f"outbounds: {key}", "Turnout runs groups in its own way")
                elif kind == "dns":
                    outbounds.internal.add(tag)
                    found.ignore(place, resolving.TUNING)
                else:
                    _read_outbound(found, outbounds, tag, outbound, place)
            except ValueError as error:
                outbounds.lost[tag] = Remark(place, str(error))
    if not final:
        outbounds.actions[final] = DIRECT
    outbounds.settle(final, "route.final")
    return outbounds


def _choice(outbound: Fields, place: str) -> Choice:
    members = texts(outbound.get("outbounds"))
    if outbound["type"] == "selector":
        return Choice(place, members, "manual", text(outbound.get("default")))
    every, url, tolerance = (text(outbound.get(key)) for key in ("interval", "url", "tolerance"))
    return Choice(place, members, "fastest", every=every, url=url, tolerance=tolerance)


def _read_rule(
    found: Findings, rule: Fields, place: str, conditions: Conditions, outbounds: Outbounds
) -> None:
    action, tag = text(rule.get("action") or "route"), text(rule.get("outbound"))
    if any(map(rule.get, _REWRITING)):
        found.refuse(place, "a flow's destination is never rewritten")
    if any(map(rule.get, _FRAGMENTING)):
        found.note(place, "a flow is never fragmented")
    if action in ("sniff", "hijack-dns", "route-options") or tag in outbounds.internal:
        found.ignore(place, "Turnout sniffs, answers DNS and times flows by itself")
    elif action == "resolve":
        resolved = either([conditions.resolved, conditions.read(rule, place)])
        conditions.resolved = ALWAYS if terms_of(resolved) == [Term()] else resolved
    elif action in ("route", "reject", "bypass", "direct"):
        target = BLOCK if action == "reject" else DIRECT
        if action == "route" or (action == "bypass" and tag):
            target = outbounds.action(tag, place)
        found.rules.append(ForeignRule(place, conditions.read(rule, place), target))
    else:
        raise ValueError(f"Turnout has no action like {shown(action)}")


def _read_dns(found: Findings, dns: Fields, outbounds: Outbounds, conditions: Conditions) -> None:
    if dns.get("strategy") == "ipv4_only":
        found.dns_ipv6 = False
    for key in dns:
        if key not in ("servers", "rules", "final") and dns[key] != "ipv4_only":
            found.ignore(f"dns.{key}", resolving.TUNING)
    servers: dict[str, tuple[str, bool]] = {}
    needless = set()
    for index, written in enumerate(items(dns.get("servers"))):
        with found.aside(place := f"dns.servers[{index}]"):
            entry = mapping(written, "a server")
            tag, detour = text(entry.get("tag") or index), text(entry.get("detour"))
            if "fakeip" in (entry.get("type"), entry.get("address")):
                needless.add(tag)
                found.ignore(place, resolving.NO_FAKE_ADDRESSES)
            elif entry.get("type") == "hosts":
                needless.add(tag)
                for name, addresses in mapping(entry.get("predefined"), "predefined").items():
                    with found.aside(f"{place} ({name})"):
                        resolving.use_answers(found, [name], texts(addresses))
                if entry.get("path"):
                    raise ValueError("only the system's hosts file is read")
            else:
                # The older form, with `address`, goes by the default outbound.
                usual = found.default if "address" in entry else DIRECT
                route = (outbounds.usable(detour) or BLOCK) if detour else usual
                is_tunnelled = choices_from(found, route)[-1] != DIRECT
                servers[tag] = resolving.server(_dns_address(entry)), is_tunnelled
    final = text(dns.get("final")) or next(iter(servers), "")
    # The other route's names go to the first server that is reached by that route.
    for tag in sorted(servers, key=lambda tag: tag != final):
        if ("tunnel" if servers[tag][1] else "direct") not in found.dns:
            resolving.use_server(found, *servers[tag])
    for index, written in enumerate(items(dns.get("rules"))):
        with found.aside(place := f"dns.rules[{index}]"):
            rule = mapping(written, "a rule")
            tag, keys = text(rule.get("server")), rule.keys() - _ACTION_KEYS[2:]
            if tag in needless or keys in (set(), {"clash_mode"}):
                found.ignore(place, resolving.TUNING)
                continue
            if tag not in servers:
                raise ValueError("a rule can only choose a usable server")
            if keys - {"domain", "domain_suffix", "geosite", "rule_set"}:
                raise ValueError(resolving.BY_NAME_ONLY)
            names = texts(rule.get("domain")) + texts(rule.get("domain_suffix"))
            names += [f"geosite:{code}" for code in texts(rule.get("geosite"))]
            for each in texts(rule.get("rule_set")):
                with found.aside(f"{place} ({each})"):
                    names += conditions.name_keys(each)
            for name in names:
                with found.aside(f"{place} ({name})"):
                    resolving.use_servers_for(found, name, [servers[tag][0]], place)
            if "domain" in keys:
                found.note(place, resolving.WHOLE_DOMAIN)


def _dns_address(entry: Fields) -> str:
    kind, host = text(entry.get("type")), text(entry.get("server"))
    if not kind or kind in ("local", "dhcp"):
        return "system" if kind else text(entry.get("address"))
    address = f"{kind}://[{host}]" if ":" in host else f"{kind}://{host}"
    address += f":{text(entry['server_port'])}" if entry.get("server_port") else ""
    name = text(mapping(entry.get("tls"), "tls").get("server_name"))
    return address + text(entry.get("path")) + (f"#{name}" if name else "")
