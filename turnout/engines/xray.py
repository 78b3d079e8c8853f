"""Writes Xray's configuration. Nothing here does I/O."""

import ipaddress
import json
from collections.abc import Sequence
from typing import Final

from turnout.core.addresses import as_address, show_endpoint
from turnout.engines.common import (
    HOP_SECONDS,
    IDLE_SECONDS,
    LOOPBACK,
    ChildUser,
    Json,
    Need,
    Platform,
    UnknownSetting,
    VersionTable,
    host_header,
    minimum,
    own_prefixes,
    server_name,
)
from turnout.nodes.link_quic import GECKO_SIZES
from turnout.nodes.link_shadowsocks import STREAM_CIPHERS
from turnout.nodes.link_writer import port_list
from turnout.nodes.model import (
    AnyTls,
    FramedNode,
    Framing,
    HttpProxy,
    HttpsProxy,
    Hysteria1,
    Hysteria2,
    Node,
    Reality,
    Shadowsocks,
    SocksProxy,
    Ssh,
    Tls,
    Trojan,
    Tuic,
    Vless,
    Vmess,
    masks_of,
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
_LACKING: Final[dict[type, str]] = {
    Tuic: "TUIC",
    Hysteria1: "Hysteria 1",
    AnyTls: "AnyTLS",
    Ssh: "SSH",
}


def objection(node: Node) -> str | None:
    """Why Xray cannot carry the node."""
    security = security_of(node)
    if type(node) in _LACKING:
        return f"Xray does not have {_LACKING[type(node)]}"
    if isinstance(node, Shadowsocks):
        if node.udp_over_tcp:
            return "Xray does not have UDP over TCP (uot, udp-over-tcp)"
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
    if masks_of(node) or (isinstance(node, FramedNode) and node.framing.extra):
        try:
            needs(outbound(node, ""), section="outbounds")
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
    for user, written in zip(users, list(outbounds), strict=True):
        if user.detour:
            front = f"front-{written['tag']}"
            written["streamSettings"].setdefault("sockopt", {})["dialerProxy"] = front
            outbounds.append(outbound(user.detour.proxy, front, mark=mark))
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
        if masks := _framing_masks(node.framing):
            stream["finalmask"] = masks
    elif isinstance(node, HttpsProxy):
        stream = _security(node.security, node.security.server_name or node.host)
    elif isinstance(node, Shadowsocks) and node.masks:
        stream["finalmask"] = _current_masks(node.masks)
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
        case SocksProxy() | HttpProxy() | HttpsProxy():
            if node.username or node.password:
                server["users"] = [{"user": node.username, "pass": node.password}]
            protocol = "socks" if isinstance(node, SocksProxy) else "http"
            result |= {"protocol": protocol, "settings": {"servers": [server]}}
        case Tuic() | Hysteria1() | AnyTls() | Ssh():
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
    masks: list[Json] = _current_masks(node.masks).get("udp", [])
    if node.obfs:
        sizes = {"packetSize": GECKO_SIZES} if node.obfs == "gecko" else {}
        masks.append({"type": "salamander", "settings": {"password": node.obfs_password, **sizes}})
    if node.hop_ports:
        hops = {"mode": "intervalRemote", "interval": HOP_SECONDS, "remotePorts": port_list(node)}
        masks.append({"type": "udphop", "settings": hops})
    # Xray sends none by default, and QUIC ends every flow after 30 s of silence.
    alive = {"quicParams": {"keepAlivePeriod": QUIC_KEEPALIVE_SECONDS}}
    return stream | {"finalmask": alive | ({"udp": masks} if masks else {})}


def _current_masks(written: str) -> Json:
    masks: Json = json.loads(written or "{}")
    if "udp" in masks:
        current = list(map(_current_mask, masks["udp"]))
        # The versions with the old names also listed their masks from the outside in.
        masks["udp"] = current if current == masks["udp"] else current[::-1]
    return masks


def _framing_masks(framing: Framing) -> Json:
    """mKCP's seed and fake header are masks too, unless the link spells its own out."""
    masks = _current_masks(framing.masks)
    if framing.kind == "kcp" and "udp" not in masks:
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
        tuning = {"kcpSettings": json.loads(framing.extra)} if framing.extra else {}
        return {"network": "kcp", **tuning}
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


# 25.8.3 is the first to honour `version`. `useSystemCA` asks for what all before 26.10.10 did.
# The first version of Xray that honours each setting, and how a config demands its version.
#
# Xray ignores a key that it does not know. The versions come from `infra/conf` in its source, by
# tag. Where a later tag fixed how a setting is enforced, that tag is given. None after 26.10.10 was
# read, and between 26.7.28 and that only 26.9.9 and 26.9.30.
_OLDEST: Final = """
    top: log policy dns inbounds outbounds routing observatory version; version: min;
    log: loglevel access; policy: levels; levels: 0; 0: connIdle downlinkOnly;
    inbounds: tag listen port settings sniffing streamSettings
        protocol=socks protocol=http protocol=dokodemo-door;
    sniffing: enabled destOverride routeOnly; socks: auth accounts udp ip servers;
    http: accounts servers; accounts: user pass; dokodemo-door: address port network;
    outbounds: tag settings streamSettings mux protocol=blackhole protocol=block protocol=freedom
        protocol=loopback protocol=dns protocol=socks protocol=http protocol=vless protocol=vmess
        protocol=trojan protocol=shadowsocks protocol=wireguard;
    freedom: redirect; loopback: inboundTag; vless vmess: vnext; vnext: address port users;
    users: id encryption=none flow security experiments user pass;
    trojan shadowsocks: servers; servers: address port password method users;
    wireguard: secretKey address peers mtu noKernelTun reserved;
    peers: publicKey preSharedKey endpoint allowedIPs keepAlive;
    mux: enabled concurrency xudpConcurrency xudpProxyUDP443;
    streamSettings: sockopt security=none security=tls security=reality tlsSettings realitySettings
        network=tcp network=ws network=grpc network=httpupgrade network=xhttp network=kcp
        tcpSettings wsSettings grpcSettings httpupgradeSettings xhttpSettings kcpSettings;
    kcpSettings: mtu tti;
    sockopt: mark interface dialerProxy domainStrategy;
    tlsSettings: serverName fingerprint alpn useSystemCA;
    realitySettings: serverName fingerprint publicKey shortId spiderX;
    tcpSettings: header; header: type request; request: path headers=*;
    wsSettings httpupgradeSettings: host path; grpcSettings: authority serviceName multiMode;
    xhttpSettings: host path mode extra;
    extra: host path mode headers=* xPaddingBytes noGRPCHeader noSSEHeader scMaxEachPostBytes
        scMinPostsIntervalMs scMaxBufferedPosts scStreamUpServerSecs xmux;
    xmux: maxConcurrency maxConnections cMaxReuseTimes hMaxRequestTimes hMaxReusableSecs
        hKeepAlivePeriod;
    routing: domainStrategy rules balancers; balancers: tag selector strategy fallbackTag;
    rules: type inboundTag outboundTag balancerTag domain ip source port sourcePort network;
    strategy: type=leastPing type=roundRobin;
    observatory: subjectSelector probeURL probeInterval enableConcurrency;
    dns: servers disableFallbackIfMatch queryStrategy;
    servers: tag domains skipFallback finalQuery timeoutMs queryStrategy
"""
_ROWS: Final = (
    ("25.8.3", "", _OLDEST),
    ("25.7.23", "REALITY's ML-DSA check (pqv)", "realitySettings: mldsa65Verify"),
    ("25.7.26", "ECH", "tlsSettings: echConfigList"),
    ("25.8.29", "vless encryption", "users: encryption"),
    ("25.8.29", "names through WireGuard", "outbounds: targetStrategy"),
    ("26.1.31", "a separate name to verify (vcn)", "tlsSettings: verifyPeerCertByName"),
    # Known since 26.1.13, but a pinned certificate anywhere in the chain was enough.
    ("26.2.6", "certificate pins", "tlsSettings: pinnedPeerCertSha256"),
    (
        "26.3.23",
        "xhttp's extra settings",
        """extra: xPaddingObfsMode xPaddingKey xPaddingHeader xPaddingPlacement xPaddingMethod
            uplinkHTTPMethod uplinkDataPlacement uplinkDataKey uplinkChunkSize seqPlacement seqKey
            serverMaxHeaderBytes""",
    ),
    (
        "26.3.23",
        "Hysteria2",
        """outbounds: protocol=hysteria; hysteria: version address port;
        streamSettings: network=hysteria hysteriaSettings; hysteriaSettings: version auth;
        finalmask: quicParams; quicParams: keepAlivePeriod""",
    ),
    ("26.1.31", "", "streamSettings: finalmask"),
    (
        "26.3.23",
        "masks",
        """finalmask: tcp udp; tcp: settings type=fragment type=sudoku type=header-custom;
        udp: settings type=noise type=salamander type=sudoku type=header-custom;
        fragment: packets length delay maxSplit; noise: reset noise rand type packet delay;
        salamander: password; header-custom: clients servers errors client server;
        clients servers errors: delay rand randRange type packet;
        client server: rand randRange type packet;
        sudoku: password ascii customTable customTables paddingMin paddingMax custom_table
            custom_tables padding_min padding_max""",
    ),
    (
        "26.4.15",
        "masks",
        """noise: randRange; header-custom: mode; transform: op args;
        clients servers errors client server: capture reuse transform;
        args: type bytes u64 reuse metadata transform""",
    ),
    (
        "26.4.13",
        "TUN mode",
        """inbounds: protocol=tun;
        tun: name gateway dns autoSystemRoutingTable autoOutboundsInterface""",
    ),
    ("26.4.25", "DNS rules", "dns: rules; rules: action=hijack"),
    ("26.6.1", "DNS rules", "rules: action=return rCode qType"),
    # Before, all logins shared one UDP port, and a datagram had no user to be routed by.
    ("26.6.1", "UDP", "rules: user"),
    ("26.6.1", "mKCP", "udp: type=mkcp-legacy; mkcp-legacy: header value"),
    ("26.6.1", "gecko", "salamander: packetSize"),
    (
        "26.6.1",
        "this TLS fingerprint",
        """tlsSettings realitySettings: fingerprint=hellochrome_133 fingerprint=hellofirefox_148
            fingerprint=hellosafari_26_3""",
    ),
    # Known since 26.1.13, but 26.6.1 looks for a SOCKS datagram's owner by the wrong port.
    ("26.6.22", "app rules", "rules: process"),
    ("26.6.22", "masks", "fragment: lengths delays"),
    ("26.6.22", "the order of masks", "finalmask: tcp=several udp=several"),
    (
        "26.6.22",
        "xhttp's session settings",
        "extra: sessionIDPlacement sessionIDKey sessionIDTable sessionIDLength",
    ),
    ("26.9.9", "port hopping", "udp: type=udphop; udphop: mode interval remotePorts"),
)
# Xray reads these everywhere, but came to act on them later on some systems.
_TUN_ROUTES: Final = ("26.7.11", "TUN mode", "tun: gateway autoSystemRoutingTable")
_TABLE: Final = VersionTable(_ROWS)
_TABLES: Final[dict[Platform | None, VersionTable]] = {
    "linux": VersionTable((*_ROWS, _TUN_ROUTES)),
    # 26.7.11 has app rules there too, but misses IPv4 on a socket of both families.
    "macos": VersionTable((*_ROWS, _TUN_ROUTES, ("26.9.9", "app rules", "rules: process"))),
}


def needs(config: Json, platform: Platform | None = None, section: str = "top") -> set[Need]:
    return _TABLES.get(platform, _TABLE).needs(config, section)


def with_minimum(config: Json, platform: Platform | None = None) -> Json:
    """The config, such that an Xray that is too old for it does not start."""
    version = minimum(needs(config, platform))
    # One that would ignore `version` does not know this protocol's name either.
    guard = {"tag": f"needs Xray {version}", "protocol": "block"}
    return {"version": {"min": str(version)}, **config, "outbounds": [*config["outbounds"], guard]}
