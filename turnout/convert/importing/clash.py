"""Reads a Clash or mihomo configuration: its rules and rule providers, geodata and DNS."""

import re
from collections.abc import Callable
from functools import partial

from turnout.config.edits import AddList
from turnout.convert.importing import resolving, values
from turnout.convert.importing.clash_proxies import Proxies
from turnout.convert.importing.fields import Fields, items, mapping, shown, text, texts
from turnout.convert.importing.findings import OWN_SETTINGS, Findings, ForeignRule, check_url
from turnout.convert.importing.logic import (
    ALWAYS,
    UNKNOWN,
    Expression,
    Holds,
    Opposite,
    both,
    either,
)
from turnout.convert.importing.outbounds import Choice, Outbounds, choices_from, interval_of
from turnout.core.conditions import any_case
from turnout.core.rules import InSet, NameKind
from turnout.core.verdict import DIRECT

MAX_NESTING = 32

_NAME_KINDS: dict[str, NameKind] = {
    "DOMAIN": "full",
    "DOMAIN-SUFFIX": "suffix",
    "DOMAIN-KEYWORD": "keyword",
}
_PREFIXES = {
    "GEOSITE": "geosite",
    "SRC-IP-CIDR": "from",
    "UID": "user",
}
_WITH_COMMAS = (
    *("AND", "OR", "NOT", "SUB-RULE"),
    *("DOMAIN-REGEX", "PROCESS-PATH-REGEX", "PROCESS-NAME-REGEX"),
)

_READ = (
    *("proxies", "proxy-groups", "proxy-providers", "rules", "rule-providers", "sub-rules"),
    *("mode", "dns", "hosts", "geox-url", "geodata-mode", "ipv6"),
)
_TUN_SPLITS = ("route-address", "route-exclude-", "include-", "exclude-")
_RELEASE = "https://github.com/MetaCubeX/meta-rules-dat/releases/download/latest"
GEODATA = {
    "geosite": f"{_RELEASE}/geosite.dat",
    "geoip": f"{_RELEASE}/geoip.dat",
    "asn": f"{_RELEASE}/GeoLite2-ASN.mmdb",
}

MAX_RULES_READ = 200_000  # counting each use of a sub-rule

_Line = tuple[str, str, str, str, list[str]]  # a rule's place, and what `split_rule` gives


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
    def __init__(self, found: Findings, providers: Fields, outbounds: Outbounds) -> None:
        self._found, self._providers, self._outbounds = found, providers, outbounds
        # Clash keeps an address once it has looked it up, so `no-resolve` counts only until then.
        self._resolved = False
        self.unused = dict.fromkeys(providers)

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
            case "PROCESS-NAME" | "PROCESS-PATH":
                return values.prefixed("process", any_case(value))
            case "IP-ASN":
                return values.prefixed("asn", value, self._given(options, depth))
            case "SRC-PORT":
                return values.ports(value.split("/"), "source-port")
            case "SUB-RULE" if value.startswith("(") and value.endswith(")"):
                return self._nested(value[1:-1], place, depth)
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
        self.unused.pop(tag, None)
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
        return Holds(InSet(self.listed(tag, place)), given)

    def listed(self, tag: str, place: str) -> str:
        """The `list:NAME` that stands for a rule provider."""
        if tag not in self._providers:
            raise ValueError(f"there is no rule provider {shown(tag)}")
        self.unused.pop(tag, None)
        found, provider = self._found, mapping(self._providers[tag], "a provider")
        # Without the format, a bare name would be read as a suffix, where Clash means it exactly.
        is_exact = text(provider.get("behavior")).lower() == "domain"
        format = "clash" if is_exact and provider.get("format") == "text" else None
        if provider.get("type") == "http":
            via = self._outbounds.download_route(text(provider.get("proxy")), place)
            every = interval_of(text(provider.get("interval")))
            entry = AddList("", text(provider.get("url")), format=format, every=every, via=via)
            return f"list:{found.add_list(tag, entry)}"
        if provider.get("type") == "inline":
            data, format = "\n".join(texts(provider.get("payload"))).encode(), "clash"
        else:
            data = found.read_beside(text(provider.get("path")))
        return f"list:{found.add_copy(tag, data, place, format)}"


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
        if key in ("tunnels", "script") and value:
            found.note(key, "left out: Turnout has no such thing")
        elif key not in _READ:
            found.ignore(key, OWN_SETTINGS)
    outbounds = Outbounds(found)
    proxies = Proxies(found, outbounds)
    proxies.read(document)
    mode, default = text(document.get("mode") or "rule").lower(), "DIRECT"
    rules = []
    if mode == "rule":
        rules = _split_rules(found, document.get("rules"), "rules")
        finals = (rule[3] for rule in rules if rule[1] in ("MATCH", "FINAL"))
        default = next((each for each in finals if not proxies.passes(each)), default)
    elif mode in ("global", "direct"):
        found.ignore("rules", f"Clash does not use them in the mode {mode}")
        default = mode.upper()
        if mode == "global" and default not in outbounds.choices:
            ways = [*outbounds.servers, *outbounds.choices]
            outbounds.choices[default] = Choice("mode", ways, "manual")
            found.note("mode", "the file does not say which proxy is chosen, so the first is")
    else:
        raise ValueError("mode must be rule, global or direct")
    outbounds.settle(default, "the MATCH rule")
    proxies.route_downloads()
    providers = mapping(document.get("rule-providers"), "rule-providers")
    conditions = Conditions(found, providers, outbounds)
    with found.aside("tun"):
        _read_tun(found, mapping(document.get("tun"), "tun"))
    sub_rules = mapping(document.get("sub-rules"), "sub-rules")
    pending: list[tuple[_Line, Expression, int]] = [(rule, ALWAYS, 0) for rule in reversed(rules)]
    for _ in range(MAX_RULES_READ):
        if not pending:
            break
        (place, kind, value, target, options), outer, depth = pending.pop()
        if target in outbounds.internal:
            found.ignore(place, resolving.TUNING)
            continue
        if proxies.passes(target):
            found.ignore(place, "PASS leaves the flow to the later rules")
            continue
        condition = both([outer, conditions.read(kind, value, options, place, depth=0)])
        if kind != "SUB-RULE":
            found.rules.append(ForeignRule(place, condition, outbounds.action(target, place)))
        elif target not in sub_rules or depth >= MAX_NESTING:
            found.refuse(place, f"the sub-rules {shown(target)} are missing or nested too deeply")
        else:
            inner = _split_rules(found, sub_rules[target], f"sub-rules.{target}")
            pending += [(rule, condition, depth + 1) for rule in reversed(inner)]
    if pending:
        raise ValueError(f"has more than {MAX_RULES_READ:,} rules")
    _read_geodata(found, document)
    with found.aside("hosts"):
        _read_hosts(found, mapping(document.get("hosts"), "hosts"))
    with found.aside("dns"):
        _read_dns(found, mapping(document.get("dns"), "dns"), outbounds, conditions)
    if document.get("ipv6") is False:
        found.dns_ipv6 = False
    for tag in conditions.unused:
        found.ignore(f"rule-providers.{tag}", "no rule uses it")
    outbounds.note_losses()


def _split_rules(found: Findings, listed: object, section: str) -> list[_Line]:
    rules = []
    for index, line in enumerate(items(listed)):
        with found.part(place := f"{section}[{index}]"):
            rules.append((place, *split_rule(text(line), has_target=True)))
    return rules


def _read_tun(found: Findings, tun: Fields) -> None:
    for key, value in tun.items() if tun.get("enable") else ():
        if key == "route-exclude-address":
            values.bypass(found, f"tun.{key}", texts(value))
        elif key.startswith(_TUN_SPLITS) and value:
            found.note(f"tun.{key}", values.NO_CAPTURE_SPLIT)


def _read_geodata(found: Findings, document: Fields) -> None:
    found.geodata |= GEODATA
    with found.aside("geox-url"):
        urls = {k: text(url) for k, url in mapping(document.get("geox-url"), "geox-url").items()}
        # Beside a plain .mmdb, mihomo has a format of its own, with the codes of its .dat file.
        if not document.get("geodata-mode") and urls.get("mmdb", "").endswith(".mmdb"):
            urls["geoip"] = urls["mmdb"]
        for kind in GEODATA:
            if urls.get(kind):
                with found.aside(f"geox-url.{kind}"):
                    check_url(urls[kind])
                    found.geodata[kind] = urls[kind]


def _read_hosts(found: Findings, hosts: Fields) -> None:
    for name, addresses in hosts.items():
        with found.aside(f"hosts ({name})"):
            below = f"*.{name.lstrip('+*').removeprefix('.')}"
            names = [below, name[2:]] if name[:2] == "+." else [name]
            names = [below] if name.startswith((".", "*.")) else names
            resolving.use_answers(found, names, texts(addresses))


def _read_dns(found: Findings, dns: Fields, outbounds: Outbounds, conditions: Conditions) -> None:
    if not dns.get("enable"):
        if dns:
            found.ignore("dns", "it is not enabled")
        return
    if not dns.get("ipv6"):
        found.dns_ipv6 = False

    def use(key: str, follows_rules: bool = False) -> None:
        for index, written in enumerate(texts(dns.get(key))):
            server, _, options = written.partition("#")
            route = next((each for each in options.split("&") if "=" not in each), "")
            action = outbounds.usable(route)
            tunnelled = route == "RULES" or (follows_rules and not route)
            tunnelled |= action is not None and choices_from(found, action)[-1] != DIRECT
            with found.aside(place := f"dns.{key}[{index}]"):
                if key == "nameserver" and not tunnelled and dns.get("direct-nameserver"):
                    raise ValueError("direct-nameserver answers for the names that go direct")
                resolving.use_server(found, server, tunnelled)
                if tunnelled:
                    found.note(place, "is asked for the names that take a tunnel, through it")

    use("direct-nameserver")
    use("nameserver", follows_rules=bool(dns.get("respect-rules")))
    use("fallback", follows_rules=True)
    read = {"enable", "ipv6", "respect-rules", "nameserver-policy"}
    read |= {"direct-nameserver", "nameserver", "fallback"}
    for key in ("proxy-server-nameserver", "default-nameserver"):
        if "direct" not in found.dns:
            use(key)
            read.add(key)
    for names, servers in mapping(dns.get("nameserver-policy"), "nameserver-policy").items():
        place = f"dns.nameserver-policy ({names})"
        plain = [server.partition("#")[0] for server in texts(servers)]
        kind, _, listed = names.rpartition(":")
        for name in (each.strip() for each in listed.split(",")):
            with found.aside(place):
                if kind.lower() == "rule-set":
                    key = conditions.listed(name, place)
                else:
                    key = f"{kind}:{name}" if kind else name.removeprefix("+")
                resolving.use_servers_for(found, key, plain, place)
                if not kind and not name.startswith("+."):
                    found.note("dns.nameserver-policy", resolving.WHOLE_DOMAIN)
    for key in dns:
        if key not in read:
            found.ignore(f"dns.{key}", resolving.TUNING)
