"""Parses share links, as the usual clients and panels really write them."""

import json
import re
from collections.abc import Callable
from typing import Final

from turnout.core.addresses import WIREGUARD_PORT
from turnout.nodes import interface, wireguard
from turnout.nodes.link_proxies import parse_http, parse_https, parse_socks, parse_ssh
from turnout.nodes.link_quic import parse_hysteria1, parse_hysteria2, parse_tuic
from turnout.nodes.link_shadowsocks import parse_shadowsocks
from turnout.nodes.link_stream import NO_SECOND_SERVER, XHTTP_EXTRAS, parse_security, parse_stream
from turnout.nodes.link_syntax import (
    LinkError,
    Options,
    WithdrawnLink,
    decode_base64_text,
    json_object,
    parse_host,
    parse_port,
    parse_uuid,
    refuse_split_password,
    split_authority,
    split_link,
    unescape,
)
from turnout.nodes.link_writer import format_link
from turnout.nodes.model import (
    AnyTls,
    Node,
    Trojan,
    Vless,
    Vmess,
)
from turnout.nodes.wireguard import Peer, WireGuard

__all__ = ["LinkError", "format_link", "parse_link"]

MAX_LINK_LENGTH = 32768

_NOT_YET: Final = ("ssr", "socks4", "socks4a", "naive+https", "juicity", "trojan-go")
_VMESS_CIPHERS: Final = ("auto", "aes-128-gcm", "chacha20-poly1305", "none", "zero")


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
    if scheme not in _PARSERS or not separator:
        raise LinkError(
            "not a share link: it must start with vless://, vmess://, trojan://, ss://,"
            " hysteria2://, hysteria://, tuic://, anytls://, wireguard://, ssh://, socks5://,"
            " http:// or https://"
        )
    if re.search(r"\n[^\S\n]*+\w++://", body):
        raise LinkError("this is several links; give one for each node")
    if re.search("[\0\ud800-\udfff]", body):
        raise LinkError("the link is not valid text")
    refuse_split_password(text)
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
        ignored=options.ignored(),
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
        ignored=options.ignored(),
    )


def _split_vmess_json(text: str) -> tuple[str, str, int, Options]:
    try:
        fields = {key.lower(): value for key, value in json.loads(text).items()}
        values = {key: _json_text(value) for key, value in fields.items()}
        "".join(values.values()).encode()  # JSON can spell half a surrogate pair
    except (ValueError, RecursionError):
        raise LinkError("the vmess link does not hold valid JSON") from None
    given = Options(values.items())
    tls, network, kind = given.get("tls").lower(), given.get("net"), given.get("type")
    if kind == network:  # Xboard repeats the transport there
        kind = ""
    # `type` is the header over tcp and the mode elsewhere; `security` is an old name for `scy`.
    values |= {
        "type": network,
        "headertype": kind,
        "mode": given.get("mode") or kind,
        "quicsecurity": given.get("host") if network == "quic" else "",
        "scy": given.get("scy", "security"),
        "security": "tls" if given.flag("tls") else "none" if tls in ("0", "false") else tls,
    }
    if network in ("xhttp", "splithttp"):  # 3x-ui puts these beside the others
        extra = {key: fields[key.lower()] for key in XHTTP_EXTRAS if fields.get(key.lower())}
        if "downloadSettings" in extra:
            raise WithdrawnLink(NO_SECOND_SERVER)
        extra |= json_object(given.get("extra"), "the xhttp settings (extra)")
        values |= dict.fromkeys(map(str.lower, XHTTP_EXTRAS), "") | {"extra": json.dumps(extra)}
    options = Options(values.items())
    options.skip("v", "ps", "tls", "class", "level")
    host, port = parse_host(options.get("add")), parse_port(options.get("port"))
    return options.get("id"), host, port, options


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
    return Trojan(
        host=host,
        port=port,
        password=unescape(user),
        security=security,
        framing=framing,
        ignored=options.ignored(),
    )


def _anytls(body: str) -> AnyTls:
    authority, options = split_link(body)
    user, host, port = split_authority(authority, default_port=443)
    if not user:
        raise LinkError("the AnyTLS password is missing")
    security = parse_security(options, "tls")
    if security is None or options.get("type").lower() not in ("", "tcp", "raw", "none"):
        raise LinkError("AnyTLS needs tls or reality, directly over tcp")
    return AnyTls(
        host=host, port=port, password=unescape(user), security=security, ignored=options.ignored()
    )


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
        ignored=options.ignored(),
    ).checked()


_PARSERS: Final[dict[str, Callable[[str], Node]]] = {
    "vless": _vless,
    "vmess": _vmess,
    "trojan": _trojan,
    "ss": parse_shadowsocks,
    "hysteria2": parse_hysteria2,
    "hy2": parse_hysteria2,
    "tuic": parse_tuic,
    "hysteria": parse_hysteria1,
    "anytls": _anytls,
    "ssh": parse_ssh,
    "socks": parse_socks,
    "socks5": parse_socks,
    "socks5h": parse_socks,
    "http": parse_http,
    "https": parse_https,
    "wireguard": _wireguard,
    "wg": _wireguard,
}
