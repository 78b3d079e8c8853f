"""Reads a sing-box configuration: outbounds, endpoints, routing and DNS.

A rule's fields fall into groups: all groups must hold, and any one field of each.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from turnout.convert.importing import values
from turnout.convert.importing.fields import (
    Fields,
    items,
    mapping,
    parse_json,
    shown,
    text,
    texts,
)
from turnout.convert.importing.findings import (
    DNS_BY_NAME_ONLY,
    DNS_TUNING,
    NO_FAKE_ADDRESSES,
    NO_HOSTS,
    OWN_SETTINGS,
    Findings,
    ForeignRule,
    dns_server,
    use_dns_server,
    use_dns_servers_for,
)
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
    CHAINED,
    EVERYTHING,
    Choice,
    Outbounds,
    server_endpoint,
    wg_quick,
)
from turnout.core.rules import InSet, NameKind
from turnout.core.text import decode_text
from turnout.core.verdict import BLOCK, DIRECT
from turnout.nodes.sing_box import link_from_sing_box

_TIES = ("bind_interface", "inet4_bind_address", "inet6_bind_address", "netns")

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
}
_ACTION_KEYS = (
    *("type", "invert", "action", "outbound", "method", "no_drop", "sniffer", "timeout"),
    *("strategy", "server", "disable_cache", "rewrite_ttl", "client_subnet"),
    *("udp_timeout", "udp_connect", "udp_disable_domain_unmapping"),
    *("network_strategy", "fallback_delay", "override_address", "override_port"),
    *("tls_fragment", "tls_record_fragment", "tls_fragment_fallback_delay"),
)

_ALTERING = ("override_address", "override_port", "tls_fragment", "tls_record_fragment")
_TUN_SPLITS = ("route_address", "route_exclude_address", "include_", "exclude_")


def _action_of(found: Findings, tag: str, outbound: Fields, place: str) -> str:
    kind = text(outbound.get("type"))
    if kind == "block":
        return BLOCK
    if outbound.get("detour"):
        raise ValueError(CHAINED)
    if any(map(outbound.get, _TIES)):
        raise ValueError("a route cannot be tied to an interface or a source address")
    if kind == "direct":
        if outbound.get("override_address") or outbound.get("override_port"):
            raise ValueError("a flow's destination is never rewritten")
        return DIRECT
    if mapping(outbound.get("multiplex")).get("enabled"):
        found.ignore(f"{place}.multiplex", "each flow gets a connection of its own")
    if outbound.get("network"):
        found.note(f"{place}.network", "the node is offered both TCP and UDP")
    if kind == "wireguard":
        return found.add_node(tag, wg_quick=_wireguard(outbound))
    return found.add_node(tag, link_from_sing_box(outbound))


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
    def __init__(self, found: Findings, inbounds: set[str], mode: str, sets: list[Fields]) -> None:
        self._found, self._inbounds, self._mode = found, inbounds, mode
        self._sets = {text(each.get("tag")): each for each in sets}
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
            case "port" | "port_range":
                closed = (re.sub(":$", ":65535", re.sub("^:", "0:", each)) for each in written)
                return values.ports(each.replace(":", "-") for each in closed)
            case "network":
                return values.transports(written)
            case "clash_mode":
                self._found.note(place, f"is read for the mode {shown(self._mode)} alone")
                return ALWAYS if written[0].lower() == self._mode.lower() else NEVER
            case "inbound":
                if self._inbounds and self._inbounds <= set(written):
                    return ALWAYS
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

    def _rules_of(self, tag: str, entry: Fields) -> list[Fields] | str:
        """The set's rules, or the name of the list that stands for it."""
        if entry.get("type") == "remote":
            return self._found.add_url(tag, text(entry.get("url")))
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
            if key.startswith(_TUN_SPLITS) and value:
                found.refuse(f"inbounds[{index}].{key}", "write this split as rules")
    api = mapping(mapping(document.get("experimental"), "experimental").get("clash_api"))
    conditions = Conditions(
        found,
        {text(inbound.get("tag")) for inbound in inbounds},
        text(api.get("default_mode") or "Rule"),
        [mapping(each, "a rule set") for each in items(route.get("rule_set"))],
    )
    if inbounds and all(inbound.get("domain_strategy") for inbound in inbounds):
        conditions.resolved = ALWAYS
    for index, rule in enumerate(items(route.get("rules"))):
        with found.part(place := f"route.rules[{index}]"):
            _read_rule(found, mapping(rule, "a rule"), place, conditions, outbounds)
    with found.part("dns"):
        _read_dns(found, mapping(document.get("dns"), "dns"), outbounds)


def _read_outbounds(found: Findings, document: Fields, final: str) -> Outbounds:
    outbounds = Outbounds(found)
    for section in ("outbounds", "endpoints"):
        for index, written in enumerate(items(document.get(section))):
            outbound = mapping(written, f"{section}[{index}]")
            kind = text(outbound.get("type"))
            tag = text(outbound.get("tag")) or f"{kind}-{index + 1}"
            if section == "outbounds":
                final = final or tag
            with found.part(place := f"{section}[{index}] ({tag})"):
                members = texts(outbound.get("default")) + texts(outbound.get("outbounds"))
                if kind in ("selector", "urltest"):
                    is_manual = kind == "selector"
                    choice = Choice(place, members, "manual" if is_manual else "fastest")
                    outbounds.choices[tag] = choice
                elif kind == "dns":
                    outbounds.internal.add(tag)
                    found.ignore(place, DNS_TUNING)
                else:
                    outbounds.actions[tag] = _action_of(found, tag, outbound, place)
    if not final:
        outbounds.actions[final] = DIRECT
    outbounds.settle(final, "route.final")
    return outbounds


def _read_rule(
    found: Findings, rule: Fields, place: str, conditions: Conditions, outbounds: Outbounds
) -> None:
    action, tag = text(rule.get("action") or "route"), text(rule.get("outbound"))
    if any(map(rule.get, _ALTERING)):
        found.refuse(place, "a flow is never rewritten or fragmented")
    if action in ("sniff", "hijack-dns", "route-options") or tag in outbounds.internal:
        found.ignore(place, "Turnout sniffs, answers DNS and times flows by itself")
    elif action == "resolve":
        resolved = either([conditions.resolved, conditions.read(rule, place)])
        conditions.resolved = ALWAYS if terms_of(resolved) == [Term()] else resolved
    elif action in ("route", "reject", "bypass", "direct"):
        target = BLOCK if action == "reject" else DIRECT
        if action == "route" or (action == "bypass" and tag):
            target = outbounds.action(tag, place)
        elif action != "reject":
            raise ValueError(f"the action {shown(action)} needs an outbound")
        found.rules.append(ForeignRule(place, conditions.read(rule, place), target))
    else:
        raise ValueError(f"Turnout has no action like {shown(action)}")


def _read_dns(found: Findings, dns: Fields, outbounds: Outbounds) -> None:
    for key in dns:
        if key not in ("servers", "rules", "final"):
            found.ignore(f"dns.{key}", DNS_TUNING)
    servers: dict[str, tuple[str, bool]] = {}
    fakes = set()
    for index, written in enumerate(items(dns.get("servers"))):
        with found.part(place := f"dns.servers[{index}]"):
            entry = mapping(written, "a server")
            tag, detour = text(entry.get("tag") or index), text(entry.get("detour"))
            if "fakeip" in (entry.get("type"), entry.get("address")):
                fakes.add(tag)
                found.ignore(place, NO_FAKE_ADDRESSES)
            else:
                # The older form, with `address`, goes by the default outbound.
                usual = found.default if "address" in entry else DIRECT
                route = outbounds.action(detour, place) if detour else usual
                servers[tag] = dns_server(_dns_address(entry)), route != DIRECT
    final = text(dns.get("final")) or next(iter(servers), "")
    if final in servers:
        use_dns_server(found, *servers[final])
    for index, written in enumerate(items(dns.get("rules"))):
        with found.part(place := f"dns.rules[{index}]"):
            rule = mapping(written, "a rule")
            tag, keys = text(rule.get("server")), rule.keys() - {"server", "action"}
            if tag in fakes or keys in ({"outbound"}, {"clash_mode"}):
                found.ignore(place, DNS_TUNING)
            elif tag in servers and keys == {"domain_suffix"}:
                suffixes = (each.removeprefix(".") for each in texts(rule["domain_suffix"]))
                use_dns_servers_for(found, suffixes, [servers[tag][0]])
            else:
                raise ValueError(DNS_BY_NAME_ONLY)


def _dns_address(entry: Fields) -> str:
    kind, host = text(entry.get("type")), text(entry.get("server"))
    if kind == "hosts":
        raise ValueError(NO_HOSTS)
    if not kind or kind in ("local", "dhcp"):
        return "system" if kind else text(entry.get("address"))
    address = f"{kind}://[{host}]" if ":" in host else f"{kind}://{host}"
    address += f":{text(entry['server_port'])}" if entry.get("server_port") else ""
    name = text(mapping(entry.get("tls"), "tls").get("server_name"))
    return address + text(entry.get("path")) + (f"#{name}" if name else "")
