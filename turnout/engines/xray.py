"""Writes Xray's configuration. Nothing here does I/O."""

import ipaddress
import json
from collections.abc import Sequence
from typing import Final

from turnout.core.addresses import as_address, show_endpoint
from turnout.engines import xray_versions
from turnout.engines.common import (
    HOP_SECONDS,
    IDLE_SECONDS,
    LOOPBACK,
    ChildUser,
    Json,
    host_header,
    own_prefixes,
    server_name,
)
from turnout.engines.versions import UnknownSetting
from turnout.nodes.link_shadowsocks import STREAM_CIPHERS
from turnout.nodes.link_writer import port_list
from turnout.nodes.model import (
    FramedNode,
    Framing,
    HttpProxy,
    Hysteria2,
    Node,
    Reality,
    Shadowsocks,
    SocksProxy,
    Tls,
    Trojan,
    Tuic,
    Vless,
    Vmess,
    security_of,
)
from turnout.nodes.wireguard import DEFAULT_MTU, WireGuard

QUIC_KEEPALIVE_SECONDS: Final = 10
# Xray passes on no EOF, so a client that has left is held this long too.
HALF_CLOSED_SECONDS: Final = 40

# Keys that older servers put in xhttp's `extra`. Those with no new name tuned what Xray no longer
# does, and the server cannot tell that they are missing.
_FORMER_EXTRA_KEYS: Final = {
    "sessionkey": "sessionIDKey",
    "sessionplacement": "sessionIDPlacement",
    "scmaxconcurrentposts": None,
    "maxconcurrentuploads": None,
    "maxuploadsize": "scMaxEachPostBytes",
    "keepaliveperiod": None,
}


def objection(node: Node) -> str | None:
    """Why Xray cannot carry the node."""
    security = security_of(node)
    if isinstance(node, Tuic):
        return "Xray does not have TUIC"
    if isinstance(node, Shadowsocks):
        if node.plugin:
            return "Xray has no Shadowsocks plugins"
        if node.cipher in (*STREAM_CIPHERS, "aes-192-gcm", "none"):
            return f"Xray does not have the cipher {node.cipher}"
    if isinstance(node, FramedNode) and node.framing.kind in ("h2", "quic"):
        return f"Xray no longer has the {node.framing.kind} transport"
    if isinstance(security, Tls) and security.insecure:
        return "Xray cannot skip the certificate check (allowInsecure), only pin one (pcs=SHA256)"
    if isinstance(node, Vless | Trojan) and security is None:
        public = as_address(node.host) and ipaddress.ip_address(node.host).is_global
        if public and (isinstance(node, Trojan) or node.encryption == "none"):
            return f"Xray refuses unencrypted {node.label} to a public server"
    if isinstance(node, FramedNode) and (node.framing.extra or node.framing.masks):
        try:
            xray_versions.needs(outbound(node, ""), section="outbounds")
        except UnknownSetting as key:
            return f"no Xray that Turnout knows honours `{key}` as the link's extra or fm has it"
    return None


def child_config(users: Sequence[ChildUser], port: int, mark: int | None) -> Json:
    """A child that carries each user's traffic to that user's node, and nothing else anywhere."""
    inbound: Json = {
        "protocol": "socks",
        "listen": LOOPBACK,
        "port": port,
        "settings": {
            "auth": "password",
            "accounts": [{"user": user.name, "pass": user.password} for user in users],
            "udp": True,
            "ip": LOOPBACK,
        },
        "sniffing": {"enabled": False},
    }
    if mark is not None:
        inbound["streamSettings"] = {"sockopt": {"mark": mark}}
    tagged = {f"node-{index}": user for index, user in enumerate(users)}
    outbounds = [outbound(u.node, tag, address=u.address, mark=mark) for tag, u in tagged.items()]
    for user, written in zip(users, outbounds, strict=True):
        if user.link:
            written["streamSettings"].setdefault("sockopt", {})["interface"] = user.link
    rules = [{"type": "field", "user": [u.name], "outboundTag": tag} for tag, u in tagged.items()]
    for tag, user in tagged.items():
        if _ends_quiet_flows(user.node):
            detour, through = f"buffered-{tag}", {"sockopt": {"dialerProxy": tag}}
            outbounds.append({"protocol": "freedom", "tag": detour, "streamSettings": through})
            rule = {"type": "field", "user": [user.name], "network": "tcp", "outboundTag": detour}
            rules.insert(0, rule)
    return {
        "log": {"loglevel": "warning", "access": "none"},  # the ready line is a warning
        "policy": policy(),
        "inbounds": [inbound],
        "outbounds": [{"protocol": "blackhole", "tag": "unclaimed"}, *outbounds],
        "routing": {"domainStrategy": "AsIs", "rules": rules},
    }


def policy() -> Json:
    return {"levels": {"0": {"connIdle": IDLE_SECONDS, "downlinkOnly": HALF_CLOSED_SECONDS}}}


def _ends_quiet_flows(node: Node) -> bool:
    """Fed straight from SOCKS, these outbounds close a flow whose client does not speak at once.

    Reached as another outbound's dialer, they do not.
    """
    old_shadowsocks = isinstance(node, Shadowsocks) and not node.cipher.startswith("2022")
    return old_shadowsocks or isinstance(node, Vmess)


def outbound(node: Node, tag: str, *, address: str | None = None, mark: int | None = None) -> Json:
    """The outbound for a node with no `objection`. Given its `address`, no name is left."""
    if isinstance(node, WireGuard):
        return _wireguard(node, tag, mark)
    server: Json = {"address": address or node.host, "port": node.port}
    stream: Json = {}
    if isinstance(node, FramedNode):
        stream = _framing(node) | _security(node.security, server_name(node))
        if masks := _masks(node.framing):
            stream["finalmask"] = masks
    if mark is not None:
        stream["sockopt"] = {"mark": mark}
    result: Json = {"tag": tag, "streamSettings": stream}
    match node:
        case Vless():
            # The plain Vision flow silently drops UDP to port 443.
            flow = "xtls-rprx-vision-udp443" if node.vision else ""
            server["users"] = [{"id": node.uuid, "encryption": node.encryption, "flow": flow}]
            result |= {"protocol": "vless", "settings": {"vnext": [server]}}
        case Vmess():
            # Told that the client has finished sending, a server waits only 1 s for the reply.
            quiet = {"experiments": "NoTerminationSignal"}
            server["users"] = [{"id": node.uuid, "security": node.cipher, **quiet}]
            result |= {"protocol": "vmess", "settings": {"vnext": [server]}}
        case Trojan():
            server["password"] = node.password
            result |= {"protocol": "trojan", "settings": {"servers": [server]}}
        case Shadowsocks():
            server |= {"method": node.cipher, "password": node.password}
            result |= {"protocol": "shadowsocks", "settings": {"servers": [server]}}
        case Hysteria2():
            stream |= _hysteria(node)
            result |= {"protocol": "hysteria", "settings": {"version": 2, **server}}
        case SocksProxy() | HttpProxy():
            if node.username or node.password:
                server["users"] = [{"user": node.username, "pass": node.password}]
            protocol = "socks" if isinstance(node, SocksProxy) else "http"
            result |= {"protocol": protocol, "settings": {"servers": [server]}}
        case Tuic():
            raise ValueError(objection(node))
    if isinstance(node, Vmess) or (isinstance(node, Vless) and not node.vision):
        # Without XUDP, a session that began on port 53 or 443 sends every later datagram to that
        # first destination. TCP stays unmultiplexed.
        result["mux"] = {
            "enabled": True,
            "concurrency": -1,
            "xudpConcurrency": 1,
            "xudpProxyUDP443": "allow",
        }
    return result


def _wireguard(node: WireGuard, tag: str, mark: int | None) -> Json:
    peers = [
        {
            "publicKey": peer.public_key,
            "preSharedKey": peer.preshared_key,
            "endpoint": show_endpoint(peer.host, peer.port),
            "allowedIPs": list(map(str, peer.allowed)),
            "keepAlive": peer.keepalive,
        }
        for peer in node.peers
        if peer.host and peer.allowed  # Xray reads no networks as all of them
    ]
    settings: Json = {
        "secretKey": node.private_key,
        "address": own_prefixes(node),
        "peers": peers,
        "mtu": node.mtu or DEFAULT_MTU,
        "noKernelTun": True,  # with one, Xray turns rp_filter off for the whole machine
    }
    if node.reserved:
        settings["reserved"] = list(node.reserved)
    stream = {} if mark is None else {"sockopt": {"mark": mark}}
    return {"tag": tag, "protocol": "wireguard", "settings": settings, "streamSettings": stream}


def _hysteria(node: Hysteria2) -> Json:
    stream = _security(node.security, node.security.server_name or node.host)
    stream["tlsSettings"].setdefault("alpn", ["h3"])
    stream |= {"network": "hysteria", "hysteriaSettings": {"version": 2, "auth": node.password}}
    masks: list[Json] = []
    if node.obfs:
        sizes = {"packetSize": "512-1200"} if node.obfs == "gecko" else {}
        masks.append({"type": "salamander", "settings": {"password": node.obfs_password, **sizes}})
    if node.hop_ports:
        hops = {"mode": "intervalRemote", "interval": HOP_SECONDS, "remotePorts": port_list(node)}
        masks.append({"type": "udphop", "settings": hops})
    # Xray sends none by default, and QUIC ends every flow after 30 s of silence.
    alive = {"quicParams": {"keepAlivePeriod": QUIC_KEEPALIVE_SECONDS}}
    return stream | {"finalmask": alive | ({"udp": masks} if masks else {})}


def _masks(framing: Framing) -> Json:
    """mKCP's seed and fake header are masks too, unless the link spells its own out."""
    masks: Json = json.loads(framing.masks or "{}")
    if "udp" in masks:
        current = list(map(_current_mask, masks["udp"]))
        # The versions with the old names also listed their masks from the outside in.
        masks["udp"] = current if current == masks["udp"] else current[::-1]
    elif framing.kind == "kcp":
        layers = [{"value": framing.path}]
        if framing.mode:
            layers.append({"header": framing.mode.removesuffix("-video"), "value": framing.host})
        masks["udp"] = [{"type": "mkcp-legacy", "settings": layer} for layer in layers]
    return masks


def _current_mask(mask: Json) -> Json:
    """Xray 26.6.1 replaced mKCP's masks with one, which sends the same bytes."""
    family, _, kind = mask["type"].partition("-")
    old = mask.get("settings") or {}
    if family not in ("mkcp", "header") or kind in ("legacy", "custom") or type(old) is not dict:
        return mask
    value_key = {"aes128gcm": "password", "dns": "domain"}.get(kind)
    settings = {"value" if key.casefold() == value_key else key: old[key] for key in old}
    if family == "header":
        settings["header"] = kind
    elif kind == "aes128gcm" and not settings.get("value"):
        return mask  # the new one reads no password as no encryption
    return {"type": "mkcp-legacy", "settings": settings}


def _current_extra(extra: Json) -> Json:
    """xhttp's further settings, as today's Xray names them."""
    current: Json = {}
    for key, value in extra.items():
        name = _FORMER_EXTRA_KEYS.get(key.casefold(), key)
        if name and not (current.get(name) or (name != key and extra.get(name))):
            is_xmux = key.casefold() == "xmux" and isinstance(value, dict)
            current[name] = _current_xmux(value) if is_xmux else value
    return current


def _current_xmux(xmux: Json) -> Json:
    return {key: value for key, value in xmux.items() if key.casefold() != "cmaxlifetimems"}


def _framing(node: FramedNode) -> Json:
    framing, host = node.framing, host_header(node)
    if framing.kind == "kcp":
        return {"network": "kcp"}
    settings: Json = {"host": host, "path": framing.path}
    if framing.kind == "tcp":
        if not framing.mode:
            return {"network": "tcp"}
        request = {
            "path": framing.path.split(","),
            "headers": {"Host": [item.strip() for item in host.split(",")]},
        }
        settings = {"header": {"type": "http", "request": request}}
    elif framing.kind == "grpc":
        multi = framing.mode == "multi"
        settings = {"authority": host, "serviceName": framing.path, "multiMode": multi}
    elif framing.kind == "xhttp":
        settings["mode"] = framing.mode
        if framing.extra:
            settings["extra"] = _current_extra(json.loads(framing.extra))
    return {"network": framing.kind, f"{framing.kind}Settings": settings}


def _security(security: Tls | Reality | None, name: str) -> Json:
    if security is None:
        return {"security": "none"}
    settings: Json = {"serverName": name, "fingerprint": security.fingerprint}
    if isinstance(security, Reality):
        kind = "reality"
        settings |= {
            "publicKey": security.public_key,
            "shortId": security.short_id,
            "spiderX": security.spider_path,
            "mldsa65Verify": security.mldsa_key,
        }
    else:
        kind = "tls"
        settings |= {
            "alpn": list(security.alpn),
            "pinnedPeerCertSha256": ",".join(security.pinned_certificates),
            "verifyPeerCertByName": ",".join(security.verify_names),
            "echConfigList": security.ech_config,
        }
    return {"security": kind, f"{kind}Settings": {k: v for k, v in settings.items() if v}}
