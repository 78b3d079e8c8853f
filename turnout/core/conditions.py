"""Reads one condition, as people type it. Every fault is a `ValueError` with its cause."""

import ntpath
import posixpath
import re
from collections.abc import Callable
from difflib import get_close_matches
from ipaddress import IPv4Network, IPv6Network, ip_network

from turnout.core.facts import APP_PROTOCOLS
from turnout.core.names import normalise_name
from turnout.core.regexes import compile_regex
from turnout.core.rules import (
    DAYS,
    AddressIn,
    DayIn,
    DeviceIs,
    InSet,
    MacIs,
    NameIs,
    NameKind,
    Network,
    OnNetwork,
    OwnerIs,
    PortIn,
    ProtocolIn,
    SourceIn,
    SourcePortIn,
    Test,
    TimeIn,
)

_URL = re.compile(r"[a-z][a-z0-9+.-]*://(?:[^/?#\\]*@)?([^/?#\\]*).*", re.I)
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*\.[^:]*|localhost):([0-9]+)", re.I)
_IPV6_LIKE = re.compile(r"\[.*|[0-9a-f]*:[0-9a-f]*:.*", re.I)
_IPV4_LIKE = re.compile(r"[0-9.]+(/.*)?")
_MAC = re.compile(r"[0-9a-f]{2}([:-])[0-9a-f]{2}(\1[0-9a-f]{2}){4}", re.I)
_DEVICE_NAME = re.compile(r"\w(?:[\w.'\u2019 -]{0,62}[\w.'\u2019-])?")
_PORT_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_TIME_RANGE = re.compile(r"([0-9]{1,2}):([0-5][0-9])[-\u2013]([0-9]{1,2}):([0-5][0-9])")
_DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_CODE = re.compile(r"[\w.!+-]+", re.ASCII)
_WINDOWS_PATH = re.compile(r"[a-z]:[\\/]|\\\\[^\\]", re.I)
_LARGEST_UID = 2**32 - 2

ANY_CASE = "(?i)"  # before a program's name or path
LIST_NAME = re.compile(r"\w[\w.-]{0,63}")


def parse_network(text: str) -> Network:
    """An address or a network. Host bits are cleared, and IPv4-mapped means IPv4."""
    address, slash, length = text.partition("/")
    if address.startswith("[") and address.endswith("]"):
        address = address[1:-1]
    if ":" in address:
        address = address.partition("%")[0]
    try:
        network = ip_network(address + slash + length, strict=False)
    except ValueError:
        raise ValueError(_network_fault(address)) from None
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def _network_fault(address: str) -> str:
    try:
        longest = ip_network(address).max_prefixlen
    except ValueError:
        if ":" in address:
            return "not a valid IPv6 address (with a port, write [2001:db8::1]:443)"
        return (
            "not a valid address: IPv4 is four numbers from 0 to 255 without leading zeros, "
            "and a network looks like 192.0.2.0/24"
        )
    return f"the prefix length must be a number from 0 to {longest}"


def parse_name(text: str, kind: NameKind = "suffix") -> NameIs:
    if url := _URL.fullmatch(text):
        text = _without_port(url[1])
    if kind != "full":
        text = re.sub(r"^[*+]?\.", "", text)
    if "*" in text:
        raise ValueError(
            "* may only start a name, as in *.example.com; use keyword: or regexp: for part of "
            "a name, a network such as 10.0.0.0/8 for addresses, and the mode for everything"
        )
    if "," in text or ";" in text:
        raise ValueError("write one rule for each name or address")
    if text.startswith("!"):
        raise ValueError("write `not` before a condition for its opposite")
    name = normalise_name(text)
    if name.rpartition(".")[2].isdigit():
        raise ValueError(
            "a name cannot end in a number; write addresses bare, as 192.0.2.7 or 192.0.2.0/24"
        )
    return NameIs(kind, name)


def parse_destination(text: str) -> list[Test]:
    """An address, network, name, `host:port` or URL. Of a URL only the host counts."""
    if url := _URL.fullmatch(text):
        return [_host(_without_port(url[1]))]
    host, slash, path = text.partition("/")
    if endpoint := _HOST_AND_PORT.fullmatch(host):
        if path.isdigit():
            raise ValueError("write the network and then the port, as 10.0.0.0/8 port:443")
        return [_host(endpoint[1])] if slash else [_host(endpoint[1]), _ports(endpoint[2])]
    if _IPV4_LIKE.fullmatch(text) or _IPV6_LIKE.fullmatch(text):
        if _MAC.fullmatch(text):
            raise ValueError("a MAC address can only be a source: put from: before it")
        return [AddressIn(parse_network(text))]
    if ":" in host:
        raise ValueError(_unknown_prefix(host.partition(":")[0]))
    if slash and (path.isdigit() or "." not in host.strip(".")):
        raise ValueError("neither a network such as 192.0.2.0/24 nor a URL")
    return [parse_name(host)]


def _without_port(authority: str) -> str:
    return re.sub(r":[0-9]*$", "", authority)


def _host(text: str) -> Test:
    if _IPV4_LIKE.fullmatch(text) or text.startswith("["):
        return AddressIn(parse_network(text))
    return parse_name(text)


def _unknown_prefix(prefix: str) -> str:
    if "." in prefix:
        return "the port must be a number; for several, write example.com port:80,443"
    known = list(PREFIXES)
    if close := get_close_matches(prefix.lower(), known, n=1):
        return f"unknown condition {prefix}: (did you mean {close[0]}:?)"
    return f"unknown condition {prefix}: (known: {', '.join(known)})"


def _ports(text: str) -> PortIn:
    ranges = []
    for item in text.split(","):
        found = _PORT_RANGE.fullmatch(item.strip())
        if not found:
            raise ValueError("ports are numbers or ranges, as in port:80,443,8000-8999")
        first, last = int(found[1]), int(found[2] or found[1])
        if first > last:
            raise ValueError("a range of ports starts with the lower one")
        if first < 1 or last > 65535:
            raise ValueError("ports run from 1 to 65535")
        ranges.append((first, last))
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return PortIn(tuple(merged))


def parse_source(text: str) -> MacIs | SourceIn:
    if _MAC.fullmatch(text):
        return MacIs(text.lower().replace("-", ":"))
    return SourceIn(parse_network(text))


def is_device_name(text: str) -> bool:
    """Whether it has the form of a name, and cannot be taken for an address or a MAC."""
    is_address = _IPV4_LIKE.fullmatch(text) or _MAC.fullmatch(text)
    return bool(_DEVICE_NAME.fullmatch(text)) and not is_address


def _source(text: str) -> Test:
    if is_device_name(text):
        return DeviceIs(text)
    try:
        return parse_source(text)
    except ValueError as error:
        raise ValueError(
            f"from: takes an address, a network or a MAC, or a device's name; {error}"
        ) from None


def _keyword(text: str) -> NameIs:
    if not re.fullmatch(r"[\w.-]{1,253}", text, re.ASCII):
        raise ValueError(
            "a keyword is plain text: ASCII letters, digits, dots, hyphens and underscores"
        )
    return NameIs("keyword", text.lower())


def _regexp(text: str) -> NameIs:
    compile_regex(text)
    return NameIs("regexp", text)


def _geosite(text: str) -> InSet:
    code, *attributes = text.lower().split("@")
    if not all(map(_CODE.fullmatch, (code, *attributes))):
        raise ValueError("expected a category, as in geosite:google or geosite:google@ads")
    return InSet("@".join((f"geosite:{code}", *sorted(set(attributes)))))


def _geoip(text: str) -> InSet:
    if text.startswith("!"):
        raise ValueError(f"write not geoip:{text[1:]}")
    if not _CODE.fullmatch(text):
        raise ValueError("expected one code, as in geoip:de")
    return InSet(f"geoip:{text.lower()}")


def _asn(text: str) -> InSet:
    found = re.fullmatch(r"(?:as)?([0-9]{1,10})", text, re.I | re.ASCII)
    if not found or not 0 < int(found[1]) < 2**32:
        raise ValueError("expected one network operator's number, as in asn:64496")
    return InSet(f"asn:{int(found[1])}")


def _protocols(text: str) -> ProtocolIn:
    names = {name.strip() for name in text.lower().split(",")}
    if names & {"tcp", "udp"}:
        raise ValueError("write tcp or udp alone, without protocol:")
    if not names.issubset(APP_PROTOCOLS):
        raise ValueError(f"unknown protocol (known: {', '.join(APP_PROTOCOLS)})")
    return ProtocolIn(tuple(name for name in APP_PROTOCOLS if name in names))


def is_windows_path(text: str) -> bool:
    return _WINDOWS_PATH.match(text) is not None


def any_case(program: str) -> str:
    """The spelling that matches the program in any case, as those of Windows do already."""
    is_blind = is_windows_path(program) or program.lower().endswith(".exe")
    return program if is_blind or not program.strip() else ANY_CASE + program


def _program(text: str) -> str:
    """A name or id, a full path, or a folder, which keeps its last separator."""
    if text.startswith(ANY_CASE):
        return any_case(_program(text.replace(ANY_CASE, "")))
    if "*" in text:
        raise ValueError("there are no wildcards; a folder such as /opt/game/ covers all below it")
    if text.startswith("~"):
        raise ValueError("~ is not expanded; write the full path, as in /home/alice/bin/tool")
    if text.startswith("/"):
        path = posixpath.normpath("/" + text.lstrip("/"))
        return path.rstrip("/") + "/" if text.endswith(("/", "/.", "/..")) else path
    if is_windows_path(text):
        path = ntpath.normpath(text)
        return path.rstrip("\\") + "\\" if text.endswith(("/", "\\")) else path
    if "/" in text or "\\" in text or text in (".", ".."):
        raise ValueError(
            "a relative path means nothing to the daemon; write the full path, or the name alone"
        )
    if not text.strip():
        raise ValueError("needs a program's name or path after the colon")
    return text.strip()


def _user(text: str) -> OwnerIs:
    if re.fullmatch(r"[-+]?[0-9]+", text):
        if not 0 <= int(text) <= _LARGEST_UID:
            raise ValueError(f"a user's number runs from 0 to {_LARGEST_UID}")
        return OwnerIs(f"user:{int(text)}")
    if not text.strip() or re.search(r"[/:,*]", text):
        raise ValueError("expected one user's name or number, as in user:alice or user:1000")
    return OwnerIs(f"user:{text.strip()}")


def _list(text: str) -> InSet:
    if not LIST_NAME.fullmatch(text):
        raise ValueError("expected the name of one of the configuration's `lists`, as in list:ads")
    return InSet(f"list:{text}")


def _times(text: str) -> TimeIn:
    ranges, midnight = set(), 24 * 60
    for item in text.split(","):
        if not (found := _TIME_RANGE.fullmatch(item.replace(" ", ""))):
            raise ValueError("expected a range on the 24-hour clock, as in time:22:00-07:00")
        start, end = (int(found[at]) * 60 + int(found[at + 1]) for at in (1, 3))
        if max(start, end) > midnight:
            raise ValueError("times run from 00:00 to 24:00")
        if start == end or (start, end) == (midnight, 0):
            raise ValueError("the range ends when it starts; for whole days, use day: alone")
        ranges.add((start % midnight, end or midnight))
    return TimeIn(tuple(sorted(ranges)))


def _days(text: str) -> DayIn:
    days: set[int] = set()
    for item in text.lower().split(","):
        ends = [end.strip() for end in re.split("[-\u2013]", item)]
        if len(ends) > 2 or not all(end in DAYS or end in _DAY_NAMES for end in ends):
            raise ValueError(f"expected days, as in day:mon-fri,sun (known: {', '.join(DAYS)})")
        first, last = DAYS.index(ends[0][:3]), DAYS.index(ends[-1][:3])
        days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    return DayIn(tuple(sorted(days)))


def _networks(text: str) -> OnNetwork:
    names = {name.strip() for name in text.split(",")}
    if {name.lower() for name in names} & {"tcp", "udp"}:
        raise ValueError("write tcp or udp alone, without network:")
    if not all(map(LIST_NAME.fullmatch, names)):
        raise ValueError("expected a name from the configuration's `networks`, as in network:home")
    return OnNetwork(tuple(sorted(names)))


PREFIXES: dict[str, Callable[[str], Test]] = {
    "domain": parse_name,
    "full": lambda text: parse_name(text, "full"),
    "sub": lambda text: parse_name(text, "sub"),
    "keyword": _keyword,
    "regexp": _regexp,
    "geosite": _geosite,
    "geoip": _geoip,
    "asn": _asn,
    "list": _list,
    "from": _source,
    "port": _ports,
    "source-port": lambda text: SourcePortIn(_ports(text).ranges),
    "protocol": _protocols,
    "app": lambda text: OwnerIs(f"app:{_program(text)}"),
    "process": lambda text: OwnerIs(f"process:{_program(text)}"),
    "user": _user,
    "time": _times,
    "day": _days,
    "network": _networks,
}
