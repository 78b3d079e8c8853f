"""ss:// links, in the SIP002 and the legacy form."""

import base64
import re
from typing import Final

from turnout.nodes.link_masks import checked_masks, read_masks
from turnout.nodes.link_syntax import (
    LinkError,
    Options,
    WithdrawnLink,
    decode_base64,
    decode_base64_text,
    split_authority,
    split_link,
    unescape,
)
from turnout.nodes.model import Plugin, Shadowsocks

STREAM_CIPHERS: Final = (
    *(f"aes-{bits}-{mode}" for mode in ("ctr", "cfb") for bits in (128, 192, 256)),
    *("rc4-md5", "chacha20-ietf", "xchacha20"),
)
_SS_CIPHERS: Final = (
    *("aes-128-gcm", "aes-256-gcm", "chacha20-ietf-poly1305", "xchacha20-ietf-poly1305"),
    *("aes-192-gcm", "none", *STREAM_CIPHERS),
)
_SS_ALIASES: Final = {
    "plain": "none",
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
_SS_OLD_CIPHER = re.compile(r"camellia-\d{3}-cfb|rc4|chacha20|salsa20|bf-cfb")
_PLUGIN_OPTION = re.compile(r"((?:\\.|[^;=\\])+)(?:=((?:\\.|[^;\\])*))?")
_HARMLESS_OPTIONS: Final = {"fast-open", "fastopen", "tfo", "loglevel"}


def parse_shadowsocks(body: str) -> Shadowsocks:
    authority, options = split_link(body)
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
        raise LinkError(f"no engine has {which}; they have {known}")
    try:
        masks, udp_over_tcp = checked_masks(read_masks(options), options), _udp_over_tcp(options)
    except LinkError as error:
        raise WithdrawnLink(str(error)) from None
    return Shadowsocks(
        host=host,
        port=port,
        cipher=cipher,
        password=password,
        plugin=_plugin(options),
        masks=masks,
        udp_over_tcp=udp_over_tcp,
        ignored=options.ignored(),
    )


def _udp_over_tcp(options: Options) -> int:
    version = options.get("uot", "udpovertcp").lower()
    if version not in ("", "0", "false", "true", "1", "2"):
        raise LinkError("the version of UDP over TCP (uot) must be 1 or 2")
    return {"true": 1, "1": 1, "2": 2}.get(version, 0)


def _shadowsocks_2022_keys(cipher: str, password: str) -> str:
    size = _SS_2022_KEY_SIZES[cipher]
    keys = [decode_base64(key) or b"" for key in unescape(password).split(":")]
    if any(len(key) != size for key in keys):
        raise LinkError(f"{cipher} needs a key of {size} bytes in base64")
    if len(keys) > 1 and "aes" not in cipher:
        raise LinkError(f"{cipher} takes a single key")
    return ":".join(base64.b64encode(key).decode() for key in keys)


def _plugin(options: Options) -> Plugin | None:
    """Reads only known names and options: others can name a program, a file or a listener."""
    name, _, rest = options.get("plugin").partition(";")
    name = name.strip().lower()
    if name in ("", "none"):
        return None
    given = {
        key.strip().lower(): re.sub(r"\\(.)", r"\1", value)
        for key, value in _PLUGIN_OPTION.findall(rest or options.get("pluginopts"))
    }
    if not "".join(given.values()).isprintable():
        raise LinkError("a plugin option holds a control character")
    if name in ("obfs-local", "simple-obfs", "obfs"):
        _allow_only(given, "obfs", "obfs-host", "obfs-uri")
        mode = given.get("obfs", "").lower() or "http"
        if mode not in ("http", "tls") or given.get("obfs-uri", "") not in ("", "/"):
            raise LinkError("obfs-local takes obfs=http or obfs=tls, and no obfs-uri but /")
        return Plugin(kind="obfs-local", mode=mode, host=given.get("obfs-host", ""))
    if name != "v2ray-plugin":
        raise LinkError("the only Shadowsocks plugins are obfs-local and v2ray-plugin")
    _allow_only(given, "mode", "obfs", "host", "obfs-host", "path", "tls", "mux")
    mode = (given.get("mode") or given.get("obfs") or "websocket").lower()
    if mode not in ("websocket", "quic"):
        raise LinkError("the mode of v2ray-plugin must be websocket or quic")
    return Plugin(
        kind="v2ray-plugin",
        mode=mode,
        host=given.get("host") or given.get("obfs-host", ""),
        path=given.get("path", ""),
        tls=mode == "quic" or given.get("tls", "0").lower() not in ("0", "false"),
        mux=given.get("mux", "").lower() not in ("0", "false"),
    )


def _allow_only(given: dict[str, str], *known: str) -> None:
    if given.keys() - {*known, *_HARMLESS_OPTIONS}:
        raise LinkError(f"this plugin may have only the options {', '.join(known)}")
