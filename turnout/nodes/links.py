"""Share links, as the usual clients and panels really write them."""

import base64
import ipaddress
import json
import re
from collections.abc import Callable
from typing import Final
from uuid import UUID, uuid5

from turnout.core.addresses import as_address
from turnout.nodes import wireguard
from turnout.nodes.link_stream import parse_stream
from turnout.nodes.link_syntax import (
    LinkError,
    Options,
    decode_base64,
    decode_base64_text,
    parse_host,
    parse_port,
    split_authority,
    split_link,
    unescape,
)
from turnout.nodes.model import HttpProxy, Node, Shadowsocks, SocksProxy, Trojan, Vless, Vmess
from turnout.nodes.wireguard import Peer, WireGuard

__all__ = ["LinkError", "parse_link"]

MAX_LINK_LENGTH = 32768
MAX_TEXT_ID_BYTES = 30
MAX_SOCKS_FIELD_BYTES = 255
WIREGUARD_PORT = 51820

_NOT_YET: Final = (
    *("hysteria", "hysteria2", "hy2", "tuic", "anytls", "ssr", "ssh"),
    *("socks4", "socks4a", "naive+https", "juicity", "trojan-go"),
)
_VMESS_CIPHERS: Final = ("auto", "aes-128-gcm", "chacha20-poly1305", "none", "zero")
_SS_CIPHERS: Final = (
    *("aes-128-gcm", "aes-256-gcm", "chacha20-ietf-poly1305", "xchacha20-ietf-poly1305"),
)
_SS_ALIASES: Final = {
    "aead_aes_128_gcm": "aes-128-gcm",
    "aead_aes_256_gcm": "aes-256-gcm",
    "aead_chacha20_poly1305": "chacha20-ietf-poly1305",
    "chacha20-poly1305": "chacha20-ietf-poly1305",
    "xchacha20-poly1305": "xchacha20-ietf-poly1305",
}
_SS_2022_KEY_SIZES: Final = {
    "2022-blake3-aes-128-gcm": 16,
    "2022-blake3-aes-256-gcm": 32,
    "2022-blake3-chacha20-poly1305": 32,
}
_SS_OLD_CIPHER = re.compile(
    r"(aes|camellia)-\d{3}-(cfb|ctr|gcm)|rc4(-md5)?|x?chacha20(-ietf)?|salsa20|bf-cfb|none|plain"
)


def parse_link(text: str) -> Node:
    """Reads one share link, or raises `LinkError` saying what is wrong with it."""
    text = text.strip().removeprefix("\ufeff")
    if len(text) > MAX_LINK_LENGTH:
        raise LinkError(f"a link may be at most {MAX_LINK_LENGTH} characters long")
    scheme, separator, body = text.partition("://")
    scheme = scheme.lower()
    if scheme in _NOT_YET and separator:
        raise LinkError(f"{scheme}:// links are not supported yet")
    if scheme == "https" and separator:
        raise LinkError("https:// proxies and subscriptions are not supported yet")
    if scheme not in _PARSERS or not separator:
        raise LinkError(
            "not a share link: it must start with vless://, vmess://, trojan://, ss://,"
            " wireguard://, socks5:// or http://"
        )
    if re.search(r"\n\s*\w+://", body):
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
    if encryption == "none":
        if vision and (security is None or framing.kind != "tcp"):
            raise LinkError("xtls-rprx-vision needs tls or reality, directly over tcp")
        if security is None:
            _refuse_cleartext("vless", host)
    return Vless(
        host=host,
        port=port,
        uuid=_uuid(user.rpartition(":")[2]),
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
    # A non-zero `aid` is accepted: such servers also take the AEAD handshake that Xray speaks.
    security, framing = parse_stream(options, "none")
    return Vmess(
        host=host, port=port, uuid=_uuid(user_id), cipher=cipher, security=security, framing=framing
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


def _uuid(text: str) -> str:
    if re.fullmatch(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}", text):
        return str(UUID(text))
    # Xray lets a short text stand for a UUID. One that starts like a UUID was cut short instead.
    if 0 < len(text.encode()) <= MAX_TEXT_ID_BYTES and not re.match("[0-9a-fA-F]{8}-", text):
        return str(uuid5(UUID(int=0), text))
    raise LinkError("the user id is not a valid UUID")


def _trojan(body: str) -> Trojan:
    authority, options = split_link(body)
    user, host, port = split_authority(authority, default_port=443)
    if not user:
        raise LinkError("the trojan password is missing")
    if options.get("flow").lower() not in ("", "none"):
        raise LinkError("Xray no longer has a flow for trojan")
    security, framing = parse_stream(options, "tls")
    if security is None:
        _refuse_cleartext("trojan", host)
    return Trojan(host=host, port=port, password=unescape(user), security=security, framing=framing)


def _refuse_cleartext(protocol: str, host: str) -> None:
    if as_address(host) and ipaddress.ip_address(host).is_global:
        raise LinkError(
            f"Xray refuses unencrypted {protocol} to a public server; it needs tls or reality"
        )


def _shadowsocks(body: str) -> Shadowsocks:
    authority, options = split_link(body)
    if options.get("plugin").lower() not in ("", "none"):
        raise LinkError("Xray has no Shadowsocks plugins")
    plain = options.get("type") in ("", "tcp", "raw") and options.get("headertype") in ("", "none")
    if not plain or options.get("security") not in ("", "none"):
        raise LinkError("Shadowsocks over another transport or TLS is not supported yet")
    if "@" in authority:
        user, host, port = split_authority(authority)
        secret = unescape(user) if ":" in unescape(user) else decode_base64_text(user) or ""
    else:
        decoded = decode_base64_text(authority.removesuffix("/")) or ""
        if "@" not in decoded:
            raise LinkError("the link must have the form CIPHER:PASSWORD@HOST:PORT")
        secret, host, port = split_authority(decoded.strip())
    cipher, _, password = secret.partition(":")
    if not password:
        raise LinkError("the Shadowsocks cipher or password is missing")
    cipher = _SS_ALIASES.get(cipher.lower(), cipher.lower())
    if cipher in _SS_2022_KEY_SIZES:
        password = _shadowsocks_2022_keys(cipher, password)
    elif cipher not in _SS_CIPHERS:
        which = f"the cipher {cipher}" if _SS_OLD_CIPHER.fullmatch(cipher) else "this cipher"
        known = ", ".join((*_SS_CIPHERS, *_SS_2022_KEY_SIZES))
        raise LinkError(f"Xray does not have {which}; it has {known}")
    return Shadowsocks(host=host, port=port, cipher=cipher, password=password)


def _shadowsocks_2022_keys(cipher: str, password: str) -> str:
    size = _SS_2022_KEY_SIZES[cipher]
    keys = [decode_base64(key) or b"" for key in unescape(password).split(":")]
    if any(len(key) != size for key in keys):
        raise LinkError(f"{cipher} needs a key of {size} bytes in base64")
    if len(keys) > 1 and "aes" not in cipher:
        raise LinkError(f"{cipher} takes a single key")
    return ":".join(base64.b64encode(key).decode() for key in keys)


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
        raise LinkError("an HTTP proxy has no path or query; subscriptions are not supported yet")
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
    "ss": _shadowsocks,
    "socks": _socks,
    "socks5": _socks,
    "socks5h": _socks,
    "http": _http,
    "wireguard": _wireguard,
    "wg": _wireguard,
}
