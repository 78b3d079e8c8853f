"""Reads a Clash or mihomo configuration: proxies, groups, rules, rule providers and DNS."""

import re
from collections.abc import Callable
from functools import partial

from turnout.convert.importing import values
from turnout.convert.importing.fields import Fields, items, mapping, parse_yaml, shown, text, texts
from turnout.convert.importing.findings import (
    DNS_BY_NAME_ONLY,
    DNS_TUNING,
    NO_HOSTS,
    OWN_SETTINGS,
    Findings,
    ForeignRule,
    use_dns_server,
    use_dns_servers_for,
)
from turnout.convert.importing.logic import UNKNOWN, Expression, Holds, Opposite, both, either
from turnout.convert.importing.outbounds import CHAINED, Choice, Outbounds
from turnout.core.regexes import compile_regex
from turnout.core.rules import InSet, NameKind
from turnout.core.text import decode_text
from turnout.core.verdict import BLOCK, DIRECT
from turnout.nodes.clash import node_from_clash
from turnout.nodes.links import format_link

MAX_NESTING = 32

_NAME_KINDS: dict[str, NameKind] = {
    "DOMAIN": "full",
    "DOMAIN-SUFFIX": "suffix",
    "DOMAIN-KEYWORD": "keyword",
}
_PREFIXES = {
    "GEOSITE": "geosite",
    "SRC-IP-CIDR": "from",
    "PROCESS-NAME": "process",
    "PROCESS-PATH": "process",
    "UID": "user",
}
_WITH_COMMAS = ("AND", "OR", "NOT", "DOMAIN-REGEX", "PROCESS-PATH-REGEX", "PROCESS-NAME-REGEX")

_READ = ("proxies", "proxy-groups", "proxy-providers", "rules", "rule-providers", "mode", "dns")
_BUILT_IN = {"DIRECT": DIRECT, "COMPATIBLE": DIRECT, "REJECT": BLOCK, "REJECT-DROP": BLOCK}


def split_rule(line: str, has_target: bool) -> tuple[str, str, str, list[str]]:
    """The type, the value, the target and the options."""
    kind, *rest = (part.strip() for part in line.split(","))
    kind = kind.upper()
    if kind in ("MATCH", "FINAL"):
        rest.insert(0, "")
    elif kind in _WITH_COMMAS:
        last = len(rest) - has_target
        rest = [",".join(rest[:last]), *rest[last:]]
    if len(rest) < 1 + has_target:
        raise ValueError("a rule is written TYPE,value,target")
    return kind, rest[0], rest[1] if has_target else "", rest[1 + has_target :]


class Conditions:
    def __init__(self, found: Findings, providers: Fields) -> None:
        self._found, self._providers = found, providers
        # Clash keeps an address once it has looked it up, so `no-resolve` counts only until then.
        self._resolved = False

    def read(self, kind: str, value: str, options: list[str], place: str, depth: int) -> Expression:
        try:
            return self._read(kind, value, options, place, depth)
        except values.NeverMatchesError as error:
            self._found.ignore(place, f"{shown(value)} never matches there: {error}")
            return either([])
        except ValueError as error:
            self._found.refuse(place, f"{shown(f'{kind},{value}')}: {error}")
            return UNKNOWN

    def _read(
        self, kind: str, value: str, options: list[str], place: str, depth: int
    ) -> Expression:
        if depth > MAX_NESTING:
            raise ValueError(f"is nested more than {MAX_NESTING} deep")
        if "src" in options:
            if not kind.startswith("IP-CIDR"):
                raise ValueError("a source can only be matched by its network")
            kind = "SRC-IP-CIDR"
        match kind:
            case "MATCH" | "FINAL":
                return both([])
            case "AND" | "OR" | "NOT":
                parts = [self._nested(each, place, depth) for each in _operands(value)]
                if kind == "NOT" and len(parts) != 1:
                    raise ValueError("NOT takes one rule")
                if kind == "NOT":
                    return Opposite(parts[0])
                return both(parts) if kind == "AND" else either(parts)
            case "DOMAIN-SUFFIX" if value.startswith("."):
                raise values.NeverMatchesError("Clash puts a dot before it itself")
            case _ if kind in _NAME_KINDS:
                return values.name(_NAME_KINDS[kind], value.lower())
            case _ if kind in _PREFIXES:
                return values.prefixed(_PREFIXES[kind], value)
            case "DOMAIN-REGEX":
                return values.name("regexp", value if value == value.lower() else f"(?i){value}")
            case "DOMAIN-WILDCARD":
                pattern = re.escape(value.lower()).replace(r"\*", ".*").replace(r"\?", ".")
                return values.name("regexp", f"^{pattern}$")
            case "PROCESS-PATH-REGEX":
                return values.program_pattern(value)
            case "IP-CIDR" | "IP-CIDR6":
                return values.network(value, self._given(options, depth))
            case "GEOIP" if value.lower() in ("lan", "private"):
                ranges = values.NOT_PUBLIC if value.lower() == "lan" else values.GEOIP_PRIVATE
                return values.networks(ranges, self._given(options, depth))
            case "GEOIP":
                return values.prefixed("geoip", value, self._given(options, depth))
            case "DST-PORT":
                return values.ports(value.split("/"))
            case "NETWORK":
                return values.transports([value])
            case "RULE-SET":
                return self._provided(value, options, place, depth)
        raise ValueError("Turnout has no such condition")

    def _given(self, options: list[str], depth: int) -> bool:
        if "no-resolve" in options:
            return not self._resolved
        self._resolved |= depth == 0
        return False

    def _nested(self, line: str, place: str, depth: int, more: tuple[str, ...] = ()) -> Expression:
        kind, value, _, options = split_rule(line, has_target=False)
        return self.read(kind, value, [*options, *more], place, depth + 1)

    def _provided(self, tag: str, options: list[str], place: str, depth: int) -> Expression:
        if tag not in self._providers:
            raise ValueError("there is no such rule provider")
        found, provider = self._found, mapping(self._providers[tag], "a provider")
        behaviour = text(provider.get("behavior")).lower()
        given = behaviour == "ipcidr" and self._given(options, depth)
        if provider.get("type") == "inline":
            readers: dict[str, Callable[[str], Expression]] = {
                "domain": _pattern,
                "ipcidr": partial(values.network, given=given),
            }
            nested = partial(self._nested, place=place, depth=depth, more=tuple(options))
            read = readers.get(behaviour, nested)
            return values.any_value(found, place, texts(provider.get("payload")), read)
        if behaviour == "classical" and "no-resolve" in options:
            found.note(place, "names are looked up for the networks in it that allow that")
        # Without the format, a bare name would be read as a suffix, where Clash means it exactly.
        format = "clash" if behaviour == "domain" and provider.get("format") == "text" else None
        if provider.get("type") == "http":
            name = found.add_url(tag, text(provider.get("url")), format)
        else:
            name = found.add_copy(tag, found.read_beside(text(provider.get("path"))), place, format)
        return Holds(InSet(f"list:{name}"), given)


def _operands(value: str) -> list[str]:
    """`((A),(B))` holds A and B."""
    operands, depth, start = [], 0, 0
    for index, character in enumerate(value):
        if character == "(":
            depth += 1
            start = index + 1 if depth == 2 else start
        elif character == ")":
            depth -= 1
            if depth == 1:
                operands.append(value[start:index])
    if depth or not operands:
        raise ValueError("its rules are written ((TYPE,value),(TYPE,value))")
    return operands


def _pattern(value: str) -> Expression:
    value = value.lower()
    if "*" in value:
        start = {"+": r"(^|\.)", ".": r"\."}.get(value[0], "^")
        return values.name(
            "regexp", start + re.escape(value.lstrip("+.")).replace(r"\*", "[^.]+") + "$"
        )
    if value.startswith(("+.", ".")):
        return values.name("suffix", value.removeprefix("+."))
    return values.name("full", value)


def read(found: Findings, document: Fields) -> None:
    for key, value in document.items():
        if key in ("hosts", "tunnels", "script") and value:
            found.refuse(key, NO_HOSTS if key == "hosts" else "Turnout has no such thing")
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
                raise ValueError(CHAINED)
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
        listed = mapping(parse_yaml(decode_text(data, "replace"))).get("proxies")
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
        raise ValueError(CHAINED if kind == "relay" else f"no group is like {shown(kind)}")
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
                    use_dns_server(found, server, via != DIRECT or key == "fallback")
            if key == "fallback" and value:
                found.note(place, "these are asked for the names that take the tunnel")
        elif key == "nameserver-policy":
            for names, servers in mapping(value, key).items():
                with found.part(f"{place} ({names})"):
                    suffixes = [name.strip() for name in names.split(",")]
                    if not all(suffix.startswith("+.") for suffix in suffixes):
                        raise ValueError(DNS_BY_NAME_ONLY)
                    plain = (server.partition("#")[0] for server in texts(servers))
                    use_dns_servers_for(found, (suffix[2:] for suffix in suffixes), plain)
        elif key != "enable":
            found.ignore(place, DNS_TUNING)
