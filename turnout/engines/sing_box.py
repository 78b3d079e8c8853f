"""Writes sing-box's configuration, as of version 1.12. Nothing here does I/O."""

import re
from collections.abc import Sequence
from typing import Final

from turnout.engines.common import (
    HOP_SECONDS,
    IDLE_SECONDS,
    LOOPBACK,
    ChildUser,
    Json,
    Need,
    VersionTable,
    host_header,
    own_prefixes,
    server_name,
)
from turnout.nodes.link_writer import plugin_options
from turnout.nodes.model import (
    AnyTls,
    FramedNode,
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
    uses_quic,
)
from turnout.nodes.wireguard import DEFAULT_MTU, WireGuard

_EARLY_DATA = re.compile(r"(?<=[?&])ed=(\d{1,5})(&|$)")


def objection(node: Node) -> str | None:
    """Why no build of sing-box can carry the node. A given build also needs `required_tags`."""
    lack = _security_lack(security_of(node))
    if not lack and isinstance(node, FramedNode):
        lack = _framing_lack(node)
    if not lack and masks_of(node):
        lack = "masks (fm)"
    if isinstance(node, Vless) and node.encryption != "none":
        lack = "vless encryption"
    return lack and f"sing-box does not have {lack}"


def required_tags(node: Node) -> dict[str, str]:
    """The build tags that the node needs, each with what it is for."""
    if isinstance(node, WireGuard):
        return {"with_wireguard": "WireGuard", "with_gvisor": "WireGuard"}
    if uses_quic(node):
        return {"with_quic": "QUIC"}
    security = security_of(node)
    if security and security.fingerprint not in ("", "unsafe"):
        return {"with_utls": "REALITY" if isinstance(security, Reality) else "a fingerprint (fp)"}
    return {}


def _security_lack(security: Tls | Reality | None) -> str | None:
    if security is None:
        return None
    if re.fullmatch(r"hello\w+|randomizednoalpn", security.fingerprint):
        return "this TLS fingerprint"
    if isinstance(security, Reality):
        return "REALITY's ML-DSA check (pqv)" if security.mldsa_key else None
    if security.pinned_certificates:  # its own pins hash the public key instead
        return "certificate pins (pcs, pinSHA256)"
    return "a separate name to verify (vcn)" if security.verify_names else None


def _framing_lack(node: FramedNode) -> str | None:
    framing = node.framing
    if framing.kind in ("xhttp", "kcp"):
        return f"the {framing.kind} transport"
    if framing.kind == "tcp" and framing.mode:
        return "the fake HTTP header"
    if framing.kind == "grpc":
        elsewhere = framing.host not in ("", server_name(node))
        if elsewhere or framing.path.startswith("/"):
            return "gRPC with an authority or a path of its own"
    return None


def child_config(users: Sequence[ChildUser], port: int, mark: int | None) -> Json:
    """A child that carries each user's traffic to that user's node, and nothing else anywhere."""
    logins = [{"username": user.name, "password": user.password} for user in users]
    inbound: Json = {"type": "socks", "listen": LOOPBACK, "listen_port": port, "users": logins}
    tagged = {f"node-{index}": user for index, user in enumerate(users)}
    written = [outbound(user.node, tag, address=user.address) for tag, user in tagged.items()]
    for user, each in zip(users, list(written), strict=True):
        if user.detour:
            each["detour"] = f"front-{each['tag']}"
            written.append(outbound(user.detour.proxy, each["detour"]))
        if user.link:
            each["bind_interface"] = user.link
    # Left alone, it ends a UDP session that began with DNS, NTP, STUN or QUIC in 10 to 30 s.
    subject = {"udp_timeout": f"{IDLE_SECONDS}s"}
    rules: list[Json] = [
        {"auth_user": [user.name], "outbound": tag, **subject} for tag, user in tagged.items()
    ]
    route: Json = {"rules": [*rules, {"action": "reject", "no_drop": True}]}
    if mark is not None:
        route["default_mark"] = inbound["routing_mark"] = mark
    return {
        "log": {"level": "info"},  # the level of the ready line
        "dns": {"servers": [{"type": "hosts"}]},  # with none, it would ask the system's resolver
        "inbounds": [inbound] if users else [],  # with no users it would ask for no password
        "outbounds": [each for each in written if each["type"] != "wireguard"],
        "endpoints": [each for each in written if each["type"] == "wireguard"],
        "route": route,
    }


def outbound(node: Node, tag: str, *, address: str | None = None) -> Json:
    """The outbound for a node with no `objection`; a WireGuard one belongs under `endpoints`.

    Given its `address`, sing-box has no name to resolve.
    """
    if isinstance(node, WireGuard):
        return _wireguard(node, tag)
    result: Json = {"type": node.label, "tag": tag}
    result |= {"server": address or node.host, "server_port": node.port}
    match node:
        case Vless():
            result |= {"uuid": node.uuid, "flow": node.vision and "xtls-rprx-vision"}
        case Vmess():
            result |= {"uuid": node.uuid, "security": node.cipher, "alter_id": node.alter_id}
        case Trojan():
            result["password"] = node.password
        case Shadowsocks():
            result |= {"method": node.cipher, "password": node.password}
            if node.plugin:
                result |= {"plugin": node.plugin.kind, "plugin_opts": plugin_options(node.plugin)}
            if node.udp_over_tcp:
                result["udp_over_tcp"] = {"enabled": True, "version": node.udp_over_tcp}
        case Hysteria2():
            result |= {"password": node.password, "tls": _tls(node.security, node.host)}
            if node.obfs:
                result["obfs"] = {"type": node.obfs, "password": node.obfs_password}
        case Hysteria1():
            result |= {"auth_str": node.password, "obfs": node.obfs_password}
            result |= {"up_mbps": node.up_mbps, "down_mbps": node.down_mbps}
            result["tls"] = _tls(node.security, node.host)
        case AnyTls():
            result |= {"password": node.password, "tls": _tls(node.security, node.host)}
        case Ssh():
            result |= {"user": node.username, "password": node.password}
            result |= {"private_key": node.private_key, "private_key_passphrase": node.passphrase}
            result |= {"host_key": list(node.host_keys), "host_key_algorithms": _algorithms(node)}
        case HttpsProxy():
            result |= {"type": "http", "username": node.username, "password": node.password}
            result["tls"] = _tls(node.security, node.host)
        case Tuic():
            result |= {"uuid": node.uuid, "password": node.password}
            result |= {"congestion_control": node.congestion, "udp_relay_mode": node.udp_relay}
            result["tls"] = _tls(node.security, node.host, disable_sni=node.disable_sni)
        case SocksProxy() | HttpProxy():
            result["type"] = "socks" if isinstance(node, SocksProxy) else "http"
            result |= {"username": node.username, "password": node.password}
    if isinstance(node, Hysteria1 | Hysteria2) and node.hop_ports:
        del result["server_port"]
        result["server_ports"] = [f"{low}:{high}" for low, high in node.hop_ports]
        result["hop_interval"] = f"{HOP_SECONDS}s"
    if isinstance(node, Vless | Vmess):
        result["packet_encoding"] = "xudp"  # or a session could reach only one destination
    if isinstance(node, FramedNode):
        result["transport"] = _transport(node)
        if node.security:
            result["tls"] = _tls(node.security, server_name(node))
    if (security := security_of(node)) and "with_utls" in required_tags(node):
        result["tls"]["utls"] = {"enabled": True, "fingerprint": security.fingerprint}
    return _filled(result)


def _algorithms(node: Ssh) -> list[str]:
    """Those of the known keys, or a server with several might show another."""
    kinds = dict.fromkeys(key.partition(" ")[0] for key in node.host_keys)
    rsa = ["rsa-sha2-512", "rsa-sha2-256", "ssh-rsa"]
    return [name for kind in kinds for name in (rsa if kind == "ssh-rsa" else [kind])]


def _wireguard(node: WireGuard, tag: str) -> Json:
    peers = [
        {
            "address": peer.host,
            "port": peer.port,
            "public_key": peer.public_key,
            "pre_shared_key": peer.preshared_key,
            "allowed_ips": list(map(str, peer.allowed)),
            "persistent_keepalive_interval": peer.keepalive,
            "reserved": list(node.reserved),
        }
        for peer in node.peers
        if peer.host and peer.allowed
    ]
    return {
        "type": "wireguard",
        "tag": tag,
        "private_key": node.private_key,
        "address": own_prefixes(node),
        "mtu": node.mtu or DEFAULT_MTU,
        "peers": list(map(_filled, peers)),
    }


def _tls(security: Tls | Reality, name: str, disable_sni: bool = False) -> Json:
    tls: Json = {"enabled": True, "server_name": security.server_name or name}
    if isinstance(security, Reality):
        keys = {"public_key": security.public_key, "short_id": security.short_id}
        return tls | {"reality": {"enabled": True, **keys}}
    tls |= {"insecure": security.insecure, "alpn": list(security.alpn), "disable_sni": disable_sni}
    if security.ech_config:
        pem = ["-----BEGIN ECH CONFIGS-----", security.ech_config, "-----END ECH CONFIGS-----"]
        tls["ech"] = {"enabled": True, "config": pem}
    return _filled(tls)


def _transport(node: FramedNode) -> Json:
    kind, path, host = node.framing.kind, node.framing.path, host_header(node)
    if kind == "grpc":
        return {"type": kind, "service_name": path}
    if kind == "h2":
        return {"type": "http", "host": [item.strip() for item in host.split(",")], "path": path}
    if kind not in ("ws", "httpupgrade"):
        return {} if kind == "tcp" else {"type": kind}
    # Xray reads the size of early data from the path; sing-box would send that part as it is.
    if early := _EARLY_DATA.search(path):
        path = _EARLY_DATA.sub("", path).rstrip("?&")
    if kind == "httpupgrade":
        return {"type": kind, "host": host, "path": path}
    transport: Json = {"type": kind, "path": path, "headers": {"Host": host}}
    if early:
        transport["max_early_data"] = int(early[1])
        transport["early_data_header_name"] = "Sec-WebSocket-Protocol"
    return transport


def _filled(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value}


# 1.12.0 brought the form of DNS servers that every config of ours has.
# The first version of sing-box that honours each setting.
#
# sing-box refuses a key that it does not know, and with it the whole config. The settings were
# checked against `option/` in the source of 1.12.0, and are still loaded by 1.14.4.
_OLDEST: Final = """
    top: log dns inbounds outbounds endpoints route; log: level;
    dns: servers rules final reverse_mapping;
    servers: tag server server_port detour path tls domain_resolver predefined=*
        type=hosts type=local type=udp type=tcp type=tls type=https;
    inbounds: tag listen listen_port users routing_mark address auto_route strict_route
        type=socks type=http type=mixed type=direct type=tun;
    users: username password;
    outbounds: tag server server_port server_ports hop_interval bind_interface detour
        username password
        uuid flow security alter_id method plugin plugin_opts packet_encoding obfs
        congestion_control udp_relay_mode transport tls outbounds url interval idle_timeout
        type=direct type=urltest type=socks type=http type=vless type=vmess type=trojan
        type=shadowsocks type=hysteria2 type=tuic type=hysteria type=anytls type=ssh
        auth_str up_mbps down_mbps udp_over_tcp user private_key private_key_passphrase host_key
        host_key_algorithms type=selector default tolerance domain_resolver;
    domain_resolver: server strategy;
    udp_over_tcp: enabled version;
    obfs: type=salamander password;
    transport: host path headers=* service_name max_early_data early_data_header_name
        type=ws type=httpupgrade type=grpc type=http type=quic;
    tls: enabled server_name insecure alpn disable_sni utls reality;
    utls: enabled fingerprint; reality: enabled public_key short_id;
    endpoints: type=wireguard tag private_key address mtu peers bind_interface detour
        domain_resolver;
    peers: address port public_key pre_shared_key allowed_ips persistent_keepalive_interval
        reserved;
    route: rules rule_set final default_mark default_domain_resolver auto_detect_interface;
    default_domain_resolver: server; rule_set: type=inline tag rules;
    rules: type=logical mode rules invert inbound auth_user network port port_range ip_cidr
        source_ip_cidr domain domain_suffix domain_keyword domain_regex rule_set query_type user
        user_id process_name process_path process_path_regex package_name outbound server
        udp_timeout no_drop strategy rcode action=reject action=sniff action=resolve
        action=hijack-dns action=predefined answer source_port source_port_range protocol sniffer
"""
_TABLE: Final = VersionTable(
    (
        ("1.12.0", "", _OLDEST),
        ("1.12.0", "ECH", "tls: ech; ech: enabled config"),
        ("1.14.0", "gecko", "obfs: type=gecko"),
    )
)


def needs(config: Json) -> set[Need]:
    return _TABLE.needs(config)
