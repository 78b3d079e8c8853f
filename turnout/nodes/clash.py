"""Clash's proxies, respelled as share links so that one parser checks every node.

Only the fields named here are read. Scalars may be text, or what a YAML reader made of them.
"""

import base64
from collections.abc import Callable, Mapping
from typing import Any, Final
from urllib.parse import quote, urlencode

from turnout.core.addresses import show_endpoint
from turnout.nodes.link_syntax import LinkError, parse_host, parse_port
from turnout.nodes.links import parse_link
from turnout.nodes.model import Node

Proxy = Mapping[str, Any]
_Spelling = tuple[str, str, dict[str, str]]  # the scheme, the escaped user part and the query

_KNOWN_TYPES: Final = ("ssr", "snell", "hysteria", "anytls", "mieru", "ssh", "direct", "dns")
_CANNOT: Final = {
    "dialer-proxy": "chaining through another proxy",
    "certificate": "a client certificate",
    "ca": "a certificate authority of its own",
    "ca-str": "a certificate authority of its own",
    "amnezia-wg-option": "AmneziaWG",
}


def node_from_clash(proxy: Proxy) -> Node:
    """Raises a ValueError that gives the reason and holds no secret."""
    return parse_link(link_from_clash(proxy))


def link_from_clash(proxy: Proxy) -> str:
    if not isinstance(proxy, Mapping):
        raise LinkError("a proxy must be a mapping of `key: value`")
    kind = _text(proxy, "type").lower()
    if kind not in _SPELLERS:
        which = f"type {kind}" if kind in _KNOWN_TYPES else "this type"
        raise LinkError(f"proxies of {which} are not supported")
    for key, what in _CANNOT.items():
        if proxy.get(key):
            raise LinkError(f"{what} ({key}) is not supported")
    if kind == "wireguard":
        proxy = _with_its_peer(proxy)
    host = parse_host(_text(proxy, "server"))
    port = _text(proxy, "port") or _text(proxy, "ports").replace("-", ",").partition(",")[0]
    endpoint = show_endpoint(host, parse_port(port))
    try:
        scheme, user, fields = _SPELLERS[kind](proxy)
        query = urlencode({key: value for key, value in fields.items() if value}, quote_via=quote)
    except UnicodeError:
        raise LinkError("the proxy is not valid text") from None
    return f"{scheme}://{user}{'@' * bool(user)}{endpoint}{'?' * bool(query)}{query}"


def _text(fields: Proxy, *keys: str) -> str:
    """The first of these that is set; a list is joined with commas."""
    for key in keys:
        value = fields.get(key)
        items = value if isinstance(value, list) else [value]
        if not all(item is None or isinstance(item, str | int | float) for item in items):
            raise LinkError(f"{key} must be plain text")
        if text := ",".join(str(item) for item in items if item is not None):
            return text
    return ""


def _flag(fields: Proxy, key: str) -> str:
    return "1" if _text(fields, key).lower() in ("true", "yes", "on", "1") else ""


def _section(fields: Proxy, key: str) -> Proxy:
    section = fields.get(key) or {}
    if not isinstance(section, Mapping):
        raise LinkError(f"{key} must be a mapping")
    return section


def _user(proxy: Proxy, *keys: str) -> str:
    return ":".join(quote(_text(proxy, key), safe="") for key in keys)


def _tls(proxy: Proxy) -> dict[str, str]:
    return {
        "sni": _text(proxy, "servername", "sni"),
        "alpn": _text(proxy, "alpn"),
        "insecure": _flag(proxy, "skip-cert-verify"),
    }


def _stream(proxy: Proxy, always_tls: bool = False) -> dict[str, str]:
    reality, ech = _section(proxy, "reality-opts"), _section(proxy, "ech-opts")
    security = "reality" if reality else "tls" if always_tls or _flag(proxy, "tls") else "none"
    if _flag(ech, "enable") and not _text(ech, "config"):
        raise LinkError("ech-opts must hold the config itself; looking it up is not supported")
    return {
        "security": security,
        **_tls(proxy),
        "fp": _text(proxy, "client-fingerprint"),
        "pcs": _text(proxy, "fingerprint"),
        "ech": _flag(ech, "enable") and _text(ech, "config"),
        "pbk": _text(reality, "public-key"),
        "sid": _text(reality, "short-id"),
        **_framing(proxy),
    }


def _framing(proxy: Proxy) -> dict[str, str]:
    network = _text(proxy, "network").lower() or "tcp"
    options = _section(proxy, f"{network}-opts") if network in _FRAMINGS else {}
    headers = _section(options, "headers") or _section(proxy, "ws-headers")
    host = _text(options, "host") or _text(headers, "Host", "host", "HOST")
    path = _text(options, "path") or _text(proxy, "ws-path")
    if network == "grpc":
        return {"type": "grpc", "serviceName": _text(options, "grpc-service-name")}
    if network == "http":  # in Clash, a fake header over TCP
        return {"type": "tcp", "headerType": "http", "host": host, "path": path.partition(",")[0]}
    if _flag(options, "v2ray-http-upgrade"):
        network = "httpupgrade"
    early = _text(options, "max-early-data").lstrip("0")
    return {
        "type": network,
        "host": host,
        "path": path,
        "mode": _text(options, "mode"),
        "ed": early if _text(options, "early-data-header-name") else "",
    }


def _vless(proxy: Proxy) -> _Spelling:
    own = {"flow": _text(proxy, "flow"), "encryption": _text(proxy, "encryption")}
    return "vless", _user(proxy, "uuid"), own | _stream(proxy)


def _vmess(proxy: Proxy) -> _Spelling:
    own = {"encryption": _text(proxy, "cipher"), "aid": _text(proxy, "alterId").lstrip("0")}
    return "vmess", _user(proxy, "uuid"), own | _stream(proxy)


def _trojan(proxy: Proxy) -> _Spelling:
    if _flag(_section(proxy, "ss-opts"), "enabled"):
        raise LinkError("Shadowsocks inside trojan (ss-opts) is not supported")
    return "trojan", _user(proxy, "password"), _stream(proxy, always_tls=True)


def _shadowsocks(proxy: Proxy) -> _Spelling:
    plugin, options = _text(proxy, "plugin"), _section(proxy, "plugin-opts")
    parts: dict[str, str] = {}
    if plugin == "obfs":
        plugin = "obfs-local"
        parts = {"obfs": _text(options, "mode"), "obfs-host": _text(options, "host")}
    elif plugin == "v2ray-plugin":
        parts = {key: _text(options, key) for key in ("mode", "host", "path")}
        plugin += ";tls" if _flag(options, "tls") else ""
    elif plugin:
        raise LinkError("the only Shadowsocks plugins are obfs and v2ray-plugin")
    if any(";" in value or "\\" in value for value in parts.values()):
        raise LinkError("a plugin's option cannot hold ';' or '\\'")
    plugin += "".join(f";{key}={value}" for key, value in parts.items() if value)
    secret = f"{_text(proxy, 'cipher')}:{_text(proxy, 'password')}"
    return "ss", base64.urlsafe_b64encode(secret.encode()).decode().rstrip("="), {"plugin": plugin}


def _plain_proxy(proxy: Proxy) -> _Spelling:
    if _flag(proxy, "tls"):
        raise LinkError("SOCKS5 and HTTP proxies over TLS are not supported")
    user = _user(proxy, "username", "password") if _text(proxy, "username") else ""
    return _text(proxy, "type").lower(), user, {}


def _hysteria2(proxy: Proxy) -> _Spelling:
    own = {
        "obfs": _text(proxy, "obfs"),
        "obfs-password": _text(proxy, "obfs-password"),
        "mport": _text(proxy, "ports").replace("/", ","),
        "pinSHA256": _text(proxy, "fingerprint"),
    }
    return "hysteria2", quote(_text(proxy, "password", "auth"), safe=""), own | _tls(proxy)


def _tuic(proxy: Proxy) -> _Spelling:
    if proxy.get("token"):
        raise LinkError("TUIC version 4 (token) is not supported")
    own = {
        "congestion_control": _text(proxy, "congestion-controller"),
        "udp_relay_mode": _text(proxy, "udp-relay-mode"),
        "disable_sni": _flag(proxy, "disable-sni"),
    }
    return "tuic", _user(proxy, "uuid", "password"), own | _tls(proxy)


def _with_its_peer(proxy: Proxy) -> Proxy:
    match proxy.get("peers") or [{}]:
        case [Mapping() as peer]:
            return {**proxy, **peer}
    raise LinkError("a WireGuard proxy must have one peer; use a wg-quick file for more")


def _wireguard(proxy: Proxy) -> _Spelling:
    fields = {
        "publickey": _text(proxy, "public-key"),
        "presharedkey": _text(proxy, "pre-shared-key", "preshared-key"),
        "ip": _text(proxy, "ip"),
        "ipv6": _text(proxy, "ipv6"),
        "allowedips": _text(proxy, "allowed-ips"),
        "keepalive": _text(proxy, "persistent-keepalive"),
        "dns": _flag(proxy, "remote-dns-resolve") and _text(proxy, "dns"),
        "mtu": _text(proxy, "mtu"),
        "reserved": _text(proxy, "reserved"),
    }
    return "wireguard", _user(proxy, "private-key"), fields


_FRAMINGS: Final = ("ws", "grpc", "http", "h2", "xhttp")
_SPELLERS: Final[dict[str, Callable[[Proxy], _Spelling]]] = {
    "vless": _vless,
    "vmess": _vmess,
    "trojan": _trojan,
    "ss": _shadowsocks,
    "socks5": _plain_proxy,
    "http": _plain_proxy,
    "hysteria2": _hysteria2,
    "tuic": _tuic,
    "wireguard": _wireguard,
}
