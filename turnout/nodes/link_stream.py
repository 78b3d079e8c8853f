"""The security and transport parameters that vless, vmess and trojan links have in common."""

import base64
import json
import re
from dataclasses import replace
from typing import Final

from turnout.nodes.link_masks import BARE, checked_masks, read_masks
from turnout.nodes.link_syntax import LinkError, Options, decode_base64, json_object, parse_host
from turnout.nodes.model import Framing, FramingKind, Reality, Tls

_KINDS: Final[dict[str, FramingKind]] = {
    "": "tcp",
    "none": "tcp",
    "tcp": "tcp",
    "raw": "tcp",
    "ws": "ws",
    "websocket": "ws",
    "grpc": "grpc",
    "gun": "grpc",
    "xhttp": "xhttp",
    "splithttp": "xhttp",
    "httpupgrade": "httpupgrade",
    "h2": "h2",
    "http": "h2",
    "quic": "quic",
    "kcp": "kcp",
    "mkcp": "kcp",
}
_FINGERPRINTS: Final = (
    *("chrome", "firefox", "safari", "ios", "android", "edge", "360", "qq"),
    *("random", "randomized", "randomizednoalpn", "unsafe"),
)
_XHTTP_MODES: Final = ("auto", "packet-up", "stream-up", "stream-one")
XHTTP_EXTRAS: Final = (
    *("xPaddingBytes", "xPaddingObfsMode", "xPaddingKey", "xPaddingHeader", "xPaddingPlacement"),
    *("xPaddingMethod", "uplinkHTTPMethod", "uplinkDataPlacement", "uplinkDataKey"),
    *("uplinkChunkSize", "sessionPlacement", "sessionKey", "sessionIDPlacement", "sessionIDKey"),
    *("sessionIDTable", "sessionIDLength", "seqPlacement", "seqKey", "scMaxEachPostBytes"),
    *("scMinPostsIntervalMs", "scMaxBufferedPosts", "scStreamUpServerSecs", "noGRPCHeader"),
    *("noSSEHeader", "xmux", "headers", "downloadSettings"),
)
NO_SECOND_SERVER: Final = "a separate xhttp download server (downloadSettings) is not supported"
_KCP_HEADERS: Final = ("srtp", "utp", "wechat-video", "dtls", "wireguard", "dns")
_KCP_RANGES: Final = {"mtu": range(576, 1461), "tti": range(10, 101)}  # what every Xray loads
_X25519_KEY_SIZE = 32
_MLDSA65_KEY_SIZE = 1952


def parse_stream(options: Options, default_security: str) -> tuple[Tls | Reality | None, Framing]:
    security = parse_security(options, default_security)
    framing = _framing(options)
    framing = replace(framing, masks=_masks(options, framing))
    if isinstance(security, Tls) and (framing.kind, framing.mode) == ("tcp", ""):
        security = replace(security, server_name=security.server_name or _site_in_host(options))
    if options.get("packetencoding").lower() not in ("", "none", "xudp"):
        options.report("packetEncoding")
    if isinstance(security, Reality) and framing.kind not in ("tcp", "grpc", "xhttp", "h2"):
        raise LinkError(f"REALITY works over tcp, grpc, xhttp or h2, not over {framing.kind}")
    if framing.kind == "quic" and security is None:
        raise LinkError("the quic transport needs security=tls")
    return security, framing


def _site_in_host(options: Options) -> str:
    """Plain TCP sends no Host header, so `host` can only be meant for TLS."""
    try:
        return parse_host(options.get("host").partition(",")[0].strip(), "host")
    except LinkError:
        return ""


def _masks(options: Options, framing: Framing) -> str:
    given = read_masks(options)
    masks = checked_masks(given, options)
    if masks or framing.kind != "kcp" or framing.path or framing.mode:
        return masks
    # Xray scrambled every mKCP packet until it got masks. Only panels from after that write these.
    return BARE if "udp" in given or options.get("mtu", "tti") else ""


def parse_security(options: Options, default: str) -> Tls | Reality | None:
    kind = options.get("security").lower()
    # Panels write these whatever the security, and they mean nothing where it has no use for them.
    options.skip("sni", "peer", "servername", "fp", "alpn", "allowinsecure", "insecure", "spx")
    if kind not in ("", "none"):
        options.skip("tls")
    if kind == "reality" or (kind in ("", "tls") and options.get("pbk")):
        return _reality(options)
    if not kind:
        kind = "tls" if options.flag("tls") else default
    if kind == "tls":
        return parse_tls(options)
    if kind == "none":
        return None
    if kind == "xtls":
        raise LinkError("Xray no longer has security=xtls; use tls or reality with Vision")
    raise LinkError("security must be none, tls or reality")


def parse_tls(options: Options) -> Tls:
    written = options.items("pcs", "pinsha256", "hpkp")
    pins = tuple(re.sub("[:-]", "", pin).lower() for pin in written)
    if not all(re.fullmatch("[0-9a-f]{64}", pin) for pin in pins):
        raise LinkError("the certificate pin (pcs, pinSHA256) must be a SHA-256 hash in hex")
    ech = decode_base64(options.get("ech"))
    if ech is None:
        raise LinkError("ech must be the config itself in base64; looking it up is not supported")
    return Tls(
        server_name=_server_name(options),
        alpn=options.items("alpn"),
        fingerprint=_fingerprint(options),
        pinned_certificates=pins,
        verify_names=options.items("vcn"),
        ech_config=base64.b64encode(ech).decode(),
        # With a pin the flag changes nothing: the pinned certificate is accepted, and no other.
        insecure=options.flag("allowinsecure", "insecure", "skipcertverify") and not pins,
    )


def _reality(options: Options) -> Reality:
    short_id = options.get("sid").lower()
    if not re.fullmatch("([0-9a-f]{2}){0,8}", short_id):
        raise LinkError("the REALITY short id (sid) must be an even number of hex digits, up to 16")
    if options.get("spx")[:1] not in ("", "/"):
        raise LinkError("the REALITY spider path (spx) must start with /")
    fingerprint = _fingerprint(options) or "chrome"
    if fingerprint == "unsafe":
        raise LinkError("REALITY needs a browser's fingerprint (fp), such as chrome")
    mldsa = options.get("pqv")
    return Reality(
        server_name=_server_name(options),
        fingerprint=fingerprint,
        public_key=_key(options.get("pbk"), _X25519_KEY_SIZE, "public key (pbk)"),
        short_id=short_id,
        spider_path=options.get("spx"),
        mldsa_key=mldsa and _key(mldsa, _MLDSA65_KEY_SIZE, "verification key (pqv)"),
    )


def _key(text: str, size: int, what: str) -> str:
    if not text:
        raise LinkError(f"the REALITY {what} is missing")
    key = decode_base64(text)
    if key is None or len(key) != size:
        raise LinkError(f"the REALITY {what} must be {size} bytes in base64")
    return base64.urlsafe_b64encode(key).decode().rstrip("=")


def _server_name(options: Options) -> str:
    name = options.get("sni", "peer", "servername")
    return name and parse_host(name, "the TLS server name (sni)")


def _fingerprint(options: Options) -> str:
    name = options.get("fp", "fingerprint").lower()
    if name in ("", "none"):
        return ""
    if name not in _FINGERPRINTS and not re.fullmatch(r"hello\w+", name):
        raise LinkError(f"the TLS fingerprint (fp) must be one of {', '.join(_FINGERPRINTS)}")
    return name


def _framing(options: Options) -> Framing:
    name = options.get("type", "net", "obfs").lower()
    if name not in _KINDS:
        kinds = ", ".join(dict.fromkeys(_KINDS.values()))
        raise LinkError(f"the transport (type) must be one of {kinds}")
    kind, mode = _KINDS[name], options.get("mode").lower()
    host, path = options.get("host", "obfsparam"), options.get("path")
    if not (host + path + options.get("authority", "servicename")).isprintable():
        raise LinkError("the transport's host or path holds a control character")
    header = options.get("headertype").lower()
    if kind == "kcp":
        if header not in ("", "none", *_KCP_HEADERS):
            raise LinkError(f"over mKCP, headerType must be none or {', '.join(_KCP_HEADERS)}")
        return Framing(
            kind=kind,
            host=host if header == "dns" else "",
            path=options.get("seed") or path,
            mode="" if header == "none" else header,
            extra=_kcp_extra(options),
        )
    if kind == "quic":
        if {header, options.get("quicsecurity").lower()} - {"", "none"}:
            raise LinkError("no engine has the quic transport's own encryption or fake headers")
        return Framing(kind=kind)
    if kind == "tcp":
        if header not in ("", "none", "http"):
            raise LinkError("over tcp, headerType must be none or http")
        return Framing(host=host, path=path or "/", mode="http") if header == "http" else Framing()
    if kind == "grpc":
        if mode not in ("", "none", "gun", "multi"):
            raise LinkError("the gRPC mode must be gun or multi")
        return Framing(
            kind=kind,
            host=options.get("authority") or host,
            path=options.get("servicename") or path,
            mode="multi" if mode == "multi" else "",
        )
    path = path if path.startswith("/") else f"/{path}"
    if kind == "xhttp":
        if mode not in ("", "none", *_XHTTP_MODES):
            raise LinkError(f"the xhttp mode must be one of {', '.join(_XHTTP_MODES)}")
        mode = mode if mode in _XHTTP_MODES else "auto"
        return Framing(kind=kind, host=host, path=path, mode=mode, extra=_xhttp_extra(options))
    if kind != "h2" and options.get("ed").isdecimal() and "?" not in path:
        path += f"?ed={options.get('ed')}"
    return Framing(kind=kind, host=host, path=path)


def _kcp_extra(options: Options) -> str:
    extra = {}
    for key, usual in _KCP_RANGES.items():
        if re.fullmatch("[0-9]{1,4}", text := options.get(key)) and int(text) in usual:
            extra[key] = int(text)
        elif text:
            options.report(key)
    return json.dumps(extra) if extra else ""


def _xhttp_extra(options: Options) -> str:
    extra = json_object(options.get("extra"), "the xhttp settings (extra)")
    if padding := options.get("xpaddingbytes"):
        extra.setdefault("xPaddingBytes", padding)
    # It names a second server with its own socket options and key files, which nothing would
    # mark or resolve. Xray matches keys by Unicode case folding.
    for key in [key for key in extra if key.casefold() in ("downloadsettings", "extra")]:
        if extra.pop(key):
            raise LinkError(NO_SECOND_SERVER)
    return json.dumps(extra, sort_keys=True) if extra else ""
