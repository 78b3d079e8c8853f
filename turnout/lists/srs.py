"""sing-box's binary rule sets: `SRS`, a version, and the rules under zlib."""

import zlib
from typing import Any

from turnout.lists import singbox
from turnout.lists.model import MAX_NESTING, LimitError, ParsedList
from turnout.lists.packed import MAX_UNPACKED_BYTES, TRUNCATED, Cursor, check_unpacked, pair_up
from turnout.lists.signatures import is_srs

NEWEST_VERSION = 5

_DOMAINS, _SOURCES, _NETWORKS, _ADGUARD, _INTERFACES, _DEFAULT_INTERFACE = 2, 5, 6, 16, 21, 22
_END = 255
_STRINGS = {
    1: "network",
    3: "domain_keyword",
    4: "domain_regex",
    8: "source_port_range",
    10: "port_range",
    11: "process_name",
    12: "process_path",
    13: "package_name",
    14: "wifi_ssid",
    15: "wifi_bssid",
    17: "process_path_regex",
    23: "package_name_regex",
}
_NUMBERS = {0: ("query_type", 2), 7: ("source_port", 2), 9: ("port", 2), 18: ("network_type", 1)}
_FLAGS = {19: "network_is_expensive", 20: "network_is_constrained"}
_ANY_START, _LABEL_START, _ANY_END = "\r", "\n", "\b"  # marks within a trie's keys


def read(data: bytes) -> ParsedList:
    if not is_srs(data):
        raise ValueError("not a sing-box .srs file")
    if (version := int.from_bytes(data[3:4])) > NEWEST_VERSION:
        raise ValueError(f"an .srs file of version {version}; this reads up to {NEWEST_VERSION}")
    inflater = zlib.decompressobj()
    try:
        body = inflater.decompress(data[4:], MAX_UNPACKED_BYTES + 1)
    except zlib.error:
        raise ValueError(TRUNCATED) from None
    check_unpacked(len(body))
    if not inflater.eof:
        raise ValueError(TRUNCATED)
    return singbox.read_rules(_rules(Cursor(body), 1))


def _rules(cursor: Cursor, depth: int) -> list[dict[Any, Any]]:
    if depth > MAX_NESTING:
        raise LimitError(f"rules nest deeper than the limit of {MAX_NESTING}")
    if (count := cursor.varint()) > singbox.MAX_RULES:
        raise LimitError(f"over the limit of {singbox.MAX_RULES:,} rules")
    return [_rule(cursor, depth) for _ in cursor.entries(count)]


def _rule(cursor: Cursor, depth: int) -> dict[Any, Any]:
    rule: dict[Any, Any] = {}
    if (kind := cursor.number(1)) == 0:
        seen = set()
        while (item := cursor.number(1)) != _END:
            if item in seen:
                raise ValueError(TRUNCATED)
            seen.add(item)
            rule |= _item(cursor, item)
    elif kind == 1:
        mode = {0: "and", 1: "or"}.get(cursor.number(1))
        rule = {"type": "logical", "mode": mode, "rules": _rules(cursor, depth + 1)}
    else:
        raise ValueError(TRUNCATED)
    return rule | {"invert": bool(cursor.number(1))}


def _item(cursor: Cursor, item: int) -> dict[Any, Any]:
    if item == _DOMAINS:
        return _domains(cursor.trie())
    if item == _ADGUARD:
        return {singbox.ADGUARD: [_adguard_pattern(key) for key in cursor.trie()]}
    if item in (_NETWORKS, _SOURCES):
        cursor.take(1)  # a version
        ranges = [(_bytes(cursor), _bytes(cursor)) for _ in cursor.entries(cursor.number(8))]
        return {singbox.RANGES if item == _NETWORKS else "source_ip_cidr": ranges}
    if item in _STRINGS:
        values = (_bytes(cursor) for _ in cursor.entries(cursor.varint()))
        return {_STRINGS[item]: [value.decode(errors="replace") for value in values]}
    if item in _NUMBERS:
        name, size = _NUMBERS[item]
        return {name: [cursor.number(size) for _ in cursor.entries(cursor.varint())]}
    if item in _FLAGS:
        return {_FLAGS[item]: True}
    if item == _INTERFACES:
        for _ in cursor.entries(cursor.varint()):
            cursor.take(1)
            _pass_prefixes(cursor)
        return {"network_interface_address": True}
    if item == _DEFAULT_INTERFACE:
        _pass_prefixes(cursor)
        return {"default_interface_address": True}
    raise ValueError(f"damaged, or from a newer sing-box: a rule has a field of type {item}")


def _bytes(cursor: Cursor) -> bytes:
    return cursor.take(cursor.varint())


def _pass_prefixes(cursor: Cursor) -> None:
    for _ in cursor.entries(cursor.varint()):
        cursor.take(cursor.varint() + 1)


def _domains(keys: list[str]) -> dict[Any, Any]:
    suffixes, exact, below = pair_up(
        [key for key in keys if not key.startswith((_ANY_START, _LABEL_START))],
        [key[2:] for key in keys if key.startswith(_ANY_START + ".")],
    )
    suffixes += (key[1:] for key in keys if key.startswith(_LABEL_START))
    endings = [key[1:] for key in keys if key.startswith(_ANY_START) and key[1:2] != "."]
    suffixes += ("." + name for name in below)
    return {"domain": exact, "domain_suffix": suffixes, singbox.ENDINGS: endings}


def _adguard_pattern(key: str) -> str:
    """The rule that sing-box converted."""
    start = {_ANY_START: "*", _LABEL_START: "||"}.get(key[:1], "|" + key[:1])
    return start + (key[1:-1] if key.endswith(_ANY_END) else key[1:] + "^")
