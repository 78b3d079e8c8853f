"""Parses share links, as the usual clients and panels really write them."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Final

from turnout.nodes import interface, wireguard
from turnout.nodes.link_shadowsocks import parse_shadowsocks
from turnout.nodes.link_stream import parse_stream, parse_tls
from turnout.nodes.link_syntax import (
    LinkError,
    Options,
    decode_base64_text,
    parse_host,
    parse_port,
    parse_uuid,
    split_authority,
    split_link,
    unescape,
)
from turnout.nodes.link_writer import format_link
from turnout.nodes.model import (
    HttpProxy,
    Hysteria2,
    Node,
    SocksProxy,
    Tls,
    Trojan,
    Tuic,
    Vless,
    Vmess,
)
from turnout.nodes.wireguard import Peer, WireGuard

__all__ = ["LinkError", "format_link", "parse_link"]

MAX_PORT_RANGES: Final = 64

_PORT_LIST = re.compile(r"(\[[^\]]*\]|[^:]*):(\d+[,;-][\d,;-]*)")
_CONGESTION: Final = {"cubic": "cubic", "bbr": "bbr", "newreno": "new_reno"}

MAX_LINK_LENGTH = 32768
MAX_SOCKS_FIELD_BYTES = 255
WIREGUARD_PORT = 51820

_NOT_YET: Final = (
    *("hysteria", "anytls", "ssr", "ssh"),
    *("socks4", "socks4a", "naive+https", "juicity", "trojan-go"),
)
_VMESS_CIPHERS: Final = ("auto", "aes-128-gcm", "chacha20-poly1305", "none", "zero")


def parse_hysteria2(body: str) -> Hysteria2:
    authority, options = split_link(body)
    user, _, endpoint = authority.rpartition("@")
    listed = _PORT_LIST.fullmatch(unescape(endpoint.partition("/")[0]))
    _, host, port = split_authority(listed[1] if listed else endpoint, default_port=443)
    ranges = _port_ranges(f"{listed[2] if listed else ''},{options.get('mport', 'ports')}")
    if ranges:
        port = ranges[0][0]
    obfs = options.get("obfs").lower()
    obfs_password = options.get("obfspassword", "obfsparam")
    if obfs == "none" or not (obfs or obfs_password):
        obfs = obfs_password = ""
    elif obfs not in ("", "salamander", "gecko"):
        raise LinkError("obfs must be salamander or gecko")
    elif not obfs_password:
        raise LinkError("the obfs-password is missing")
    return Hysteria2(
        host=host,
        port=port,
        password=unescape(user) or options.get("auth", "password"),
        security=_quic_tls(options),
        hop_ports=() if ranges == ((port, port),) else ranges,
        obfs=obfs or ("salamander" if obfs_password else ""),
        obfs_password=obfs_password,
    )


def _port_ranges(text: str) -> tuple[tuple[int, int], ...]:
    items = re.findall(r"[^,;/\s]+", text)
    if len(items) > MAX_PORT_RANGES:
        raise LinkError(f"a link may list at most {MAX_PORT_RANGES} port ranges")
    ranges = []
    for item in items:
        first, dash, last = item.replace(":", "-").partition("-")
        low, high = sorted((parse_port(first), parse_port(last if dash else first)))
        ranges.append((low, high))
    return tuple(dict.fromkeys(ranges))


def parse_tuic(body: str) -> Tuic:
    authority, options = split_link(body)
    user, host, port = split_authority(authority, default_port=443)
    user_id, _, password = unescape(user).partition(":")
    password = password or options.get("password")
    if not password or options.get("version") not in ("", "5"):
        raise LinkError("a tuic link needs UUID:PASSWORD; only version 5 is supported")
    written = options.get("congestioncontrol", "congestioncontroller") or "cubic"
    congestion = _CONGESTION.get(re.sub("[-_]", "", written.lower()))
    if congestion is None:
        raise LinkError("congestion_control must be cubic, new_reno or bbr")
    udp_relay = options.get("udprelaymode").lower() or "native"
    if udp_relay not in ("native", "quic"):
        raise LinkError("udp_relay_mode must be native or quic")
    return Tuic(
        host=host,
        port=port,
        uuid=parse_uuid(user_id),
        password=password,
        security=_quic_tls(options),
        congestion=congestion,
        udp_relay=udp_relay,
        disable_sni=options.flag("disablesni"),
    )


def _quic_tls(options: Options) -> Tls:
    """Panels add a browser's fingerprint to every link, though no client uses one over QUIC."""
    return replace(parse_tls(options), fingerprint="")


def parse_link(text: str) -> Node:
    """Reads one share link, or raises `LinkError` saying what is wrong with it."""
    text = text.strip().removeprefix("\ufeff")
    if len(text) > MAX_LINK_LENGTH:
        raise LinkError(f"a link may be at most {MAX_LINK_LENGTH} characters long")
    if text.lower().startswith(interface.PREFIX):
        return interface.parse_interface(text)
    scheme, separator, body = text.partition("://")
    scheme = scheme.lower()
    if scheme in _NOT_YET and separator:
        raise LinkError(f"{scheme}:// links are not supported yet")
    if scheme == "https" and separator:
        raise LinkError("https:// proxies are not supported; such a URL goes in `subscriptions`")
    if scheme not in _PARSERS or not separator:
        raise LinkError(
            "not a share link: it must start with vless://, vmess://, trojan://, ss://,"
            " hysteria2://, tuic://, wireguard://, socks5:// or http://"
        )
    if re.search(r"\n[^\S\n]*+\w++://", body):
        raise LinkError("this is several links; give one for each node")
    if re.search("[\0\ud800-\udfff]", body):
        raise LinkError("the link is not valid text")
    return _PARSERS[scheme](body)


def _vless(body: str) -> Vless:
    user, host, port, options = _split_id_link(body)
    security, framing = parse_stream(options, "none")
    encryption = options.get("encryption") or "none"
    if encryption.lower() == "none":
        encryption = "none"
    elif not re.fullmatch(r"mlkem768x25519plus(\.[\w-]+){3,}", encryption):
        raise LinkError("vless encryption must be none or an mlkem768x25519plus key")
    flow = options.get("flow").lower()
    if flow not in ("", "none", "xtls-rprx-vision", "xtls-rprx-vision-udp443"):
        raise LinkError("the only flow that Xray has is xtls-rprx-vision")
    vision = "vision" in flow or options.get("xtls") == "2"  # the latter is Shadowrocket's
    if encryption == "none" and vision and (security is None or framing.kind != "tcp"):
        raise LinkError("xtls-rprx-vision needs tls or reality, directly over tcp")
    return Vless(
        host=host,
        port=port,
        uuid=parse_uuid(user.rpartition(":")[2]),
        vision=vision,
        encryption=encryption,
        security=security,
        framing=framing,
    )


def _vmess(body: str) -> Vmess:
    decoded = decode_base64_text(split_link(body)[0].removesuffix("/")) or ""
    if decoded.lstrip().startswith("{"):
        user, host, port, options = _split_vmess_json(decoded)
    else:
        user, host, port, options = _split_id_link(body)
    written_cipher, _, user_id = user.rpartition(":")
    cipher = (options.get("encryption", "scy") or written_cipher or "auto").lower()
    cipher = cipher.replace("-ietf", "")
    if cipher not in _VMESS_CIPHERS:
        raise LinkError(f"the vmess cipher must be one of {', '.join(_VMESS_CIPHERS)}")
    alter_id = wireguard.parse_number(options.get("aid", "alterid") or "0", "aid", 0, 65535)
    security, framing = parse_stream(options, "none")
    return Vmess(
        host=host,
        port=port,
        uuid=parse_uuid(user_id),
        cipher=cipher,
        alter_id=alter_id,
        security=security,
        framing=framing,
    )


def _split_vmess_json(text: str) -> tuple[str, str, int, Options]:
    try:
        fields = json.loads(text)
        values = {key.lower(): _json_text(value) for key, value in fields.items()}
        "".join(values.values()).encode()  # JSON can spell half a surrogate pair
    except (ValueError, RecursionError):
        raise LinkError("the vmess link does not hold valid JSON") from None
    given = Options(values)
    tls = given.get("tls").lower()
    # `type` is the header over tcp and the mode elsewhere; `security` is an old name for `scy`.
    translated = values | {
        "type": given.get("net"),
        "headertype": given.get("type"),
        "mode": given.get("mode", "type"),
        "quicsecurity": given.get("host"),
        "scy": given.get("scy", "security"),
        "security": "tls" if given.flag("tls") else "none" if tls in ("0", "false") else tls,
    }
    host, port = parse_host(given.get("add")), parse_port(given.get("port"))
    return given.get("id"), host, port, Options(translated)


def _json_text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_json_text, value))
    if isinstance(value, dict):
        return json.dumps(value)
    return "" if value is None else str(value)


def _split_id_link(body: str) -> tuple[str, str, int, Options]:
    authority, options = split_link(body)
    if "@" not in authority:
        # Shadowrocket writes `cipher:id@host:port` in base64.
        authority = decode_base64_text(authority.removesuffix("/")) or ""
        if "@" not in authority:
            raise LinkError("the link must have the form ID@HOST:PORT; was it cut short?")
    user, host, port = split_authority(authority)
    return unescape(user), host, port, options


def _trojan(body: str) -> Trojan:
    authority, options = split_link(body)
    user, host, port = split_authority(authority, default_port=443)
    if not user:
        raise LinkError("the trojan password is missing")
    if options.get("flow").lower() not in ("", "none"):
        raise LinkError("Xray no longer has a flow for trojan")
    security, framing = parse_stream(options, "tls")
    return Trojan(host=host, port=port, password=unescape(user), security=security, framing=framing)


def _socks(body: str) -> SocksProxy:
    authority = split_link(body)[0]
    if ":" not in authority and "@" not in authority:
        decoded = decode_base64_text(authority) or ""
        authority = decoded if ":" in decoded else authority
    user, host, port = split_authority(authority, default_port=1080)
    # v2rayN writes `user:password` in base64.
    packed = "" if ":" in user else decode_base64_text(user) or ""
    if ":" in packed:
        username, _, password = packed.partition(":")
    else:
        username, _, password = map(unescape, user.partition(":"))
    if max(len(username.encode()), len(password.encode())) > MAX_SOCKS_FIELD_BYTES:
        raise LinkError(f"a SOCKS5 user name or password is at most {MAX_SOCKS_FIELD_BYTES} bytes")
    return SocksProxy(host=host, port=port, username=username, password=password)


def _http(body: str) -> HttpProxy:
    authority, options = split_link(body)
    if authority.rpartition("@")[2].partition("/")[2] or any(options.values.values()):
        raise LinkError("an HTTP proxy has no path or query; such a URL goes in `subscriptions`")
    user, host, port = split_authority(authority, default_port=80)
    username, _, password = map(unescape, user.partition(":"))
    if ":" in username:
        raise LinkError("an HTTP proxy's user name cannot hold a colon")
    return HttpProxy(host=host, port=port, username=username, password=password)


def _wireguard(body: str) -> WireGuard:
    authority, options = split_link(body)
    user, host, port = split_authority(authority, default_port=WIREGUARD_PORT)
    if options.get("jc", "jmin", "h1"):
        raise LinkError("this is AmneziaWG, a different protocol that is not supported")
    private_key = unescape(user) or options.get("privatekey", "secretkey", "pk")
    public_key = options.get("publickey", "peerpublickey", "peerpk", "pubkey")
    shared = options.get("presharedkey", "psk")
    own = ",".join(map(options.get, ("address", "ip", "ipv6", "localaddress")))
    if not (addresses := wireguard.parse_addresses(own)):
        raise LinkError("the address inside the tunnel (address) is missing")
    peer = Peer(
        public_key=wireguard.parse_key(public_key, "the server's key (publickey)"),
        preshared_key=shared and wireguard.parse_key(shared, "presharedkey"),
        host=host,
        port=port,
        allowed=tuple(wireguard.parse_networks(options.get("allowedips") or "0.0.0.0/0, ::/0")),
        keepalive=wireguard.parse_keepalive(options.get("keepalive", "persistentkeepalive")),
    )
    return WireGuard(
        private_key=wireguard.parse_key(private_key, "the private key"),
        addresses=tuple(dict.fromkeys(addresses)),
        peers=(peer,),
        dns_servers=tuple(wireguard.parse_dns(options.get("dns"))),
        mtu=wireguard.parse_mtu(options.get("mtu")),
        reserved=wireguard.parse_reserved(options.get("reserved")),
    ).checked()


_PARSERS: Final[dict[str, Callable[[str], Node]]] = {
    "vless": _vless,
    "vmess": _vmess,
    "trojan": _trojan,
    "ss": parse_shadowsocks,
    "hysteria2": parse_hysteria2,
    "hy2": parse_hysteria2,
    "tuic": parse_tuic,
    "socks": _socks,
    "socks5": _socks,
    "socks5h": _socks,
    "http": _http,
    "wireguard": _wireguard,
    "wg": _wireguard,
}
