"""The first version of Xray that honours each setting, and how a config demands its version.

Xray ignores a key that it does not know. The versions come from `infra/conf` in its source, by
tag. Where a later tag fixed how a setting is enforced, that tag is given. None after 26.10.10 was
read, and between 26.7.28 and that only 26.9.9 and 26.9.30.
"""

from typing import Final

from turnout.engines.common import Json
from turnout.engines.export_model import Platform
from turnout.engines.versions import Need, VersionTable, minimum

# 25.8.3 is the first to honour `version`. `useSystemCA` asks for what all before 26.10.10 did.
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
        tcpSettings wsSettings grpcSettings httpupgradeSettings xhttpSettings;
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
    rules: type inboundTag outboundTag balancerTag domain ip source port network;
    strategy: type=leastPing type=roundRobin;
    observatory: subjectSelector probeURL probeInterval enableConcurrency;
    dns: servers disableFallbackIfMatch;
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
