"""sing-box's routing and DNS."""

from turnout.convert.importing import resolvers, singbox_nodes
from turnout.convert.importing.fields import Fields, items, mapping, shown, text, texts
from turnout.convert.importing.findings import OWN_SETTINGS, Findings, ForeignRule
from turnout.convert.importing.logic import ALWAYS, Term, either, terms_of
from turnout.convert.importing.outbounds import Choice, Outbounds
from turnout.convert.importing.singbox_conditions import Conditions
from turnout.core.verdict import BLOCK, DIRECT

_ALTERING = ("override_address", "override_port", "tls_fragment", "tls_record_fragment")
_TUN_SPLITS = ("route_address", "route_exclude_address", "include_", "exclude_")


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
                    found.ignore(place, resolvers.TUNING)
                else:
                    outbounds.actions[tag] = singbox_nodes.action_of(found, tag, outbound, place)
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
            found.ignore(f"dns.{key}", resolvers.TUNING)
    servers: dict[str, tuple[str, bool]] = {}
    fakes = set()
    for index, written in enumerate(items(dns.get("servers"))):
        with found.part(place := f"dns.servers[{index}]"):
            entry = mapping(written, "a server")
            tag, detour = text(entry.get("tag") or index), text(entry.get("detour"))
            if "fakeip" in (entry.get("type"), entry.get("address")):
                fakes.add(tag)
                found.ignore(place, resolvers.NO_FAKES)
            else:
                # The older form, with `address`, goes by the default outbound.
                usual = found.default if "address" in entry else DIRECT
                route = outbounds.action(detour, place) if detour else usual
                servers[tag] = resolvers.server(_dns_address(entry)), route != DIRECT
    final = text(dns.get("final")) or next(iter(servers), "")
    if final in servers:
        resolvers.use(found, *servers[final])
    for index, written in enumerate(items(dns.get("rules"))):
        with found.part(place := f"dns.rules[{index}]"):
            rule = mapping(written, "a rule")
            tag, keys = text(rule.get("server")), rule.keys() - {"server", "action"}
            if tag in fakes or keys in ({"outbound"}, {"clash_mode"}):
                found.ignore(place, resolvers.TUNING)
            elif tag in servers and keys == {"domain_suffix"}:
                suffixes = (each.removeprefix(".") for each in texts(rule["domain_suffix"]))
                resolvers.use_for(found, suffixes, [servers[tag][0]])
            else:
                raise ValueError(resolvers.BY_NAME_ONLY)


def _dns_address(entry: Fields) -> str:
    kind, host = text(entry.get("type")), text(entry.get("server"))
    if kind == "hosts":
        raise ValueError(resolvers.NO_HOSTS)
    if not kind or kind in ("local", "dhcp"):
        return "system" if kind else text(entry.get("address"))
    address = f"{kind}://[{host}]" if ":" in host else f"{kind}://{host}"
    address += f":{text(entry['server_port'])}" if entry.get("server_port") else ""
    name = text(mapping(entry.get("tls"), "tls").get("server_name"))
    return address + text(entry.get("path")) + (f"#{name}" if name else "")
