"""sing-box's outbounds, respelled as share links so that one parser checks every node."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Final

from turnout.nodes.entry import Entry, Query, Spelling
from turnout.nodes.link_syntax import LinkError
from turnout.nodes.links import parse_link
from turnout.nodes.model import Node

WIREGUARD_MTU: Final = "1408"  # sing-box's own

_KNOWN_TYPES: Final = ("shadowtls", "shadowsocksr", "naive", "tor", "tailscale", "snell")
_CANNOT: Final = {
    "detour": "chaining through another proxy",
    "bind_interface": "a tie to an interface",
    "inet4_bind_address": "a tie to a source address",
    "inet6_bind_address": "a tie to a source address",
    "netns": "a network namespace",
    "private_key_path": "a key in a file",
}
_CANNOT_IN_TLS: Final = {
    "certificate": "a certificate of its own",
    "certificate_path": "a certificate of its own",
    "certificate_public_key_sha256": "a public key's hash",
    "client_certificate": "a client certificate",
    "client_certificate_path": "a client certificate",
}
# How the tool itself dials and resolves. The server cannot tell.
_HARMLESS: Final = (
    *("tag", "tcp_fast_open", "tcp_multi_path", "udp_fragment", "reuse_addr", "routing_mark"),
    *("connect_timeout", "domain_resolver", "domain_strategy", "fallback_delay", "udp_timeout"),
    *("tcp_keep_alive", "tcp_keep_alive_interval", "disable_tcp_keep_alive"),
)


def node_from_sing_box(outbound: Mapping[str, Any]) -> Node:
    """Raises a ValueError that gives the reason and holds no secret."""
    return parse_link(link_from_sing_box(outbound))


def link_from_sing_box(outbound: Mapping[str, Any]) -> str:
    """Refuses a `detour`: a caller that can honour one takes it out first."""
    entry = Entry(outbound, "an outbound")
    kind = entry.text("type")
    if kind not in _SPELLERS:
        which = f"type {kind}" if kind in _KNOWN_TYPES else "this type"
        raise LinkError(f"outbounds of {which} are not supported")
    entry.refuse(_CANNOT)
    if kind == "wireguard":
        entry = _with_its_peer(outbound)
    entry.skip("type", *_HARMLESS)
    spelling = _SPELLERS[kind](entry)
    port = entry.text("server_port") or re.split("[,-]", spelling[2].get("mport", ""))[0]
    return entry.link(spelling, entry.text("server"), port or ("22" if kind == "ssh" else ""))


def _tls(entry: Entry) -> Query:
    if not (tls := entry.switched("tls")):
        return {"security": "none"}
    tls.refuse(_CANNOT_IN_TLS)
    reality, utls, ech = map(tls.switched, ("reality", "utls", "ech"))
    lines = "\n".join(ech.items("config")).splitlines()
    config = "".join(line for line in lines if not line.startswith("-"))
    if ech and not config:
        raise LinkError("ECH needs its config written out")
    return {
        "security": "reality" if reality else "tls",
        "sni": tls.text("server_name"),
        "alpn": tls.text("alpn"),
        "insecure": tls.flag("insecure"),
        "disable_sni": tls.flag("disable_sni"),
        "fp": utls.text("fingerprint") or ("chrome" if utls else ""),
        "pbk": reality.text("public_key"),
        "sid": reality.text("short_id"),
        "ech": config,
    }


def _stream(entry: Entry) -> Query:
    transport = entry.section("transport")
    transport.skip("idle_timeout", "ping_timeout", "permit_without_stream")
    header = transport.section("headers").text("Host", "host", "HOST")
    early = ""
    if transport.fields.get("early_data_header_name") == "Sec-WebSocket-Protocol":
        transport.skip("early_data_header_name")
        early = transport.text("max_early_data").lstrip("0")
    return _tls(entry) | {
        "type": transport.text("type"),
        "host": transport.text("host") or header,
        "path": transport.text("path"),
        "serviceName": transport.text("service_name"),
        "ed": early,
    }


def _vless(entry: Entry) -> Spelling:
    own = {"flow": entry.text("flow"), "packetEncoding": entry.text("packet_encoding")}
    return "vless", [entry.text("uuid")], own | _stream(entry)


def _vmess(entry: Entry) -> Spelling:
    entry.skip("global_padding", "authenticated_length")  # servers take either
    own = {
        "encryption": entry.text("security"),
        "aid": entry.text("alter_id").lstrip("0"),
        "packetEncoding": entry.text("packet_encoding"),
    }
    return "vmess", [entry.text("uuid")], own | _stream(entry)


def _trojan(entry: Entry) -> Spelling:
    return "trojan", [entry.text("password")], _stream(entry)


def _shadowsocks(entry: Entry) -> Spelling:
    if isinstance(entry.fields.get("udp_over_tcp"), Mapping):
        section = entry.switched("udp_over_tcp")
        version = section.text("version").lstrip("0") or ("2" if section else "")
    else:
        version = entry.flag("udp_over_tcp") and "2"
    plugin = ";".join(entry.items("plugin") + entry.items("plugin_opts")).strip(";")
    return "ss", [entry.text("method"), entry.text("password")], {"plugin": plugin, "uot": version}


def _hops(entry: Entry) -> Query:
    return {"mport": entry.text("server_ports").replace(":", "-")}


def _hysteria(entry: Entry) -> Spelling:
    own = {
        "auth": entry.text("auth_str"),
        "auth_base64": entry.text("auth"),
        "upmbps": entry.text("up", "up_mbps"),
        "downmbps": entry.text("down", "down_mbps"),
        "obfsParam": entry.text("obfs"),
    }
    return "hysteria", [], own | _hops(entry) | _tls(entry)


def _hysteria2(entry: Entry) -> Spelling:
    obfs = entry.section("obfs")
    own = {"obfs": obfs.text("type"), "obfs-password": obfs.text("password")}
    return "hysteria2", [entry.text("password")], own | _hops(entry) | _tls(entry)


def _tuic(entry: Entry) -> Spelling:
    entry.skip("heartbeat", "zero_rtt_handshake")
    own = {key: entry.text(key) for key in ("congestion_control", "udp_relay_mode")}
    return "tuic", [entry.text("uuid"), entry.text("password")], own | _tls(entry)


def _anytls(entry: Entry) -> Spelling:
    entry.skip("idle_session_check_interval", "idle_session_timeout", "min_idle_session")
    return "anytls", [entry.text("password")], _tls(entry)


def _ssh(entry: Entry) -> Spelling:
    own = {
        "pk": "\n".join(entry.items("private_key")),
        "pkp": entry.text("private_key_passphrase"),
        "hk": entry.text("host_key"),
    }
    entry.skip("host_key_algorithms")  # they follow from the keys
    return "ssh", [entry.text("user") or "root", entry.text("password")], own


def _socks(entry: Entry) -> Spelling:
    if entry.text("version") not in ("", "5"):
        raise LinkError("of the versions of SOCKS, only 5 is supported")
    if entry.switched("tls"):
        raise LinkError("SOCKS5 over TLS is not supported")
    return "socks5", [entry.text("username"), entry.text("password")], {}


def _http(entry: Entry) -> Spelling:
    entry.refuse({"path": "an HTTP proxy's path"})
    login, tls = [entry.text("username"), entry.text("password")], _tls(entry)
    return ("http", login, {}) if tls["security"] == "none" else ("https", login, tls)


def _with_its_peer(outbound: Mapping[str, Any]) -> Entry:
    """An endpoint, or the outbound that came before it."""
    match outbound.get("peers") or [{}]:
        case [Mapping() as peer]:
            names = {"address": "server", "port": "server_port"}
            own = {names.get(str(key), str(key)): value for key, value in peer.items()}
            return Entry(dict(outbound) | own | {"peers": None})
    raise LinkError("a WireGuard outbound must have one peer; use a wg-quick file for more")


def _wireguard(entry: Entry) -> Spelling:
    entry.skip("system", "system_interface", "name", "interface_name", "workers", "gso")
    fields = {
        "publickey": entry.text("public_key", "peer_public_key"),
        "presharedkey": entry.text("pre_shared_key"),
        "address": entry.text("address", "local_address"),
        "allowedips": entry.text("allowed_ips"),
        "keepalive": entry.text("persistent_keepalive_interval"),
        "mtu": entry.text("mtu") or WIREGUARD_MTU,
        "reserved": entry.text("reserved"),
    }
    return "wireguard", [entry.text("private_key")], fields


_SPELLERS: Final[dict[str, Callable[[Entry], Spelling]]] = {
    "vless": _vless,
    "vmess": _vmess,
    "trojan": _trojan,
    "shadowsocks": _shadowsocks,
    "hysteria": _hysteria,
    "hysteria2": _hysteria2,
    "tuic": _tuic,
    "anytls": _anytls,
    "ssh": _ssh,
    "socks": _socks,
    "http": _http,
    "wireguard": _wireguard,
}
