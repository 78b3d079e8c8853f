"""Clash's proxies, respelled as share links so that one parser checks every node.

Scalars may be text, or what a YAML reader made of them. A field that is not read here is named in
the link's `ignored` parameter.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Final

from turnout.nodes.entry import Entry, Query, Spelling
from turnout.nodes.link_stream import XHTTP_EXTRAS
from turnout.nodes.link_syntax import LinkError
from turnout.nodes.links import parse_link
from turnout.nodes.model import Node

Proxy = Mapping[str, Any]

_KNOWN_TYPES: Final = ("ssr", "snell", "mieru", "sudoku", "masque", "trusttunnel", "direct", "dns")
_CANNOT: Final = {
    "dialer-proxy": "chaining through another proxy",
    "interface-name": "a tie to an interface",
    "certificate": "a client certificate",
    "ca": "a certificate authority of its own",
    "ca-str": "a certificate authority of its own",
    "amnezia-wg-option": "AmneziaWG",
}
# How the tool itself dials. The server cannot tell. UDP is offered wherever the protocol has it.
_HARMLESS: Final = ("name", "udp", "tfo", "fast-open", "mptcp", "routing-mark")
_XMUX: Final = (
    *("maxConcurrency", "maxConnections", "cMaxReuseTimes", "hMaxRequestTimes"),
    *("hMaxReusableSecs", "hKeepAlivePeriod"),
)
# By Clash's name without its hyphens.
_XHTTP_NAMES: Final = {
    **{key.lower(): key for key in XHTTP_EXTRAS if key not in ("xmux", "headers")},
    "sessiontable": "sessionIDTable",
    "sessionlength": "sessionIDLength",
}


def node_from_clash(proxy: Proxy) -> Node:
    """Raises a ValueError that gives the reason and holds no secret."""
    return parse_link(link_from_clash(proxy))


def link_from_clash(proxy: Proxy) -> str:
    """Refuses a `dialer-proxy`: a caller that can honour one takes it out first."""
    entry = Entry(proxy)
    kind = entry.text("type").lower()
    if kind not in _SPELLERS:
        which = f"type {kind}" if kind in _KNOWN_TYPES else "this type"
        raise LinkError(f"proxies of {which} are not supported")
    entry.refuse(_CANNOT)
    if kind == "wireguard":
        entry = _with_its_peer(proxy)
    entry.skip("type", *_HARMLESS)
    if entry.fields.get("ip-version") == "dual":
        entry.skip("ip-version")
    spelling = _SPELLERS[kind](entry)
    port = entry.text("port") or re.split("[-,/]", entry.text("ports"))[0]
    return entry.link(spelling, entry.text("server"), port)


def _tls(proxy: Entry) -> Query:
    ech = proxy.switched("ech-opts", "enable")
    if ech and not ech.text("config"):
        raise LinkError("ech-opts must hold the config itself; looking it up is not supported")
    return {
        "sni": proxy.text("servername", "sni"),
        "alpn": proxy.text("alpn"),
        "insecure": proxy.flag("skip-cert-verify"),
        "fp": proxy.text("client-fingerprint"),
        "pcs": proxy.text("fingerprint"),
        "ech": ech.text("config"),
    }


def _security(proxy: Entry, always_tls: bool = False) -> Query:
    reality = proxy.section("reality-opts")
    reality.skip("support-x25519mlkem768")  # the engine settles that with the server
    return {
        "security": "tls" if proxy.flag("tls") or always_tls else "none",
        **_tls(proxy),
        **({"security": "reality"} if reality else {}),
        "pbk": reality.text("public-key"),
        "sid": reality.text("short-id"),
    }


def _stream(proxy: Entry, always_tls: bool = False) -> Query:
    proxy.skip("xudp")
    encoding = proxy.text("packet-encoding") or (proxy.flag("packet-addr") and "packetaddr")
    return {**_security(proxy, always_tls), **_framing(proxy), "packetEncoding": encoding}


def _framing(proxy: Entry) -> Query:
    network = proxy.text("network").lower() or "tcp"
    proxy.skip(*(f"{other}-opts" for other in _FRAMINGS if other != network))
    options = proxy.section(f"{network}-opts") if network in _FRAMINGS else Entry({})
    headers = options.section("headers") or proxy.section("ws-headers")
    in_headers = headers.text("Host", "host", "HOST")
    host = options.text("host") or in_headers
    path = options.text("path") or proxy.text("ws-path")
    if network == "grpc":
        return {"type": "grpc", "serviceName": options.text("grpc-service-name")}
    if network == "http":  # in Clash, a fake header over TCP
        if options.fields.get("method") == "GET":
            options.skip("method")
        return {"type": "tcp", "headerType": "http", "host": host, "path": path.partition(",")[0]}
    if options.flag("v2ray-http-upgrade"):
        network = "httpupgrade"
    options.skip("v2ray-http-upgrade-fast-open")
    early = ""  # servers take a client without early data too
    if options.fields.get("early-data-header-name") == "Sec-WebSocket-Protocol":
        options.skip("early-data-header-name")
        early = options.text("max-early-data").lstrip("0")
    return {
        "type": network,
        "host": host,
        "path": path,
        "mode": options.text("mode"),
        "ed": early,
        "extra": _xhttp_extra(options) if network == "xhttp" else "",
    }


def _xhttp_extra(options: Entry) -> str:
    options.refuse({"download-settings": "a separate xhttp download server"})
    extra = _renamed(options, _XHTTP_NAMES)
    if xmux := _renamed(options.section("reuse-settings"), {key.lower(): key for key in _XMUX}):
        extra["xmux"] = xmux
    headers = options.section("headers")
    if names := [str(name) for name in headers.fields if str(name).lower() != "host"]:
        extra["headers"] = {name: headers.text(name) for name in names}
    return json.dumps(extra) if extra else ""


def _renamed(section: Entry, names: Mapping[str, str]) -> dict[str, object]:
    """The section's settings, with the names and types that Xray has for them."""
    found: dict[str, object] = {}
    for key in map(str, section.fields):
        if (name := names.get(key.replace("-", ""))) and (text := section.text(key)):
            if name in ("noGRPCHeader", "noSSEHeader", "xPaddingObfsMode"):
                found[name] = bool(section.flag(key))
            elif name in ("hKeepAlivePeriod", "scMaxBufferedPosts"):
                if not re.fullmatch("-?[0-9]{1,9}", text):
                    raise LinkError(f"{key} must be a number")
                found[name] = int(text)
            else:
                found[name] = text
    return found


def _vless(proxy: Entry) -> Spelling:
    proxy.skip("cipher", "alterId", "flow-show")  # converters copy vmess's; Clash reads none
    own = {"flow": proxy.text("flow"), "encryption": proxy.text("encryption")}
    return "vless", [proxy.text("uuid")], own | _stream(proxy)


def _vmess(proxy: Entry) -> Spelling:
    proxy.skip("global-padding", "authenticated-length")  # servers take either
    own = {"encryption": proxy.text("cipher"), "aid": proxy.text("alterId").lstrip("0")}
    return "vmess", [proxy.text("uuid")], own | _stream(proxy)


def _trojan(proxy: Entry) -> Spelling:
    if proxy.switched("ss-opts"):
        raise LinkError("Shadowsocks inside trojan (ss-opts) is not supported")
    return "trojan", [proxy.text("password")], _stream(proxy, always_tls=True)


def _shadowsocks(proxy: Entry) -> Spelling:
    plugin, options = proxy.text("plugin"), proxy.section("plugin-opts")
    proxy.skip("client-fingerprint", "skip-cert-verify")  # Shadowsocks itself has no TLS
    parts: dict[str, str] = {}
    if plugin == "obfs":
        plugin = "obfs-local"
        parts = {"obfs": options.text("mode"), "obfs-host": options.text("host")}
    elif plugin == "v2ray-plugin":
        options.refuse({"v2ray-http-upgrade": "v2ray-plugin over httpupgrade"})
        parts = {key: options.text(key) for key in ("mode", "host", "path")}
        parts["mux"] = "0" if options.text("mux") and not options.flag("mux") else ""
        plugin += ";tls" if options.flag("tls") else ""
    elif plugin:
        raise LinkError("the only Shadowsocks plugins are obfs and v2ray-plugin")
    if any(";" in value or "\\" in value for value in parts.values()):
        raise LinkError("a plugin's option cannot hold ';' or '\\'")
    plugin += "".join(f";{key}={value}" for key, value in parts.items() if value)
    version = proxy.text("udp-over-tcp-version").lstrip("0") or "1"
    own = {"plugin": plugin, "uot": proxy.flag("udp-over-tcp") and version}
    return "ss", [proxy.text("cipher"), proxy.text("password")], own


def _socks(proxy: Entry) -> Spelling:
    if proxy.flag("tls"):
        raise LinkError("SOCKS5 over TLS is not supported")
    proxy.skip("skip-cert-verify")
    return "socks5", [proxy.text("username"), proxy.text("password")], {}


def _http(proxy: Entry) -> Spelling:
    login, tls = [proxy.text("username"), proxy.text("password")], _tls(proxy)
    return ("https", login, tls) if proxy.flag("tls") else ("http", login, {})


def _hysteria(proxy: Entry) -> Spelling:
    own = {
        "auth": proxy.text("auth-str", "auth_str"),
        "auth_base64": proxy.text("auth"),
        "protocol": proxy.text("obfs-protocol", "protocol"),
        "upmbps": proxy.text("up-speed", "up"),
        "downmbps": proxy.text("down-speed", "down"),
        "obfsParam": proxy.text("obfs"),
        "mport": proxy.text("ports"),
    }
    return "hysteria", [], own | _tls(proxy)


def _hysteria2(proxy: Entry) -> Spelling:
    own = {
        "obfs": proxy.text("obfs"),
        "obfs-password": proxy.text("obfs-password"),
        "mport": proxy.text("ports").replace("/", ","),
    }
    return "hysteria2", [proxy.text("password", "auth")], own | _tls(proxy)


def _tuic(proxy: Entry) -> Spelling:
    proxy.refuse({"token": "TUIC version 4"})
    proxy.skip("heartbeat-interval", "request-timeout", "reduce-rtt", "max-open-streams")
    own = _tls(proxy) | {
        "congestion_control": proxy.text("congestion-controller"),
        "udp_relay_mode": proxy.text("udp-relay-mode"),
        "disable_sni": proxy.flag("disable-sni"),
        "version": proxy.text("version"),
    }
    if proxy.fields.get("alpn") is None:
        own["alpn"] = "h3"
    return "tuic", [proxy.text("uuid"), proxy.text("password")], own


def _anytls(proxy: Entry) -> Spelling:
    proxy.skip("idle-session-check-interval", "idle-session-timeout", "min-idle-session")
    return "anytls", [proxy.text("password")], _security(proxy, always_tls=True)


def _ssh(proxy: Entry) -> Spelling:
    proxy.skip("host-key-algorithms")  # they follow from the keys
    own = {
        "pk": proxy.text("private-key"),
        "pkp": proxy.text("private-key-passphrase"),
        "hk": proxy.text("host-key"),
    }
    return "ssh", [proxy.text("username"), proxy.text("password")], own


def _with_its_peer(proxy: Proxy) -> Entry:
    match proxy.get("peers") or [{}]:
        case [Mapping() as peer]:
            return Entry(dict(proxy) | dict(peer) | {"peers": None})
    raise LinkError("a WireGuard proxy must have one peer; use a wg-quick file for more")


def _wireguard(proxy: Entry) -> Spelling:
    proxy.skip("dns", "workers")
    fields = {
        "publickey": proxy.text("public-key"),
        "presharedkey": proxy.text("pre-shared-key", "preshared-key"),
        "ip": proxy.text("ip"),
        "ipv6": proxy.text("ipv6"),
        "allowedips": proxy.text("allowed-ips"),
        "keepalive": proxy.text("persistent-keepalive"),
        "dns": proxy.flag("remote-dns-resolve") and proxy.text("dns"),
        "mtu": proxy.text("mtu"),
        "reserved": proxy.text("reserved"),
    }
    return "wireguard", [proxy.text("private-key")], fields


_FRAMINGS: Final = ("ws", "grpc", "http", "h2", "xhttp")
_SPELLERS: Final[dict[str, Callable[[Entry], Spelling]]] = {
    "vless": _vless,
    "vmess": _vmess,
    "trojan": _trojan,
    "ss": _shadowsocks,
    "socks5": _socks,
    "http": _http,
    "hysteria": _hysteria,
    "hysteria2": _hysteria2,
    "tuic": _tuic,
    "anytls": _anytls,
    "ssh": _ssh,
    "wireguard": _wireguard,
}
