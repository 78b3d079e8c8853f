"""Writes a node as the share link that reads back as the same node."""

import json
import re
from urllib.parse import quote

from turnout.core.addresses import show_endpoint
from turnout.nodes.interface import Interface, format_interface
from turnout.nodes.link_syntax import LinkError
from turnout.nodes.model import (
    AnyTls,
    Framing,
    HttpProxy,
    HttpsProxy,
    Hysteria1,
    Hysteria2,
    Node,
    Plugin,
    Reality,
    Shadowsocks,
    SocksProxy,
    Ssh,
    Tls,
    Trojan,
    Tuic,
    Vless,
    Vmess,
    Withdrawn,
)
from turnout.nodes.wireguard import WireGuard

Query = dict[str, str | int | None]


def format_link(node: Node) -> str:
    """The link holds the node's secrets. Raises `LinkError` for WireGuard with several peers."""
    if isinstance(node, WireGuard):
        return _wireguard(node)
    if isinstance(node, Interface):
        return format_interface(node)
    if isinstance(node, Withdrawn):
        return node.link
    scheme, query = node.label, Query()
    if isinstance(node, Vless | Vmess | Trojan):
        query = _security(node.security) | _framing(node.framing)
    match node:
        case Vless():
            login = [node.uuid]
            query |= {"encryption": node.encryption, "flow": node.vision and "xtls-rprx-vision"}
        case Vmess():
            login = [node.uuid]
            query |= {"encryption": node.cipher, "aid": node.alter_id}
        case Trojan():
            login = [node.password]
        case Shadowsocks():
            scheme, login = "ss", [node.cipher, node.password]
            query = {"fm": node.masks, "uot": node.udp_over_tcp}
            if node.plugin:
                query["plugin"] = f"{node.plugin.kind};{plugin_options(node.plugin)}"
        case Hysteria2():
            login = [node.password]
            query = _tls(node.security, pin="pinSHA256", insecure="insecure")
            query |= {"obfs": node.obfs, "obfs-password": node.obfs_password}
            query |= {"mport": port_list(node), "fm": node.masks}
        case Hysteria1():
            login = []
            query = _tls(node.security, pin="pinSHA256", insecure="insecure")
            query |= {"auth": node.password, "upmbps": node.up_mbps, "downmbps": node.down_mbps}
            query |= {"obfs": node.obfs_password and "xplus", "obfsParam": node.obfs_password}
            query["mport"] = port_list(node)
        case AnyTls():
            login, query = [node.password], _security(node.security, insecure="insecure")
        case Ssh():
            login = [node.username, node.password]
            query = {"hk": ",".join(node.host_keys), "insecure": int(not node.host_keys)}
            query |= {"pk": node.private_key, "pkp": node.passphrase}
        case HttpsProxy():
            login, query = [node.username, node.password], _tls(node.security)
        case Tuic():
            login = [node.uuid, node.password]
            query = _tls(node.security, insecure="allow_insecure")
            query |= {"congestion_control": node.congestion, "udp_relay_mode": node.udp_relay}
            query["disable_sni"] = int(node.disable_sni)
        case SocksProxy() | HttpProxy():
            login = [node.username, node.password]
    return _link(scheme, login, node.host, node.port, query | {"ignored": ",".join(node.ignored)})


def port_list(node: Hysteria1 | Hysteria2) -> str:
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in node.hop_ports)


def plugin_options(plugin: Plugin) -> str:
    """In SIP003's syntax, escaped so that no value can add an option."""
    options = {"obfs": plugin.mode, "obfs-host": plugin.host}
    if plugin.kind == "v2ray-plugin":
        options = {"mode": plugin.mode, "host": plugin.host, "path": plugin.path}
        options["mux"] = "" if plugin.mux else "0"
    pairs = [f"{key}=" + re.sub(r"[\\;=]", r"\\\g<0>", v) for key, v in options.items() if v]
    return ";".join([*pairs, "tls"] if plugin.tls else pairs)


def _link(scheme: str, login: list[str], host: str, port: int, query: Query) -> str:
    user = ":".join(quote(part, safe="") for part in login) + "@" if any(login) else ""
    pairs = "&".join(f"{key}={quote(str(v), safe='')}" for key, v in query.items() if v)
    return f"{scheme}://{user}{show_endpoint(host, port)}{pairs and '?'}{pairs}"


def _security(security: Tls | Reality | None, insecure: str = "allowInsecure") -> Query:
    if security is None:
        return {"security": "none"}
    if isinstance(security, Tls):
        return {"security": "tls", **_tls(security, insecure=insecure)}
    return {
        "security": "reality",
        "sni": security.server_name,
        "fp": security.fingerprint,
        "pbk": security.public_key,
        "sid": security.short_id,
        "spx": security.spider_path,
        "pqv": security.mldsa_key,
    }


def _tls(tls: Tls, pin: str = "pcs", insecure: str = "allowInsecure") -> Query:
    return {
        "sni": tls.server_name,
        "alpn": ",".join(tls.alpn),
        "fp": tls.fingerprint,
        pin: ",".join(tls.pinned_certificates),
        "vcn": ",".join(tls.verify_names),
        "ech": tls.ech_config,
        insecure: int(tls.insecure),
    }


def _framing(framing: Framing) -> Query:
    kind = framing.kind
    extra = json.loads(framing.extra or "{}") if kind == "kcp" else {"extra": framing.extra}
    return {
        "type": "http" if kind == "h2" else kind,
        "authority" if kind == "grpc" else "host": framing.host,
        {"grpc": "serviceName", "kcp": "seed"}.get(kind, "path"): framing.path,
        "headerType" if kind in ("tcp", "kcp") else "mode": framing.mode,
        **extra,
        "fm": framing.masks,
    }


def _wireguard(node: WireGuard) -> str:
    peer, *others = node.peers
    if others:
        raise LinkError("a link holds one WireGuard peer; several need a wg-quick file")
    query: Query = {
        "publickey": peer.public_key,
        "presharedkey": peer.preshared_key,
        "address": ",".join(node.addresses),
        "allowedips": ",".join(map(str, peer.allowed)),
        "keepalive": peer.keepalive,
        "dns": ",".join(node.dns_servers),
        "mtu": node.mtu,
        "reserved": ",".join(map(str, node.reserved)),
        "ignored": ",".join(node.ignored),
    }
    return _link("wireguard", [node.private_key], peer.host, peer.port, query)
