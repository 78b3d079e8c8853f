"""hysteria://, hysteria2:// and tuic:// links."""

import re
from dataclasses import replace
from typing import Any, Final

from turnout.nodes.link_masks import Masks, checked_masks, read_masks
from turnout.nodes.link_stream import parse_tls
from turnout.nodes.link_syntax import (
    LinkError,
    Options,
    decode_base64_text,
    parse_port,
    parse_uuid,
    split_authority,
    split_link,
    unescape,
)
from turnout.nodes.model import Hysteria1, Hysteria2, Tls, Tuic

Ranges = tuple[tuple[int, int], ...]

GECKO_SIZES: Final = "512-1200"
# Hysteria 1 sends at a fixed rate, so a link that names none gets one that most lines can take.
DEFAULT_UP_MBPS: Final = 10
DEFAULT_DOWN_MBPS: Final = 50
MAX_PORT_RANGES: Final = 64

_PORT_LIST = re.compile(r"(\[[^\]]*\]|[^:]*):(\d+[,;-][\d,;-]*)")
_CONGESTION: Final = {"cubic": "cubic", "bbr": "bbr", "newreno": "new_reno"}
_SPEED = re.compile(r"([0-9]{1,9}) *(?:([KMGT]?)([Bb])ps)?", re.IGNORECASE | re.ASCII)
_MEGABITS: Final = {"": 1e-6, "K": 1e-3, "M": 1, "G": 1e3, "T": 1e6}
_MAX_MBPS: Final = 1_000_000


def parse_hysteria1(body: str) -> Hysteria1:
    authority, options = split_link(body)
    user, host, port, hops = _split_hopping(authority, options.get("mport", "ports"))
    if options.get("protocol").lower() not in ("", "udp"):
        raise LinkError("Hysteria's protocol must be udp; no engine has faketcp or wechat-video")
    encoded = decode_base64_text(options.get("authbase64"))
    if encoded is None:
        raise LinkError("Hysteria's auth must be text in base64")
    obfs, obfs_password = options.get("obfs"), options.get("obfsparam", "obfspassword")
    if obfs.lower() in ("xplus", "none", ""):
        if obfs.lower() == "xplus" and not obfs_password:
            raise LinkError("the obfuscation password (obfsParam) is missing")
    elif obfs_password:
        raise LinkError("obfs must be xplus")
    else:
        obfs_password = obfs  # as mihomo reads it
    return Hysteria1(
        host=host,
        port=port,
        password=(options.get("auth", "authstr") or encoded or unescape(user)).strip(),
        security=_quic_tls(options),
        up_mbps=_megabits(options.get("upmbps", "up"), "upmbps") or DEFAULT_UP_MBPS,
        down_mbps=_megabits(options.get("downmbps", "down"), "downmbps") or DEFAULT_DOWN_MBPS,
        hop_ports=hops,
        obfs_password=obfs_password,
        ignored=options.ignored(),
    )


def _megabits(text: str, what: str) -> int:
    speed = _SPEED.fullmatch(text or "0")
    if speed is None:
        raise LinkError(f"{what} must be a speed such as 50 or `50 Mbps`")
    unit = _MEGABITS[speed[2].upper()] * (8 if speed[3] == "B" else 1) if speed[3] else 1
    return int(speed[1]) and min(max(round(int(speed[1]) * unit), 1), _MAX_MBPS)


def parse_hysteria2(body: str) -> Hysteria2:
    authority, options = split_link(body)
    masks = read_masks(options)
    hops_in_masks = _take_hops(masks, options)
    listed = options.get("mport", "ports") or hops_in_masks
    user, host, port, hops = _split_hopping(authority, listed)
    obfs, obfs_password = _obfuscation(options)
    if in_masks := _take_obfuscation(masks, options):
        obfs, obfs_password = in_masks  # `obfs` says salamander even where this says gecko
    masks.pop("tcp", None)  # there is no TCP to reshape
    others = checked_masks(masks, options)
    if others and obfs:
        if "salamander" not in (mask["type"] for mask in masks["udp"]):
            raise LinkError("obfs must be among the masks (fm), which give the layers' order")
        obfs = obfs_password = ""
    return Hysteria2(
        host=host,
        port=port,
        password=unescape(user) or options.get("auth", "password"),
        security=_quic_tls(options),
        hop_ports=hops,
        obfs=obfs,
        obfs_password=obfs_password,
        masks=others,
        ignored=options.ignored(),
    )


def _obfuscation(options: Options) -> tuple[str, str]:
    obfs, password = options.get("obfs").lower(), options.get("obfspassword", "obfsparam")
    if obfs == "none" or not (obfs or password):
        return "", ""
    if obfs not in ("", "salamander", "gecko"):
        raise LinkError("obfs must be salamander or gecko")
    if not password:
        raise LinkError("the obfs-password is missing")
    return obfs or "salamander", password


def _take_obfuscation(masks: Masks, options: Options) -> tuple[str, str] | None:
    """Takes out a lone salamander mask, which either engine has."""
    match masks.get("udp"):
        case [{"type": "salamander", "settings": {"password": str(password), **rest}}] if (
            password and password == password.strip() and password.isprintable()
        ):
            del masks["udp"]
            sizes = rest.pop("packetSize", None)
            options.report(*(f"salamander.{key}" for key in rest if rest[key]))
            if sizes and sizes != GECKO_SIZES:
                options.report("salamander.packetSize")
            return "gecko" if sizes else "salamander", password
    return None


def _take_hops(masks: Masks, options: Options) -> str:
    """Takes out port hopping, which Xray has had in two places, and gives its ports."""
    found: list[Any] = []
    if isinstance(tuning := masks.get("quicParams"), dict):
        found.append(tuning.pop("udpHop", None))
    if isinstance(listed := masks.get("udp"), list):
        hops = [mask for mask in listed if isinstance(mask, dict) and mask.get("type") == "udphop"]
        masks["udp"] = [mask for mask in listed if mask not in hops]
        found += (mask.get("settings") for mask in hops)
    ports = []
    for hop in filter(None, found):
        if not isinstance(hop, dict):
            raise LinkError("port hopping in the masks (fm) must be a JSON object")
        for key, value in hop.items():
            if key in ("ports", "remotePorts"):
                ports += value if isinstance(value, list) else [value]
            elif value and key != "mode":
                options.report(f"udpHop.{key}")
    return ",".join(str(each) for each in ports if each)


def _split_hopping(authority: str, more_ports: str) -> tuple[str, str, int, Ranges]:
    """The user part, the host, the first port, and all the ports if there are several."""
    user, _, endpoint = authority.rpartition("@")
    listed = _PORT_LIST.fullmatch(unescape(endpoint.partition("/")[0]))
    _, host, port = split_authority(listed[1] if listed else endpoint, default_port=443)
    ranges = _port_ranges(f"{listed[2] if listed else ''},{more_ports}")
    if ranges:
        port = ranges[0][0]
    return user, host, port, () if ranges == ((port, port),) else ranges


def _port_ranges(text: str) -> Ranges:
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
        ignored=options.ignored(),
    )


def _quic_tls(options: Options) -> Tls:
    """Panels add a browser's fingerprint to every link, though no client uses one over QUIC."""
    options.skip("security")
    return replace(parse_tls(options), fingerprint="")
