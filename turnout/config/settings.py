"""Reads the `proxy`, `dns`, `control`, `web` and `gateway` sections."""

import ipaddress
import re
from collections.abc import Collection
from dataclasses import fields
from itertools import combinations
from typing import Literal
from urllib.parse import urlsplit

from turnout.config.model import (
    ControlSettings,
    DnsServer,
    DnsSettings,
    GatewaySettings,
    ProxySettings,
    SetServers,
    WebSettings,
)
from turnout.config.reader import (
    FALSE_WORDS,
    Entries,
    Reader,
    boolean,
    filled,
    suggestion,
    whole_number,
)
from turnout.config.tree import Value, show_key
from turnout.core.addresses import as_address
from turnout.core.conditions import PREFIXES
from turnout.core.names import normalise_name

_SCHEMES: dict[str, tuple[Literal["udp", "tcp", "tls", "https"], int]] = {
    "udp": ("udp", 53),
    "tcp": ("tcp", 53),
    "tls": ("tls", 853),
    "https": ("https", 443),
}
_FORMS = "must be system, IP[:PORT], tcp://IP[:PORT], tls://HOST[:PORT] or https://HOST/PATH"

MAX_CREDENTIAL_BYTES = 255  # what SOCKS5 can carry

MAX_FIXED_ADDRESSES = 64  # for one name

_SET_KINDS = ("geosite", "list")
_EVERY_ADDRESS = {"0.0.0.0", "::"}


def parse_server(text: str) -> DnsServer:
    """Raises a ValueError that does not repeat the text: a DoH path can be an account's key."""
    text = text.strip()
    if text.lower() == "system":
        return DnsServer("system")
    written, _, rest = text.partition("://") if "://" in text else ("udp", "", text)
    if written.lower() not in _SCHEMES or " " in text or not text.isprintable():
        raise ValueError(_FORMS)
    scheme, default_port = _SCHEMES[written.lower()]
    rest, _, tls_name = rest.partition("#")
    if scheme == "https":  # providers publish a URI template, whose variable a POST leaves out
        rest = rest.replace("{?dns}", "").replace("{&dns}", "")
    if ":" in rest and (bare := as_address(rest)) and "%" not in rest:
        rest = f"[{bare}]" if ":" in bare else bare
    try:
        url = urlsplit(f"//{rest}")
        host, port = url.hostname or "", url.port
    except ValueError:
        raise ValueError(f"{_FORMS}, with a port from 1 to 65535") from None
    encrypted = scheme in ("tls", "https")
    path = url.path + (f"?{url.query}" if url.query else "")
    if not host or port == 0 or "@" in url.netloc or "%" in host:
        raise ValueError(_FORMS)
    if (tls_name and not encrypted) or (scheme != "https" and path not in ("", "/")):
        raise ValueError(_FORMS)
    if port == 853 and not encrypted:
        raise ValueError("must start with tls:// to use port 853, which takes no plain DNS")
    if port == 53 and scheme == "tls":
        raise ValueError("must not use tls:// on port 53, which is for plain DNS")
    address = as_address(host)
    if address is None and not encrypted:
        raise ValueError(f"{_FORMS}; only tls:// and https:// take a name")
    if scheme != "https":
        path = ""
    elif url.path in ("", "/"):
        path = "/dns-query" + path.removeprefix("/")
    return DnsServer(
        scheme, address or domain(host), port or default_port, path, tls_name and domain(tls_name)
    )


def domain(text: str) -> str:
    try:
        name = normalise_name(text)
    except ValueError:
        name = None
    if not name or name.rpartition(".")[2].isdigit():
        raise ValueError("must have a valid domain name")
    return name


def names_key(text: str) -> str:
    """The one spelling of a key of `dns.names`: a suffix, or a set."""
    kind, colon, name = text.partition(":")
    if not colon:
        return domain(text.removeprefix("*.").removeprefix("."))
    if kind.lower() not in _SET_KINDS:
        raise ValueError("expected a domain name, geosite:NAME or list:NAME")
    return str(PREFIXES[kind.lower()](name))


def hosts_key(text: str) -> str:
    """The one spelling of a key of `dns.hosts`: a name, or `*.` and a suffix."""
    return f"*.{domain(text[2:])}" if text.startswith("*.") else domain(text)


def read_proxy(reader: Reader, value: Value | None) -> ProxySettings:
    usual = ProxySettings()
    get = reader.section(value, "proxy", [field.name for field in fields(usual)]).get
    problems_before = len(reader.problems)
    proxy = ProxySettings(
        reader.scalar(get("address"), "proxy.address", _address, usual.address),
        reader.scalar(get("socks_port"), "proxy.socks_port", _listener, usual.socks_port),
        reader.scalar(get("http_port"), "proxy.http_port", _listener, usual.http_port),
        _read_users(reader, get("users")),
        reader.each(get("allow"), "proxy.allow", _network),
        reader.scalar(get("mixed_port"), "proxy.mixed_port", _listener, usual.mixed_port),
    )
    guarded = proxy.users or proxy.allow or len(reader.problems) > problems_before
    exposed = not ipaddress.ip_address(proxy.address).is_loopback
    if (address := get("address")) and exposed and not guarded:
        reader.note(
            address.line,
            f"proxy.address {proxy.address} is not loopback, so anyone who can reach it could "
            "use the proxy: set proxy.users or proxy.allow",
        )
    return proxy


def read_dns(reader: Reader, value: Value | None, lists: Collection[str]) -> DnsSettings:
    usual = DnsSettings()
    keys = [field.name for field in fields(usual) if field.name != "sets"]
    get = reader.section(value, "dns", keys).get
    names = reader.mapping(get("names"), "dns.names")
    direct, tunnel = get("direct"), get("tunnel")
    return DnsSettings(
        reader.scalar(get("address"), "dns.address", _address, usual.address),
        reader.scalar(get("port"), "dns.port", _listener, usual.port),
        _read_servers(reader, direct, "dns.direct") if direct else usual.direct,
        _read_servers(reader, tunnel, "dns.tunnel") if tunnel else usual.tunnel,
        _read_suffixes(reader, {key: each for key, each in names.items() if ":" not in key}),
        reader.each(get("allow"), "dns.allow", _network),
        reader.scalar(get("canary"), "dns.canary", boolean, usual.canary),
        reader.scalar(get("strip_ech"), "dns.strip_ech", boolean, usual.strip_ech),
        _read_hosts(reader, get("hosts")),
        reader.scalar(get("ipv6"), "dns.ipv6", boolean, usual.ipv6),
        _read_sets(reader, {key: each for key, each in names.items() if ":" in key}, lists),
        reader.scalar(get("stand_ins"), "dns.stand_ins", boolean, usual.stand_ins),
    )


def read_control(reader: Reader, value: Value | None) -> ControlSettings:
    users = reader.section(value, "control", ["users"]).get("users")
    return ControlSettings(reader.each(users, "control.users", filled))


def read_web(reader: Reader, value: Value | None) -> WebSettings:
    usual = WebSettings()
    get = reader.section(value, "web", ["address", "port"]).get
    return WebSettings(
        reader.scalar(get("address"), "web.address", _web_address, usual.address),
        reader.scalar(get("port"), "web.port", lambda text: _port(text, "left out"), usual.port),
    )


def _web_address(text: str) -> str:
    parsed = ipaddress.ip_address(address := _address(text))
    if parsed.is_multicast or (parsed.version == 6 and parsed.is_link_local):
        raise ValueError("must be an address that a browser can open, such as 192.168.1.1")
    return address


def read_gateway(reader: Reader, value: Value | None) -> GatewaySettings:
    usual = GatewaySettings()
    get = reader.section(value, "gateway", [field.name for field in fields(usual)]).get
    sniff = get("sniff")
    return GatewaySettings(
        reader.scalar(get("enabled"), "gateway.enabled", boolean, usual.enabled),
        reader.each(get("lan"), "gateway.lan", _interface),
        reader.scalar(get("containers"), "gateway.containers", boolean, usual.containers),
        _read_sniff(reader, sniff) if sniff else usual.sniff,
        reader.scalar(get("offload"), "gateway.offload", boolean, usual.offload),
        reader.scalar(get("strict"), "gateway.strict", boolean, usual.strict),
    )


def check_ports(
    reader: Reader, root: Value, proxy: ProxySettings, dns: DnsSettings, web: WebSettings
) -> None:
    listeners = [
        ("proxy.socks_port", proxy.address, proxy.socks_port),
        ("proxy.http_port", proxy.address, proxy.http_port),
        ("proxy.mixed_port", proxy.address, proxy.mixed_port),
        ("dns.port", dns.address, dns.port),
        ("web.port", "0.0.0.0" if web.serves_devices else web.address, web.port),
    ]
    for (one, host, port), (other, other_host, other_port) in combinations(listeners, 2):
        overlap = host == other_host or _EVERY_ADDRESS & {host, other_host}
        if port and port == other_port and overlap:
            line = max(_line_of(root, one), _line_of(root, other))
            reader.note(line, f"{one} and {other} are both {port}: give each its own port")


def _line_of(value: Value, dotted_keys: str) -> int:
    for key in dotted_keys.split("."):
        if not isinstance(value.data, dict) or key not in value.data:
            return 1
        value = value.data[key]
    return value.line


def _read_users(reader: Reader, value: Value | None) -> dict[str, str]:
    users = {}
    for name, password in reader.mapping(value, "proxy.users").items():
        if ":" in name or not 0 < len(name.encode()) <= MAX_CREDENTIAL_BYTES:
            cause = "write a user as `name: password`; a name has 1 to 255 bytes and no colon"
            reader.note(password.key_line, cause)
        else:
            users[name] = reader.scalar(password, "a password in proxy.users", _password, "")
    return users


def _read_servers(reader: Reader, value: Value, label: str) -> tuple[DnsServer, ...]:
    if value.null or not value.data:
        reader.note(value.key_line, f"{label} needs at least one server")
        return ()
    return reader.each(value, label, parse_server)


def _read_suffixes(reader: Reader, entries: Entries) -> dict[str, tuple[DnsServer, ...]]:
    names: dict[str, tuple[DnsServer, ...]] = {}
    for written, servers in entries.items():
        try:
            suffix = names_key(written)
        except ValueError:
            reader.note(servers.key_line, f"{show_key(written)} in dns.names is not a domain name")
            continue
        if suffix in names:
            reader.note(servers.key_line, f"dns.names has {suffix} twice")
        names[suffix] = _read_servers(reader, servers, f"dns.names[{suffix}]")
    return names


def _read_sets(reader: Reader, entries: Entries, lists: Collection[str]) -> tuple[SetServers, ...]:
    sets: dict[str, SetServers] = {}
    for written, value in entries.items():
        line = value.key_line
        try:
            reference = names_key(written)
        except ValueError as error:
            reader.note(line, f"{show_key(written)} in dns.names: {error}")
            continue
        kind, _, name = reference.partition(":")
        if kind == "list" and name not in lists:
            hint = suggestion(name, lists)
            reader.note(line, f"dns.names: there is no list named '{name}'{hint}")
        if reference in sets:
            reader.note(line, f"dns.names has {reference} twice")
        servers = _read_servers(reader, value, f"dns.names[{reference}]")
        sets[reference] = SetServers(reference, servers, line)
    return tuple(sets.values())


def _read_hosts(reader: Reader, value: Value | None) -> dict[str, tuple[str, ...]]:
    hosts: dict[str, tuple[str, ...]] = {}
    for written, listed in reader.mapping(value, "dns.hosts").items():
        line = listed.key_line
        try:
            name = hosts_key(written)
        except ValueError:
            reader.note(line, f"{show_key(written)} in dns.hosts is not a name or *.SUFFIX")
            continue
        if name in hosts:
            reader.note(line, f"dns.hosts has {name} twice")
        label = f"dns.hosts[{name}]"
        hosts[name] = tuple(dict.fromkeys(reader.each(listed, label, _address)))
        if listed.null or not listed.data or len(hosts[name]) > MAX_FIXED_ADDRESSES:
            reader.note(line, f"{label} needs from 1 to {MAX_FIXED_ADDRESSES} addresses")
    return hosts


def _read_sniff(reader: Reader, value: Value) -> frozenset[int] | Literal["all"]:
    items = value.data if isinstance(value.data, list) else [value]
    if len(items) == 1 and isinstance(items[0].data, str) and items[0].data.lower() == "all":
        return "all"
    return frozenset(reader.each(value, "gateway.sniff", lambda text: _port(text, "all")))


def _address(text: str) -> str:
    address = "127.0.0.1" if text.lower() == "localhost" else as_address(text.strip())
    if address is None or "%" in text:
        raise ValueError("must be an IP address, with no port or zone, such as 127.0.0.1")
    return address


def _listener(text: str) -> int | None:
    return None if text.lower() in FALSE_WORDS else _port(text, "false to turn it off")


def _port(text: str, alternative: str) -> int:
    port = whole_number(text)
    if port is None or not 1 <= port <= 65535:
        raise ValueError(f"must be a port from 1 to 65535, or {alternative}")
    return port


def _network(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text.strip(), strict=False))
    except ValueError:
        raise ValueError("must be an address or a network, such as 192.168.1.0/24") from None


def _interface(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@+-]{0,14}", text, re.ASCII):
        raise ValueError("must be an interface's name, such as eth1")
    return text


def _password(text: str) -> str:
    if not 0 < len(text.encode()) <= MAX_CREDENTIAL_BYTES:
        raise ValueError("must have 1 to 255 bytes; quote one that starts with a symbol")
    return text
