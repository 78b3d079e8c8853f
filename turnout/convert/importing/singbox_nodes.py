"""sing-box's outbounds and endpoints as nodes."""

from turnout.convert.importing import spelling
from turnout.convert.importing.fields import Fields, folded, items, mapping, shown, text, texts
from turnout.convert.importing.findings import Findings
from turnout.core.verdict import BLOCK, DIRECT

_TIES = ("bind_interface", "inet4_bind_address", "inet6_bind_address", "netns")
_CERTIFICATES = ("certificate", "certificate_path", "certificate_public_key_sha256")


def action_of(found: Findings, tag: str, outbound: Fields, place: str) -> str:
    kind = text(outbound.get("type"))
    if kind == "block":
        return BLOCK
    if outbound.get("detour"):
        raise ValueError(spelling.CHAINED)
    if any(map(outbound.get, _TIES)):
        raise ValueError("a route cannot be tied to an interface or a source address")
    if kind == "direct":
        if outbound.get("override_address") or outbound.get("override_port"):
            raise ValueError("a flow's destination is never rewritten")
        return DIRECT
    if mapping(outbound.get("multiplex")).get("enabled"):
        found.ignore(f"{place}.multiplex", "each flow gets a connection of its own")
    if outbound.get("network"):
        found.note(f"{place}.network", "the node is offered both TCP and UDP")
    if kind == "wireguard":
        return found.add_node(tag, wg_quick=_wireguard(outbound))
    return found.add_node(tag, _link(kind, outbound))


def _link(kind: str, outbound: Fields) -> str:
    get, options = outbound.get, _tls(mapping(outbound.get("tls"), "tls"))
    scheme, secrets, port = kind, [get("uuid") or get("password")], get("server_port")
    match kind:
        case "vless" | "vmess" | "trojan":
            options |= _transport(mapping(get("transport"), "transport"))
            options |= {"flow": get("flow"), "encryption": get("security")}
        case "shadowsocks":
            scheme, secrets = "ss", [get("method"), get("password")]
            options = {"plugin": ";".join(texts(get("plugin")) + texts(get("plugin_opts")))}
        case "hysteria2":
            obfs = mapping(get("obfs"), "obfs")
            hops = [each.replace(":", "-") for each in texts(get("server_ports"))]
            port = port or (hops[0].partition("-")[0] if hops else None)
            options |= {"obfs": obfs.get("type"), "obfs-password": obfs.get("password")}
            options["mport"] = hops
        case "tuic":
            secrets = [get("uuid"), get("password")]
            options |= {key: get(key) for key in ("congestion_control", "udp_relay_mode")}
        case "socks" | "http":
            if options["security"] != "none" or get("path") or text(get("version") or 5) != "5":
                raise ValueError("only plain SOCKS5 and HTTP proxies are supported")
            scheme = "socks5" if kind == "socks" else kind
            secrets, options = [get("username"), get("password")], {}
        case _:
            raise ValueError(f"Turnout has no {shown(kind)} nodes")
    return spelling.link(scheme, secrets, spelling.endpoint(get("server"), port), options)


def _tls(tls: Fields) -> dict[str, object]:
    if not tls.get("enabled"):
        return {"security": "none"}
    if any(map(tls.get, _CERTIFICATES)):
        raise ValueError("a node cannot bring a certificate or a key's hash")
    reality, utls, ech = (_enabled(tls, key) for key in ("reality", "utls", "ech"))
    config = "".join(line for line in texts(ech.get("config")) if not line.startswith("-"))
    if ech and not config:
        raise ValueError("ECH needs its config written out")
    return {
        "security": "reality" if reality else "tls",
        "sni": tls.get("server_name"),
        "alpn": tls.get("alpn"),
        "insecure": tls.get("insecure") and "1",
        "disable_sni": tls.get("disable_sni") and "1",
        "fp": utls and (utls.get("fingerprint") or "chrome"),
        "pbk": reality.get("public_key"),
        "sid": reality.get("short_id"),
        "ech": config,
    }


def _enabled(tls: Fields, key: str) -> Fields:
    section = mapping(tls.get(key), key)
    return section if section.get("enabled") else {}


def _transport(transport: Fields) -> dict[str, object]:
    in_header = transport.get("early_data_header_name") == "Sec-WebSocket-Protocol"
    return {
        "type": transport.get("type"),
        "host": transport.get("host") or folded(transport.get("headers")).get("host"),
        "path": transport.get("path"),
        "serviceName": transport.get("service_name"),
        "ed": in_header and transport.get("max_early_data"),
    }


def _wireguard(outbound: Fields) -> str:
    """An endpoint, or the outbound that came before it."""
    peers = [mapping(peer, "a peer") for peer in items(outbound.get("peers"))] or [outbound]
    interface = {
        "PrivateKey": outbound.get("private_key"),
        "Address": outbound.get("address") or outbound.get("local_address"),
        "MTU": outbound.get("mtu") or 1408,  # sing-box's own
        "Reserved": peers[0].get("reserved"),
    }
    return spelling.wg_quick(interface, map(_peer, peers))


def _peer(peer: Fields) -> dict[str, object]:
    host, port = peer.get("address") or peer.get("server"), peer.get("port")
    return {
        "PublicKey": peer.get("public_key") or peer.get("peer_public_key"),
        "PresharedKey": peer.get("pre_shared_key"),
        "Endpoint": host and spelling.endpoint(host, port or peer.get("server_port")),
        "AllowedIPs": peer.get("allowed_ips") or spelling.EVERYTHING,
        "PersistentKeepalive": peer.get("persistent_keepalive_interval"),
    }
