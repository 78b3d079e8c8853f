"""Reads an Xray configuration: outbounds, routing and DNS. Also v2rayN's list of rules.

A rule's fields must all hold, and any one value of a field will do.
"""

import base64
import re
from functools import partial

from turnout.config.edits import AddNode
from turnout.config.model import Pick
from turnout.convert.importing import resolving, values
from turnout.convert.importing.fields import (
    Fields,
    folded,
    items,
    joined,
    mapping,
    shown,
    text,
    texts,
)
from turnout.convert.importing.findings import OWN_SETTINGS, Findings, ForeignRule, Remark, slug
from turnout.convert.importing.logic import (
    ALWAYS,
    NEVER,
    UNKNOWN,
    Expression,
    Holds,
    Opposite,
    both,
    either,
    opposite,
)
from turnout.convert.importing.outbounds import (
    EVERYTHING,
    Choice,
    Outbounds,
    Server,
    wg_quick,
)
from turnout.core.rules import NameKind
from turnout.core.verdict import BLOCK, DIRECT, TUNNEL
from turnout.nodes.xray import link_from_xray

_NAME_KINDS: dict[str, NameKind] = {
    "domain": "suffix",
    "full": "full",
    "keyword": "keyword",
    "regexp": "regexp",
}
_NOT_CONDITIONS = ("type", "outboundtag", "balancertag", "ruletag", "domainmatcher")
_LABELS = ("remarks", "comment", "id", "enabled", "ruletype")  # left by graphical clients

# The files that Xray's and v2rayN's releases come with.
_RELEASE = "https://github.com/Loyalsoldier/v2ray-rules-dat/releases/latest/download"
_GEODATA = {"geosite": f"{_RELEASE}/geosite.dat", "geoip": f"{_RELEASE}/geoip.dat"}


def _read_outbound(
    found: Findings, outbounds: Outbounds, tag: str, entry: Fields, place: str
) -> None:
    protocol = text(entry.get("protocol")).lower()
    settings = folded(entry.get("settings"), "settings")
    stream = folded(entry.get("streamsettings"), "streamSettings")
    sockets = folded(stream.get("sockopt"), "sockopt")
    through = text(folded(entry.get("proxysettings")).get("tag") or sockets.get("dialerproxy"))
    if entry.get("sendthrough") not in (None, "0.0.0.0", "::"):
        raise ValueError("a route cannot be tied to a source address")
    if not through and (interface := text(sockets.get("interface"))):
        through = outbounds.interface(interface, place)
    if protocol in ("blackhole", "block"):
        outbounds.actions[tag] = BLOCK
    elif protocol in ("freedom", "direct"):
        if settings.get("redirect") or settings.get("proxyprotocol"):
            raise ValueError("direct traffic is never redirected or altered")
        for key in ("fragment", "noises"):
            if settings.get(key):
                found.note(f"{place}.settings.{key}", "left out: direct traffic is never altered")
        if through:
            outbounds.choices[tag] = Choice(place, [through], "manual")
        else:
            outbounds.actions[tag] = DIRECT
    else:
        if folded(entry.get("mux")).get("enabled"):
            found.ignore(f"{place}.mux", "each flow gets a connection of its own")
        if protocol == "wireguard":
            node = AddNode("", wg_quick=_wireguard(settings))
        else:
            bare = {"settings": settings, "streamsettings": {**stream, "sockopt": None}}
            node = AddNode("", link_from_xray({"protocol": protocol, **bare}))
        outbounds.add_server(tag, Server(place, node, through))


def _wireguard(settings: Fields) -> str:
    interface = {
        "PrivateKey": _key(settings.get("secretkey")),
        "Address": settings.get("address") or "10.0.0.1,fd59:7153:2388:b5fd::1",  # Xray's own
        "MTU": settings.get("mtu"),
        "Reserved": settings.get("reserved"),
    }
    peers = (
        {
            "PublicKey": _key(peer.get("publickey")),
            "PresharedKey": _key(peer.get("presharedkey")),
            "Endpoint": peer.get("endpoint"),
            "AllowedIPs": peer.get("allowedips") or EVERYTHING,
            "PersistentKeepalive": peer.get("keepalive"),
        }
        for peer in map(folded, items(settings.get("peers")))
    )
    return wg_quick(interface, peers)


def _key(value: object) -> str:
    key = text(value)
    is_hex = re.fullmatch("[0-9a-fA-F]{64}", key)
    return base64.b64encode(bytes.fromhex(key)).decode() if is_hex else key


def read(found: Findings, document: Fields) -> None:
    top = folded(document)
    routing = folded(top.get("routing"), "routing")
    for key in document:
        if key.lower() == "reverse":
            found.refuse(key, "Turnout is no reverse proxy")
        elif key.lower() not in ("outbounds", "routing", "dns", "observatory", "burstobservatory"):
            found.ignore(key, OWN_SETTINGS)
    _Routing(found, top, routing).read()
    with found.aside("dns"):
        _read_dns(found, folded(top.get("dns"), "dns"))


def read_v2rayn(found: Findings, document: Fields) -> None:
    """Its rules name no server: `proxy` is the selected node, which also takes the rest."""
    _Routing(found, {}, {}).read_v2rayn(items(document["rules"]))


class _Routing:
    def __init__(self, found: Findings, top: Fields, routing: Fields) -> None:
        self._found, self._top, self._routing = found, top, routing
        self._outbounds = Outbounds(found)
        found.geodata |= _GEODATA
        api = text(folded(top.get("api"), "api").get("tag"))
        self._outbounds.internal |= {api} - {""}
        tags = (text(folded(each, "an inbound").get("tag")) for each in items(top.get("inbounds")))
        self._tags: list[str] = []  # of the outbounds
        self._inbounds = set(tags) - self._outbounds.internal

    def read(self) -> None:
        self._read_outbounds()
        strategy = text(self._routing.get("domainstrategy")).lower()
        rules = list(enumerate(items(self._routing.get("rules"))))
        # IPIfNonMatch tries every rule with the name alone, and then again with its address.
        passes = {"ipondemand": [False], "ipifnonmatch": [True, False]}.get(strategy, [True])
        for again, given in enumerate(passes):
            for index, written in rules:
                with self._found.part(place := f"routing.rules[{index}]"):
                    rule = folded(written, "a rule")
                    if not again or rule.get("ip"):
                        self._read_rule(rule, place, given)
        self._outbounds.note_losses()

    def read_v2rayn(self, rules: list[object]) -> None:
        found, actions = self._found, self._outbounds.actions
        actions |= {"proxy": TUNNEL, "direct": DIRECT, "block": BLOCK}
        found.default = TUNNEL
        for index, written in enumerate(rules):
            with found.part(place := f"rules[{index}]"):
                rule = dict(folded(written, "a rule"))
                if rule.get("enabled") is False or rule.get("ruletype") in (2, "DNS"):
                    found.ignore(place, "it is switched off, or only for DNS")
                    continue
                tag = rule["outboundtag"] = text(rule.get("outboundtag") or "proxy")
                if tag not in actions:
                    name = slug(tag, "node")
                    actions[tag] = name if name in found.existing.routes else TUNNEL
                    found.note(place, f"what is for {shown(tag)} goes to {actions[tag]}")
                names = (each for each in texts(rule.get("domain")) if not each.startswith("#"))
                rule["domain"] = [name.replace("<COMMA>", ",") for name in names]
                # v2rayN makes a rule of each of these, where Xray would need them all to hold.
                apart = [{key: rule.pop(key, None)} for key in ("domain", "ip", "process")]
                for field in [each for each in apart if any(each.values())] or [{}]:
                    self._read_rule(rule | field, place, given=True)

    def _read_outbounds(self) -> None:
        outbounds, tags = self._outbounds, self._tags
        for index, written in enumerate(items(self._top.get("outbounds"))):
            outbound = folded(written, f"outbounds[{index}]")
            protocol = text(outbound.get("protocol"))
            tags.append(tag := text(outbound.get("tag")) or f"{protocol}-{index + 1}")
            place = f"outbounds[{index}] ({tag})"
            try:
                if protocol == "dns":
                    outbounds.internal.add(tag)
                    self._found.ignore(place, resolving.TUNING)
                else:
                    _read_outbound(self._found, outbounds, tag, outbound, place)
            except ValueError as error:
                outbounds.lost[tag] = Remark(place, str(error))
        for index, written in enumerate(items(self._routing.get("balancers"))):
            with self._found.part(place := f"routing.balancers[{index}]"):
                self._read_balancer(folded(written, "a balancer"), tags, place)
        if not tags:
            raise ValueError("there are no outbounds, so nothing says where traffic goes")
        outbounds.settle(tags[0], "outbounds[0], the default")

    def _read_balancer(self, balancer: Fields, tags: list[str], place: str) -> None:
        prefixes = tuple(texts(balancer.get("selector")))
        members = [tag for tag in tags if tag.startswith(prefixes)]
        strategy = text(folded(balancer.get("strategy")).get("type") or "random")
        watch = folded(self._top.get("observatory"), "observatory")
        pings = folded(folded(self._top.get("burstobservatory")).get("pingconfig"))
        choice = partial(
            Choice,
            place,
            every=text(watch.get("probeinterval") or pings.get("interval")),
            url=text(watch.get("probeurl") or pings.get("destination")),
        )
        pick: Pick = "fastest" if strategy.lower().startswith("least") else "balance"
        if pick == "balance" and len(members) > 1:
            self._found.note(place, "spreads sites over its nodes, and keeps each site on one")
        tag, choices = self._balancer(text(balancer.get("tag"))), self._outbounds.choices
        choices[tag] = choice(members, pick)
        if (spare := text(balancer.get("fallbacktag"))) and spare not in members:
            choices[f"{tag}-first"] = choices[tag]
            choices[tag] = choice([f"{tag}-first", spare], "failover")

    def _balancer(self, tag: str) -> str:
        """Balancers and outbounds may share a tag."""
        return f"{tag}-balancer" if tag in self._tags else tag

    def _read_rule(self, rule: Fields, place: str, given: bool) -> None:
        tag = text(rule.get("outboundtag")) or self._balancer(text(rule.get("balancertag")))
        inbounds = set(texts(rule.get("inboundtag")))
        if tag in self._outbounds.internal or (
            inbounds and self._inbounds and not inbounds & self._inbounds
        ):
            self._found.ignore(place, "concerns only Xray's own DNS or API")
            return
        fields: list[Expression] = []
        for key, value in rule.items():
            if key not in (*_NOT_CONDITIONS, *_LABELS) and items(value):
                fields.append(UNKNOWN)
                with self._found.part(f"{place}.{key}"):
                    fields[-1] = self._field(key, value, f"{place}.{key}", given)
        if not fields:
            raise ValueError("has no condition, which Xray refuses too")
        action = self._outbounds.action(tag, place)
        self._found.rules.append(ForeignRule(place, both(fields), action))

    def _field(self, key: str, value: object, place: str, given: bool) -> Expression:
        found = self._found
        match key:
            case "domain" | "domains":
                return values.any_value(found, place, _strings(value), _name)
            case "ip":
                return self._addresses(_strings(value), place, given)
            case "source" | "sourceip":
                return values.any_value(found, place, _strings(value), _source)
            case "port":
                return values.ports(joined(value).split(","))
            case "sourceport":
                return values.ports(joined(value).split(","), "source-port")
            case "protocol":
                protocol = partial(values.prefixed, "protocol")
                return values.any_value(found, place, _strings(value), protocol)
            case "network":
                return values.transports(joined(value).split(","))
            case "process":
                return values.any_value(found, place, _strings(value), _process)
            case "inboundtag":
                if self._inbounds and self._inbounds <= set(texts(value)):
                    return ALWAYS
                raise ValueError("rules cannot tell listeners apart")
        raise ValueError("Turnout has no such condition")

    def _addresses(self, written: list[str], place: str, given: bool) -> Expression:
        """The negated values must all hold, and together count as one more value."""
        wanted: list[str] = []
        unwanted: list[str] = []
        for value in written:
            if value.startswith(("!", "geoip:!")):
                unwanted += _spelled_out(value.replace("!", "", 1))
            else:
                wanted += _spelled_out(value)
        inside = values.any_value(self._found, place, wanted, lambda each: _address(each, given))
        outside = [Holds(opposite(_address(each, given).part), given) for each in unwanted]
        # A negation holds only within the address families that it names.
        families = {"::/0" if ":" in each else "0.0.0.0/0" for each in unwanted}
        if len(families) == 1 and not any(each.startswith("geoip:") for each in unwanted):
            outside.append(values.network(families.pop(), given))
        return either([inside, both(outside) if outside else NEVER])


def _strings(value: object) -> list[str]:
    return value.split(",") if isinstance(value, str) else texts(value)


def _spelled_out(value: str) -> list[str]:
    return list(values.GEOIP_PRIVATE) if value.lower() == "geoip:private" else [value]


def _address(value: str, given: bool) -> Holds:
    if value.startswith("geoip:"):
        return values.prefixed("geoip", value.removeprefix("geoip:"), given)
    if value.startswith("ext"):
        raise ValueError("only the one geoip file can be used")
    return values.network(value, given)


def _source(value: str) -> Expression:
    if value.startswith(("!", "geoip:!")):
        raise ValueError("a source cannot be negated here")
    return values.sources(_spelled_out(value))


def _name(value: str) -> Expression:
    prefix, colon, rest = value.partition(":")
    if not colon:
        return values.name("keyword", value.lower())
    if prefix == "geosite":
        return values.prefixed("geosite", rest)
    if prefix == "dotless":
        part = values.name("keyword", rest) if rest else values.name("regexp", ".")
        return both([part, Opposite(values.name("keyword", "."))])
    if prefix.startswith("ext"):
        raise ValueError("only the one geosite file can be used")
    if prefix not in _NAME_KINDS:
        raise values.NeverMatchesError("Xray does not know that prefix")
    return values.name(_NAME_KINDS[prefix], rest if prefix == "regexp" else rest.lower())


def _process(value: str) -> Expression:
    if value in ("self/", "xray/"):
        raise values.NeverMatchesError("Turnout's own traffic passes no rule")
    return values.prefixed("process", value)


def _read_dns(found: Findings, dns: Fields) -> None:
    for key, value in dns.items():
        if key == "querystrategy" and text(value).lower() in ("useipv4", "useip4"):
            found.dns_ipv6 = False
        elif key not in ("servers", "hosts"):
            found.ignore(f"dns.{key}", resolving.TUNING)
    for name, addresses in mapping(dns.get("hosts"), "hosts").items():
        with found.aside(f"dns.hosts ({name})"):
            kind, _, bare = name.rpartition(":")
            if kind not in ("", "full", "domain"):
                raise ValueError("a fixed answer is for a name or a suffix")
            names = [bare, f"*.{bare}"] if kind == "domain" else [bare]
            resolving.use_answers(found, names, texts(addresses))
    for index, written in enumerate(items(dns.get("servers"))):
        with found.aside(place := f"dns.servers[{index}]"):
            entry = {"address": written} if isinstance(written, str) else folded(written)
            address = text(entry.get("address"))
            if address == "fakedns":
                found.ignore(place, resolving.NO_FAKE_ADDRESSES)
                continue
            if entry.get("port") and "://" not in address and address != "localhost":
                address = f"[{address}]" if ":" in address else address
                address += f":{text(entry['port'])}"
            server, names = address.replace("+local://", "://"), texts(entry.get("domains"))
            if entry.get("expectips") or entry.get("expectedips") or entry.get("unexpectedips"):
                found.note(place, "its answers are not filtered by their addresses")
            if not names:
                tunnelled = server == address and found.default not in (DIRECT, BLOCK)
                resolving.use_server(found, server, tunnelled)
            for name in names:
                with found.aside(f"{place} ({name})"):
                    kind, _, bare = name.partition(":")
                    if kind not in ("domain", "full", "geosite"):
                        raise ValueError(resolving.BY_NAME_ONLY)
                    key = name if kind == "geosite" else bare
                    resolving.use_servers_for(found, key, [server], place)
                    if kind == "full":
                        found.note(place, resolving.WHOLE_DOMAIN)
