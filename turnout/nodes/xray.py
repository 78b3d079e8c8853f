"""Xray's outbounds, respelled as share links so that one parser checks every node."""

import json
from collections.abc import Mapping
from typing import Any, Final

from turnout.nodes.entry import Entry, Query
from turnout.nodes.link_syntax import LinkError, field_name

_SCHEMES: Final = {
    **{same: same for same in ("vless", "vmess", "trojan", "http")},
    "shadowsocks": "ss",
    "socks": "socks5",
    "hysteria": "hysteria2",
}
_OTHER_NAMES: Final = {
    "tcp": "raw",
    "raw": "tcp",
    "websocket": "ws",
    "mkcp": "kcp",
    "xhttp": "splithttp",
}
_VERBATIM: Final = ("finalmask", "xhttpsettings", "splithttpsettings")  # passed on as JSON
_MAX_DEPTH: Final = 8


def link_from_xray(outbound: Mapping[str, Any]) -> str:
    """Refuses a chain: a caller that can honour one takes it out first."""
    entry = Entry(_folded(outbound, _MAX_DEPTH), "an outbound")
    if (protocol := entry.text("protocol").lower()) not in _SCHEMES:
        raise LinkError(f"Turnout has no '{field_name(protocol)}' nodes")
    stream = entry.section("streamsettings")
    entry.section("proxysettings").refuse({"tag": "chaining through another proxy"})
    stream.section("sockopt").refuse(
        {"dialerproxy": "chaining through another proxy", "interface": "a tie to an interface"}
    )
    entry.skip("tag", "settings")
    stream.skip("sockopt")  # how Xray itself dials, which the server cannot tell
    server = _only(entry.section("settings"), "vnext", "servers")
    user, query = _only(server, "users"), _stream(stream)
    login = [user.text("id", "password")]
    scheme = _SCHEMES[protocol]
    if protocol in ("socks", "http"):
        login = [user.text("user"), user.text("pass")]
        if query.pop("type") not in ("tcp", "raw") or query.pop("fm"):
            raise LinkError(f"a {protocol} proxy cannot have masks or another transport")
        if (protocol, query["security"]) == ("http", "tls"):
            scheme = "https"
        elif query.pop("security") != "none":
            raise LinkError(f"a {protocol} proxy cannot have this kind of TLS")
    elif protocol == "shadowsocks":
        login = [user.text("method"), user.text("password")]
        query["uot"] = user.flag("uot") and (user.text("uotversion") or "1")
    elif protocol == "hysteria":
        stream.section("hysteriasettings").skip("version")
        login = [stream.section("hysteriasettings").text("auth")]
        query |= {"type": "", "pinSHA256": query.pop("pcs")}
    else:
        cipher = user.text("security" if protocol == "vmess" else "encryption")
        query |= {"flow": user.text("flow"), "encryption": cipher}
        query["aid"] = user.text("alterid").lstrip("0")
    spelling = scheme, login, query
    return entry.link(spelling, server.text("address").strip("[]"), server.text("port"))


def _folded(value: Any, depth: int) -> Any:
    """With keys in lower case, since Xray reads them without case."""
    if depth and isinstance(value, list):
        return [_folded(item, depth - 1) for item in value]
    if not (depth and isinstance(value, Mapping)):
        return value
    pairs = ((str(key).lower(), item) for key, item in value.items())
    return {key: item if key in _VERBATIM else _folded(item, depth - 1) for key, item in pairs}


def _only(entry: Entry, *keys: str) -> Entry:
    """The one item of a list, or `entry` itself where it holds that item's fields."""
    match next(filter(None, map(entry.fields.get, keys)), None):
        case None:
            return entry
        case [only]:
            return Entry(only, keys[-1])
    raise LinkError("a node has one server and one user; give each its own outbound")


def _stream(stream: Entry) -> Query:
    kind = stream.text("network").lower() or "tcp"
    security = stream.text("security").lower() or "none"
    tls = stream.section(f"{security}settings")
    tls.refuse({"certificates": "a certificate of its own"})
    tls.skip("show")
    key = f"{kind if stream.fields.get(f'{kind}settings') else _OTHER_NAMES.get(kind)}settings"
    framing, extra = stream.section(key), None
    if kind in ("xhttp", "splithttp"):
        stream.skip(key)
        loose = {k: v for k, v in framing.fields.items() if k not in ("host", "path", "mode")}
        extra = loose.pop("extra", None) or loose
    header = framing.section("header")
    request = header.section("request") or framing
    masks = stream.fields.get("finalmask")
    stream.skip("finalmask")
    return {
        "type": kind,
        "security": security,
        "sni": tls.text("servername"),
        "alpn": tls.text("alpn"),
        "fp": tls.text("fingerprint"),
        "allowInsecure": tls.flag("allowinsecure"),
        "pcs": tls.text("pinnedpeercertsha256"),
        "vcn": tls.text("verifypeercertbyname", "verifypeercertinnames"),
        "ech": tls.text("echconfiglist"),
        "pbk": tls.text("publickey", "password"),
        "sid": tls.text("shortid"),
        "spx": tls.text("spiderx"),
        "pqv": tls.text("mldsa65verify"),
        "host": framing.text("host") or request.section("headers").text("host"),
        "path": request.text("path"),
        "seed": framing.text("seed"),
        "headerType": header.text("type"),
        "serviceName": framing.text("servicename"),
        "authority": framing.text("authority"),
        "mode": "multi" if framing.flag("multimode") else framing.text("mode"),
        "extra": json.dumps(extra) if extra else "",
        "fm": json.dumps(masks) if masks else "",
    }
