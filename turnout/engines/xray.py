"""Writes Xray's configuration. Nothing here does I/O."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from turnout.core.addresses import as_address, show_endpoint
from turnout.nodes.model import FramedNode, Reality, Shadowsocks, Trojan, Vless, Vmess, XrayNode
from turnout.nodes.wireguard import DEFAULT_MTU, WireGuard

Json = dict[str, Any]

LOOPBACK: Final = "127.0.0.1"
IDLE_SECONDS: Final = 7 * 24 * 3600  # TCP keep-alives, not this timer, find dead peers
# Xray passes on no EOF, so a client that has left is held this long too.
HALF_CLOSED_SECONDS: Final = 40


@dataclass(frozen=True, slots=True)
class ChildUser:
    """A SOCKS login on the child, and the node that it leads to."""

    name: str = field(repr=False)
    password: str = field(repr=False)
    node: XrayNode
    address: str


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
    rules = [{"type": "field", "user": [u.name], "outboundTag": tag} for tag, u in tagged.items()]
    timers = {"connIdle": IDLE_SECONDS, "downlinkOnly": HALF_CLOSED_SECONDS}
    return {
        "log": {"loglevel": "warning", "access": "none"},  # the ready line is a warning
        "policy": {"levels": {"0": timers}},
        "inbounds": [inbound],
        "outbounds": [{"protocol": "blackhole", "tag": "unclaimed"}, *outbounds],
        "routing": {"domainStrategy": "AsIs", "rules": rules},
    }


def outbound(
    node: XrayNode, tag: str, *, address: str | None = None, mark: int | None = None
) -> Json:
    """The outbound for a node. Given its `address`, Xray has no name to resolve."""
    if isinstance(node, WireGuard):
        return _wireguard(node, tag, mark)
    server: Json = {"address": address or node.host, "port": node.port}
    stream = {} if isinstance(node, Shadowsocks) else _framing(node) | _security(node)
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
        "address": [f"{each}/{128 if ':' in each else 32}" for each in node.addresses],
        "peers": peers,
        "mtu": node.mtu or DEFAULT_MTU,
        "noKernelTun": True,  # with one, Xray turns rp_filter off for the whole machine
    }
    if node.reserved:
        settings["reserved"] = list(node.reserved)
    stream = {} if mark is None else {"sockopt": {"mark": mark}}
    return {"tag": tag, "protocol": "wireguard", "settings": settings, "streamSettings": stream}


def _server_name(node: FramedNode) -> str:
    if node.security and node.security.server_name:
        return node.security.server_name
    header = node.framing.host.partition(",")[0].strip()
    return as_address(header) or header.partition(":")[0] or node.host


def _framing(node: FramedNode) -> Json:
    framing = node.framing
    name = _server_name(node)
    host = framing.host or (f"[{name}]" if ":" in name else name)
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
            settings["extra"] = json.loads(framing.extra)
    return {"network": framing.kind, f"{framing.kind}Settings": settings}


def _security(node: FramedNode) -> Json:
    security = node.security
    if security is None:
        return {"security": "none"}
    settings: Json = {"serverName": _server_name(node), "fingerprint": security.fingerprint}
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
