"""Reads an Xray configuration: outbounds, routing and DNS.

A rule's fields must all hold, and any one value of a field will do.
"""

import base64
import json
import re

from turnout.convert.importing import values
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
from turnout.convert.importing.findings import (
    DNS_BY_NAME_ONLY,
    DNS_TUNING,
    NO_FAKE_ADDRESSES,
    NO_HOSTS,
    OWN_SETTINGS,
    Findings,
    ForeignRule,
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
    both,
    either,
    opposite,
)
from turnout.convert.importing.outbounds import (
    CHAINED,
    EVERYTHING,
    Choice,
    Outbounds,
    server_endpoint,
    share_link,
    wg_quick,
)
from turnout.core.rules import NameKind
from turnout.core.verdict import BLOCK, DIRECT

_SCHEMES = {"shadowsocks": "ss", "socks": "socks5", "hysteria": "hysteria2"}

_NAME_KINDS: dict[str, NameKind] = {
    "domain": "suffix",
    "full": "full",
    "keyword": "keyword",
    "regexp": "regexp",
}
_NOT_CONDITIONS = ("type", "outboundtag", "balancertag", "ruletag", "domainmatcher")
_LABELS = ("remarks", "comment", "id", "enabled")  # left by graphical clients


def _action_of(found: Findings, tag: str, outbound: Fields, place: str) -> str:
    protocol = text(outbound.get("protocol")).lower()
    settings = folded(outbound.get("settings"), "settings")
    stream = folded(outbound.get("streamsettings"), "streamSettings")
    sockets = folded(stream.get("sockopt"), "sockopt")
    if protocol in ("blackhole", "block"):
        return BLOCK
    if folded(outbound.get("proxysettings")).get("tag") or sockets.get("dialerproxy"):
        raise ValueError(CHAINED)
    if sockets.get("interface") or outbound.get("sendthrough") not in (None, "0.0.0.0", "::"):
        raise ValueError("a route cannot be tied to an interface or a source address")
    if protocol in ("freedom", "direct"):
        for key in ("redirect", "fragment", "noises", "proxyprotocol"):
            if settings.get(key):
                found.refuse(f"{place}.settings.{key}", "direct traffic is never altered")
        return DIRECT
    if folded(outbound.get("mux")).get("enabled"):
        found.ignore(f"{place}.mux", "each flow gets a connection of its own")
    if protocol == "wireguard":
        return found.add_node(tag, wg_quick=_wireguard(settings))
    return found.add_node(tag, _link(protocol, settings, stream))


def _link(protocol: str, settings: Fields, stream: Fields) -> str:
    if protocol not in ("vless", "vmess", "trojan", "http", *_SCHEMES):
        raise ValueError(f"Turnout has no {shown(protocol)} nodes")
    servers = items(settings.get("vnext") or settings.get("servers")) or [settings]
    server = folded(servers[0], "a server")
    users = items(server.get("users")) or [server]
    if len(servers) > 1 or len(users) > 1:
        raise ValueError("a node has one server and one user; give each its own outbound")
    user, options = folded(users[0], "a user"), _stream(stream)
    secrets = [user.get("id") or user.get("password")]
    if protocol == "http" and options["security"] == "tls" and options["type"] in ("tcp", "raw"):
        if options.pop("fm"):
            raise ValueError("an HTTPS proxy cannot have masks (finalmask)")
        protocol, secrets = "https", [user.get("user"), user.get("pass")]
        del options["type"]
    elif protocol in ("socks", "http"):
        if options["security"] not in (None, "", "none") or options["type"] not in ("tcp", "raw"):
            raise ValueError(f"a {protocol} proxy cannot have TLS or another transport")
        secrets, options = [user.get("user"), user.get("pass")], {}
    elif protocol == "shadowsocks":
        secrets = [user.get("method"), user.get("password")]
    elif protocol == "hysteria":
        secrets = [folded(stream.get("hysteriasettings")).get("auth")]
        options |= {"type": None, "pinSHA256": options.pop("pcs")}
    else:
        cipher = user.get("security" if protocol == "vmess" else "encryption")
        options |= {"flow": user.get("flow"), "encryption": cipher}
    address = server_endpoint(server.get("address"), server.get("port"))
    return share_link(_SCHEMES.get(protocol, protocol), secrets, address, options)


def _stream(stream: Fields) -> dict[str, object]:
    kind = text(stream.get("network") or "tcp").lower()
    security = text(stream.get("security") or "none").lower()
    aliases = {"tcp": "raw", "raw": "tcp", "websocket": "ws", "xhttp": "splithttp"}
    framing = folded(stream.get(f"{kind}settings") or stream.get(f"{aliases.get(kind)}settings"))
    tls = folded(stream.get(f"{security}settings"))
    if tls.get("certificates"):
        raise ValueError("a node cannot bring certificates; pin the server's instead")
    header = folded(framing.get("header"))
    request = folded(header.get("request")) or framing
    extra = framing.get("extra")
    if kind in ("xhttp", "splithttp") and not extra:
        written = mapping(stream.get("xhttpsettings") or stream.get("splithttpsettings"))
        extra = {k: v for k, v in written.items() if k.lower() not in ("host", "path", "mode")}
    return {
        "type": kind,
        "security": security,
        "sni": tls.get("servername"),
        "alpn": tls.get("alpn"),
        "fp": tls.get("fingerprint"),
        "allowInsecure": tls.get("allowinsecure"),
        "pcs": tls.get("pinnedpeercertsha256"),
        "vcn": tls.get("verifypeercertbyname") or tls.get("verifypeercertinnames"),
        "ech": tls.get("echconfiglist"),
        "pbk": tls.get("publickey") or tls.get("password"),
        "sid": tls.get("shortid"),
        "spx": tls.get("spiderx"),
        "pqv": tls.get("mldsa65verify"),
        "host": framing.get("host") or folded(request.get("headers")).get("host"),
        "path": request.get("path"),
        "headerType": header.get("type"),
        "serviceName": framing.get("servicename"),
        "authority": framing.get("authority"),
        "mode": "multi" if framing.get("multimode") else framing.get("mode"),
        "extra": extra and json.dumps(extra),
        "fm": stream.get("finalmask") and json.dumps(stream["finalmask"]),
    }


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
        elif key.lower() not in ("outbounds", "routing", "dns"):
            found.ignore(key, OWN_SETTINGS)
    _Routing(found, top, routing).read()
    with found.part("dns"):
        _read_dns(found, folded(top.get("dns"), "dns"))


class _Routing:
    def __init__(self, found: Findings, top: Fields, routing: Fields) -> None:
        self._found, self._top, self._routing = found, top, routing
        self._outbounds = Outbounds(found)
        api = text(folded(top.get("api"), "api").get("tag"))
        self._outbounds.internal |= {api} - {""}
        tags = (text(folded(each, "an inbound").get("tag")) for each in items(top.get("inbounds")))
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

    def _read_outbounds(self) -> None:
        outbounds, tags = self._outbounds, []
        for index, written in enumerate(items(self._top.get("outbounds"))):
            outbound = folded(written, f"outbounds[{index}]")
            protocol = text(outbound.get("protocol"))
            tags.append(tag := text(outbound.get("tag")) or f"{protocol}-{index + 1}")
            with self._found.part(place := f"outbounds[{index}] ({tag})"):
                if protocol == "dns":
                    outbounds.internal.add(tag)
                    self._found.ignore(place, DNS_TUNING)
                else:
                    outbounds.actions[tag] = _action_of(self._found, tag, outbound, place)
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
        if strategy.lower() != "leastping" and len(members) > 1:
            self._found.note(place, f"uses its fastest node rather than {shown(strategy)}")
        members += texts(balancer.get("fallbacktag"))
        tag = text(balancer.get("tag"))
        self._outbounds.choices[self._balancer(tag)] = Choice(place, members, "fastest")

    def _balancer(self, tag: str) -> str:
        """Balancers and outbounds may share a tag."""
        is_taken = tag in self._outbounds.actions and tag not in self._outbounds.choices
        return f"{tag}-balancer" if is_taken else tag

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
        if key == "hosts" and value:
            found.refuse("dns.hosts", NO_HOSTS)
        elif key != "servers":
            found.ignore(f"dns.{key}", DNS_TUNING)
    for index, written in enumerate(items(dns.get("servers"))):
        with found.part(place := f"dns.servers[{index}]"):
            entry = {"address": written} if isinstance(written, str) else folded(written)
            address = text(entry.get("address"))
            if address == "fakedns":
                found.ignore(place, NO_FAKE_ADDRESSES)
                continue
            if entry.get("port") and "://" not in address and address != "localhost":
                address = f"[{address}]" if ":" in address else address
                address += f":{text(entry['port'])}"
            server, names = address.replace("+local://", "://"), texts(entry.get("domains"))
            if entry.get("expectips") or entry.get("expectedips") or entry.get("unexpectedips"):
                found.refuse(place, "answers cannot be filtered by their addresses")
            if not names:
                tunnelled = server == address and found.default not in (DIRECT, BLOCK)
                use_dns_server(found, server, tunnelled)
            for name in names:
                if name.startswith("domain:"):
                    use_dns_servers_for(found, [name.removeprefix("domain:")], [server])
                else:
                    found.refuse(place, f"{shown(name)}: {DNS_BY_NAME_ONLY}")
