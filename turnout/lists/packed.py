"""Reads binary rule sets: mihomo's `.mrs` and sing-box's `.srs`.

An `.mrs` file is a header and then names or address ranges, under zstd. An `.srs` file is `SRS`,
a version, and the rules under zlib. Both keep names reversed, in a succinct trie.
"""

import zlib
from array import array
from functools import partial
from itertools import chain, compress, repeat
from operator import add
from typing import Any

from turnout.lists import singbox
from turnout.lists.clash import add_domain
from turnout.lists.model import MAX_ENTRIES, MAX_NESTING, LimitError, ParsedList, add_range
from turnout.lists.text import ZSTD_MAGIC, is_srs

MAX_UNPACKED_BYTES = 64 << 20
MAX_KEY_LENGTH = 512
TRUNCATED = "the file is truncated or damaged; download it again"

_BITS = bytes.maketrans(b"01", b"\0\1")

_MAGIC, _VERSION = b"MRS", 1
_DOMAIN, _IPCIDR = 0, 1
_MAPPED = bytes(10) + b"\xff\xff"
_STEP_BYTES = 256  # so few cannot unpack to more than about 8 MB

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


def check_unpacked(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise LimitError(f"unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MB")


class Cursor:
    def __init__(self, data: bytes) -> None:
        self._data, self._at, self._entries = data, 0, 0

    def take(self, size: int) -> bytes:
        if self._at + size > len(self._data):
            raise ValueError(TRUNCATED)
        self._at += size
        return self._data[self._at - size : self._at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            value |= ((byte := self.number(1)) & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError(TRUNCATED)

    def entries(self, count: int) -> range:
        """Counts them against the limit before any is read."""
        self._entries += count
        if self._entries > MAX_ENTRIES:
            raise LimitError(f"over the limit of {MAX_ENTRIES:,} entries")
        return range(count)

    def trie(self, size_bytes: int | None = None) -> list[str]:
        """Its keys. Sizes are varints unless `size_bytes` is given.

        Nodes are numbered level by level. One bitmap marks those that end a key; the other has,
        for each node, a 0 for each child and then a 1.
        """
        self.take(1)  # a version, which has changed with no change of layout
        ends, shape, labels = (
            self.take(unit * (self.number(size_bytes) if size_bytes else self.varint()))
            for unit in (8, 8, 1)
        )
        count = len(self.entries(int.from_bytes(ends).bit_count()))
        if len(shape) > len(labels) // 4 + 16 or len(ends) > len(labels) // 8 + 16:
            raise ValueError(TRUNCATED)
        return _keys(_bits(ends).translate(_BITS), _bits(shape), labels.decode("latin-1"), count)


def _bits(words: bytes) -> bytes:
    """As digits, lowest first, from big-endian 64-bit words."""
    swapped = array("Q", words)
    swapped.byteswap()
    return f"{int.from_bytes(swapped.tobytes(), 'little'):b}".encode()[::-1]


def _keys(ends: bytes, shape: bytes, labels: str, count: int) -> list[str]:
    keys: list[str] = []
    level, node = [""], 0
    for _ in range(MAX_KEY_LENGTH if count else 0):
        keys += compress(level, ends[node : node + len(level)])
        *children, shape = shape.split(b"1", len(level))
        node += len(level)
        width = sum(map(len, children))
        if len(children) != len(level) or width > count or node - 1 + width > len(labels):
            raise ValueError(TRUNCATED)
        if not width:
            break
        parents = chain.from_iterable(map(repeat, level, map(len, children)))
        level = list(map(add, labels[node - 1 : node - 1 + width], parents))
    if len(keys) != count:
        raise ValueError(TRUNCATED)
    return [key if key.isascii() else _from_utf8(key) for key in keys]


def _from_utf8(key: str) -> str:
    """Names were reversed by character, not by byte."""
    return key[::-1].encode("latin-1").decode(errors="replace")[::-1]


def pair_up(exact: list[str], below: list[str]) -> tuple[list[str], list[str], list[str]]:
    """A suffix is stored as a name and what is below it. Gives suffixes, and what is left."""
    both = set(exact).intersection(below)
    return (
        [name for name in exact if name in both],
        [name for name in exact if name not in both],
        [name for name in below if name not in both],
    )


def read_mrs(data: bytes) -> ParsedList:
    if not data.startswith(ZSTD_MAGIC):
        raise ValueError("not a mihomo .mrs file")
    body = _unpack(data)
    if not body.startswith(_MAGIC):
        raise ValueError("not an .mrs file, but something compressed with zstd; unpack it first")
    cursor, parsed = Cursor(body), ParsedList()
    _, version, behaviour, _count = cursor.take(3), *cursor.take(2), cursor.number(8)
    if version != _VERSION or behaviour not in (_DOMAIN, _IPCIDR):
        raise ValueError(f"an .mrs file of unknown version {version} or behaviour {behaviour}")
    cursor.take(cursor.number(8))  # reserved
    if behaviour == _DOMAIN:
        _add_keys(parsed, cursor.trie(8))
    else:
        cursor.take(1)  # a version
        for _ in cursor.entries(cursor.number(8)):
            add_range(parsed, *(cursor.take(16).removeprefix(_MAPPED) for _ in range(2)))
    return parsed


def _unpack(data: bytes) -> bytes:
    import zstandard

    unpacker, body = zstandard.ZstdDecompressor().decompressobj(), bytearray()
    try:
        for at in range(0, len(data), _STEP_BYTES):
            body += unpacker.decompress(data[at : at + _STEP_BYTES])
            check_unpacked(len(body))
            if unpacker.eof:
                return bytes(body)
    except zstandard.ZstdError:
        pass
    raise ValueError(TRUNCATED)


def _add_keys(parsed: ParsedList, keys: list[str]) -> None:
    """Here `+.d` is only what is below `d`, which has a key of its own if it is included."""
    suffixes, exact, below = pair_up(
        [key for key in keys if not key.startswith(("+.", "."))],
        [key.partition(".")[2] for key in keys if key.startswith(("+.", "."))],
    )
    add = partial(add_domain, parsed)
    for prefix, names in (("+.", suffixes), ("", exact), (".", below)):
        for name in names:
            parsed.attempt(add, prefix + name)


def read_srs(data: bytes) -> ParsedList:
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
