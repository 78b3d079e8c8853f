"""Xray's outbounds as nodes."""

import base64
import json
import re

from turnout.convert.importing import spelling
from turnout.convert.importing.fields import Fields, folded, items, mapping, shown, text
from turnout.convert.importing.findings import Findings
from turnout.core.verdict import BLOCK, DIRECT

_SCHEMES = {"shadowsocks": "ss", "socks": "socks5", "hysteria": "hysteria2"}


def action_of(found: Findings, tag: str, outbound: Fields, place: str) -> str:
    protocol = text(outbound.get("protocol")).lower()
    settings = folded(outbound.get("settings"), "settings")
    stream = folded(outbound.get("streamsettings"), "streamSettings")
    sockets = folded(stream.get("sockopt"), "sockopt")
    if protocol in ("blackhole", "block"):
        return BLOCK
    if folded(outbound.get("proxysettings")).get("tag") or sockets.get("dialerproxy"):
        raise ValueError(spelling.CHAINED)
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
    if protocol in ("socks", "http"):
        if options["security"] not in (None, "", "none") or options["type"] not in ("tcp", "raw"):
            raise ValueError(f"a {protocol} proxy cannot have TLS or another transport")
        secrets, options = [user.get("user"), user.get("pass")], {}
    elif protocol == "shadowsocks":
        secrets = [user.get("method"), user.get("password")]
    elif protocol == "hysteria":
        secrets = [folded(stream.get("hysteriasettings")).get("auth")]
        del options["fm"]
        masks = folded(stream.get("finalmask"))
        tuning = folded(masks.get("quicparams")).keys() - {"keepaliveperiod"}  # ours are always on
        if masks.get("tcp") or masks.get("udp") or tuning:
            raise ValueError("traffic masks (finalmask) are not supported")
        options |= {"type": None, "pinSHA256": options.pop("pcs")}
    else:
        cipher = user.get("security" if protocol == "vmess" else "encryption")
        options |= {"flow": user.get("flow"), "encryption": cipher}
    address = spelling.endpoint(server.get("address"), server.get("port"))
    return spelling.link(_SCHEMES.get(protocol, protocol), secrets, address, options)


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
            "AllowedIPs": peer.get("allowedips") or spelling.EVERYTHING,
            "PersistentKeepalive": peer.get("keepalive"),
        }
        for peer in map(folded, items(settings.get("peers")))
    )
    return spelling.wg_quick(interface, peers)


def _key(value: object) -> str:
    key = text(value)
    is_hex = re.fullmatch("[0-9a-fA-F]{64}", key)
    return base64.b64encode(bytes.fromhex(key)).decode() if is_hex else key
