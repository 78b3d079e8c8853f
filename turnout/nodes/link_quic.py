"""hysteria2:// and tuic:// links."""

import re
from dataclasses import replace
from typing import Final

from turnout.nodes.link_stream import parse_tls
from turnout.nodes.link_syntax import (
    LinkError,
    Options,
    parse_port,
    parse_uuid,
    split_authority,
    split_link,
    unescape,
)
from turnout.nodes.model import Hysteria2, Tls, Tuic

MAX_PORT_RANGES: Final = 64

_PORT_LIST = re.compile(r"(\[[^\]]*\]|[^:]*):(\d+[,;-][\d,;-]*)")
_CONGESTION: Final = {"cubic": "cubic", "bbr": "bbr", "newreno": "new_reno"}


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
