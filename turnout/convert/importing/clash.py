"""The proxies, groups, rules and DNS of Clash and mihomo."""

from turnout.convert.importing import resolvers, spelling
from turnout.convert.importing.clash_conditions import Conditions, split_rule
from turnout.convert.importing.documents import parse_yaml
from turnout.convert.importing.fields import Fields, items, mapping, shown, text, texts
from turnout.convert.importing.findings import OWN_SETTINGS, Findings, ForeignRule
from turnout.convert.importing.outbounds import Choice, Outbounds
from turnout.core.regexes import compile_regex
from turnout.core.verdict import BLOCK, DIRECT
from turnout.nodes.clash import node_from_clash
from turnout.nodes.links import format_link

_READ = ("proxies", "proxy-groups", "proxy-providers", "rules", "rule-providers", "mode", "dns")
_BUILT_IN = {"DIRECT": DIRECT, "COMPATIBLE": DIRECT, "REJECT": BLOCK, "REJECT-DROP": BLOCK}


def read(found: Findings, document: Fields) -> None:
    for key, value in document.items():
        if key in ("hosts", "tunnels", "script") and value:
            found.refuse(key, resolvers.NO_HOSTS if key == "hosts" else "Turnout has no such thing")
        elif key not in _READ:
            found.ignore(key, OWN_SETTINGS)
    outbounds = _read_outbounds(found, document)
    mode, default = text(document.get("mode") or "rule").lower(), "DIRECT"
    rules = []
    if mode == "rule":
        for index, line in enumerate(items(document.get("rules"))):
            with found.part(place := f"rules[{index}]"):
                rules.append((place, *split_rule(text(line), has_target=True)))
        default = next((rule[3] for rule in rules if rule[1] in ("MATCH", "FINAL")), default)
    elif mode in ("global", "direct"):
        found.ignore("rules", f"Clash does not use them in the mode {mode}")
        default = mode.upper()
        if mode == "global" and default not in outbounds.choices:
            nodes = [tag for tag, action in outbounds.actions.items() if action in found.nodes]
            outbounds.choices[default] = Choice("mode", nodes, "manual")
            found.note("mode", "the file does not say which proxy is chosen, so the first is")
    else:
        raise ValueError("mode must be rule, global or direct")
    outbounds.settle(default, "the MATCH rule")
    conditions = Conditions(found, mapping(document.get("rule-providers"), "rule-providers"))
    for place, kind, value, target, options in rules:
        if target == "PASS":
            found.ignore(place, "PASS leaves the flow to the later rules")
        else:
            condition = conditions.read(kind, value, options, place, depth=0)
            found.rules.append(ForeignRule(place, condition, outbounds.action(target, place)))
    with found.part("dns"):
        _read_dns(found, mapping(document.get("dns"), "dns"), outbounds)


def _read_outbounds(found: Findings, document: Fields) -> Outbounds:
    outbounds = Outbounds(found)
    outbounds.actions |= _BUILT_IN
    proxies = _read_proxies(found, outbounds, document.get("proxies"), "proxies")
    provided: dict[str, list[str]] = {}
    for name, written in mapping(document.get("proxy-providers"), "proxy-providers").items():
        with found.part(place := f"proxy-providers.{name}"):
            provider = mapping(written, "a provider")
            provided[name] = _read_provider(found, outbounds, name, provider, place)
    for index, written in enumerate(items(document.get("proxy-groups"))):
        with found.part(place := f"proxy-groups[{index}]"):
            group = mapping(written, "a group")
            name, members = text(group.get("name")), _members(found, group, proxies, provided)
            outbounds.choices[name] = _choice(found, group, members, f"{place} ({name})")
    return outbounds


def _read_proxies(found: Findings, outbounds: Outbounds, listed: object, section: str) -> list[str]:
    tags = []
    for index, written in enumerate(items(listed)):
        proxy = mapping(written, f"{section}[{index}]")
        tags.append(tag := text(proxy.get("name")))
        with found.part(f"{section}[{index}] ({tag})"):
            if proxy.get("dialer-proxy"):
                raise ValueError(spelling.CHAINED)
            if proxy.get("interface-name"):
                raise ValueError("a route cannot be tied to an interface")
            action = _BUILT_IN.get(text(proxy.get("type")).upper())
            outbounds.actions[tag] = action or found.add_node(
                tag, format_link(node_from_clash(proxy))
            )
    return tags


def _read_provider(
    found: Findings, outbounds: Outbounds, name: str, provider: Fields, place: str
) -> list[str]:
    if any(map(provider.get, ("filter", "exclude-filter", "exclude-type", "override"))):
        raise ValueError("a provider's proxies cannot be filtered or overridden")
    if provider.get("type") == "http":
        subscription = found.add_subscription(name, text(provider.get("url")))
        outbounds.actions[subscription] = subscription
        found.note(place, "becomes a subscription, which as a choice means its fastest node")
        return [subscription]
    listed = provider.get("payload")
    if provider.get("type") == "file":
        data = found.read_beside(text(provider.get("path")))
        listed = mapping(parse_yaml(data.decode("utf-8-sig", "replace"))).get("proxies")
    return _read_proxies(found, outbounds, listed, place)


def _members(
    found: Findings, group: Fields, proxies: list[str], provided: dict[str, list[str]]
) -> list[str]:
    everything = group.get("include-all")
    used = provided if everything or group.get("include-all-providers") else texts(group.get("use"))
    more = [tag for name in used for tag in provided.get(name, [name])]
    if everything or group.get("include-all-proxies"):
        more = sorted(proxies) + more
    if group.get("exclude-type"):
        raise ValueError("a group's proxies cannot be filtered by type")
    if (group.get("filter") or group.get("exclude-filter")) and found.subscriptions.keys() & more:
        raise ValueError("a subscription's nodes cannot be filtered by name")
    if wanted := text(group.get("filter")):
        more = [tag for tag in more if _matches(wanted, tag)]
    unwanted = text(group.get("exclude-filter"))
    members = texts(group.get("proxies")) + more
    return [tag for tag in members if not (unwanted and _matches(unwanted, tag))]


def _matches(patterns: str, tag: str) -> bool:
    return any(compile_regex(pattern).search(tag) for pattern in patterns.split("`"))


def _choice(found: Findings, group: Fields, members: list[str], place: str) -> Choice:
    kind = text(group.get("type"))
    if kind == "select":
        return Choice(place, members, "manual")
    if kind == "fallback":
        return Choice(place, members, "failover")
    if kind == "load-balance":
        found.note(place, "uses its fastest node rather than spreading the flows")
    elif kind != "url-test":
        raise ValueError(spelling.CHAINED if kind == "relay" else f"no group is like {shown(kind)}")
    return Choice(place, members, "fastest")


def _read_dns(found: Findings, dns: Fields, outbounds: Outbounds) -> None:
    if dns and not dns.get("enable"):
        found.ignore("dns", "it is not enabled")
        return
    for key, value in dns.items():
        place = f"dns.{key}"
        if key in ("nameserver", "direct-nameserver", "fallback"):
            for index, written in enumerate(texts(value)):
                with found.part(f"{place}[{index}]"):
                    server, _, option = written.partition("#")
                    via = outbounds.actions.get(option.partition("&")[0], DIRECT)
                    resolvers.use(found, server, via != DIRECT or key == "fallback")
            if key == "fallback" and value:
                found.note(place, "these are asked for the names that take the tunnel")
        elif key == "nameserver-policy":
            for names, servers in mapping(value, key).items():
                with found.part(f"{place} ({names})"):
                    suffixes = [name.strip() for name in names.split(",")]
                    if not all(suffix.startswith("+.") for suffix in suffixes):
                        raise ValueError(resolvers.BY_NAME_ONLY)
                    plain = (server.partition("#")[0] for server in texts(servers))
                    resolvers.use_for(found, (suffix[2:] for suffix in suffixes), plain)
        elif key != "enable":
            found.ignore(place, resolvers.TUNING)
