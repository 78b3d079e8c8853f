"""Reads v2fly's `geosite.dat` and `geoip.dat`, and a MaxMind database's codes or operators.

The first two are Protocol Buffers, of which only the wire format is needed here.
Both are a list (field 1) of entries with a code (1) and items (2). A site's item is a kind (1), a
value (2) and attributes (3); an address item is the packed address (1) and a prefix length (2).
"""

import logging
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import lru_cache, partial
from ipaddress import ip_address
from typing import Any, NamedTuple

from turnout.core.names import normalise_name
from turnout.core.rules import NameKind
from turnout.core.sets import Prefix, RuleSet, as_prefix
from turnout.lists.model import (
    LimitError,
    ListError,
    Loaded,
    MissingCategory,
    ParsedList,
    Report,
    count_regex,
    range_prefixes,
)
from turnout.lists.text import MMDB_TAIL_BYTES, is_mmdb, known_file

MAX_NODES = 20_000_000

_DAMAGED = "the MaxMind database is truncated or damaged; download it again"

Field = tuple[int, int | memoryview]

_FIXED_SIZES = {1: 8, 5: 4}

MAX_FILE_BYTES = 256 << 20
MAX_CACHED_FILES = 8
MAX_CACHED_SETS = 4096  # for each file

_KINDS: dict[int, NameKind] = {0: "keyword", 1: "regexp", 2: "suffix", 3: "full"}

log = logging.getLogger(__name__)


def is_database(path: str) -> bool:
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - MMDB_TAIL_BYTES))
        return is_mmdb(file.read(MMDB_TAIL_BYTES))


def _read_database(path: str, kind: str, code: str) -> ParsedList:
    """An operator that announces no network is no error, as a missing country is."""
    indexes = _open(path, kind).indexes
    if kind not in indexes:
        indexes[kind] = _index(path, _operators if kind == "asn" else _codes)
    index = indexes[kind]
    if kind == "asn" and not index:
        raise ValueError("this MaxMind database has no AS numbers")
    if not index:
        raise MissingCategory("this MaxMind database has no countries")
    if kind != "asn" and code not in index:
        close = ", ".join(get_close_matches(code, index))
        raise MissingCategory(f"has no geoip:{code}" + (close and f" (did you mean {close}?)"))
    parsed, packed, at = ParsedList(), index.get(code, b""), 0
    while at < len(packed):
        end = at + 2 + packed[at]
        parsed.networks.append((bytes(packed[at + 2 : end]), packed[at + 1]))
        at = end
    return parsed


def _index(path: str, codes_of: Callable[[Any], tuple[str, ...]]) -> dict[str, bytearray]:
    """Each code's networks, as an address's size, a prefix length and the address.

    One walk of the database takes seconds, so it serves every category.
    """
    import maxminddb

    index: dict[str, bytearray] = {}
    codes: dict[int, tuple[str, ...]] = {}
    try:
        with maxminddb.open_database(path, maxminddb.MODE_FILE) as database:
            for (address, length), record in _networks(path, database.metadata()):
                if record not in codes:
                    codes[record] = codes_of(database.get(ip_address(address)))
                for code in codes[record]:
                    index.setdefault(code, bytearray()).extend(
                        bytes((len(address), length)) + address
                    )
    except LimitError:
        raise
    except (RuntimeError, TypeError, LookupError, ValueError):
        raise ValueError(_DAMAGED) from None
    return index


def _networks(path: str, metadata: Any) -> Iterator[tuple[Prefix, int]]:
    """Each with its record's place. The library's own walk decodes a record for every network."""
    count, record_bits = metadata.node_count, metadata.record_size
    if count > MAX_NODES:
        raise LimitError(f"over the limit of {MAX_NODES:,} nodes")
    size, mask = record_bits // 4, (1 << record_bits) - 1
    with open(path, "rb") as file:
        tree = file.read(count * size)
    if record_bits not in (24, 28, 32) or len(tree) < count * size:
        raise ValueError(_DAMAGED)
    bits = 128 if metadata.ip_version == 6 else 32
    stack, ipv4_root, steps = [(0, 0, 0)], None, 0
    while stack:
        node, depth, value = stack.pop()
        if node > count:
            address = value << bits - depth
            if bits == 32 or (depth >= 96 and address >> 32 == 0):
                yield (address.to_bytes(4), depth - bits + 32), node
            else:
                yield (address.to_bytes(16), depth), node
        elif node < count and node != ipv4_root:  # 6to4 and mapped addresses lead there again
            if (steps := steps + 1) > 4 * count or depth >= bits:
                raise ValueError(_DAMAGED)
            if depth == 96 and value == 0:
                ipv4_root = node
            pair = int.from_bytes(tree[node * size : (node + 1) * size])
            left = pair >> record_bits
            if record_bits == 28:  # its top four bits come last
                left = left >> 4 | (left & 15) << 24
            stack += (pair & mask, depth + 1, 2 * value + 1), (left, depth + 1, 2 * value)


def _codes(record: Any) -> tuple[str, ...]:
    """As MaxMind, DB-IP, IPinfo, sing-box and mihomo lay a record out."""
    if isinstance(record, dict):
        keys = ("iso_code", "country_code", "country", "registered_country")
        return next(filter(None, (_codes(record.get(key)) for key in keys)), ())
    values = record if isinstance(record, list) else [record]
    return tuple(value.lower() for value in values if isinstance(value, str))


def _operators(record: Any) -> tuple[str, ...]:
    """As MaxMind, DB-IP and IPinfo lay a record out."""
    if not isinstance(record, dict):
        return ()
    number = record.get("autonomous_system_number") or record.get("asn")
    return (str(number).lower().removeprefix("as"),) if number else ()


class Truncated(ValueError):
    """The message ends inside a field."""


def fields(message: memoryview) -> Iterator[Field]:
    """Each field's number, and its integer or bytes. Raises `ValueError` for anything else."""
    return ((number, value) for number, value, _ in located_fields(message))


def located_fields(message: memoryview) -> Iterator[tuple[int, int | memoryview, int]]:
    """As `fields`, with the offset at which each one ends."""
    at, end = 0, len(message)
    while at < end:
        key, at = _varint(message, at)
        wire_type = key & 7
        if key < 8 or wire_type not in (0, 1, 2, 5):
            raise ValueError("not a Protocol Buffers message")
        if wire_type == 0:
            number, at = _varint(message, at)
            yield key >> 3, number, at
            continue
        size, at = _varint(message, at) if wire_type == 2 else (_FIXED_SIZES[wire_type], at)
        if at + size > end:
            raise Truncated
        yield key >> 3, message[at : at + size], at + size
        at += size


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    try:
        if (value := message[at]) < 0x80:
            return value, at + 1
        value = 0
        for index in range(10):
            value |= (message[at + index] & 0x7F) << 7 * index
            if message[at + index] < 0x80:
                return value, at + index + 1
    except IndexError:
        raise Truncated from None
    raise ValueError("not a Protocol Buffers message")


class _WrongKind(ValueError):
    """The file holds addresses where names were wanted, or the reverse."""


class _Catalogue(NamedTuple):
    places: dict[str, list[tuple[int, int]]]  # each code's offsets and sizes
    sets: dict[str, RuleSet]
    indexes: dict[str, dict[str, bytearray]]  # of a MaxMind database, by kind
    is_mmdb: bool = False


def geosite_categories(path: str | os.PathLike[str]) -> list[str]:
    with _reporting(os.fspath(path), "geosite"):
        return sorted(_open(os.fspath(path)).places)


def geosite_entries(path: str | os.PathLike[str], code: str) -> list[tuple[NameKind, str]]:
    """The kinds and values in one of `geosite_categories`."""
    path = os.fspath(path)
    with _reporting(path, "geosite"):
        names = _sites(_read(path, _open(path).places[code]), code).names
        return [(kind, value) for kind, values in names.items() for value in values]


def load_geosite(path: str | os.PathLike[str], spec: str) -> RuleSet:
    """`spec` is a category, then attributes that entries must all have: `google@ads@!cn`."""
    return _load(os.fspath(path), "geosite", spec.lower())


def load_geoip(path: str | os.PathLike[str], code: str) -> RuleSet:
    return _load(os.fspath(path), "geoip", code.lower())


def category_size(path: str, kind: str, spec: str) -> int:
    """In bytes, and 0 if there is no such category."""
    with _reporting(path, kind):
        if _open(path, kind).is_mmdb:
            return os.path.getsize(path)
        return sum(size for _, size in _open(path).places.get(_code(kind, spec), ()))


def compile_category(path: str, kind: str, spec: str) -> Loaded:
    """`kind` is `geosite`, `geoip` or `asn`, and `spec` is in lower case."""
    read = _sites if kind == "geosite" else _addresses
    with _reporting(path, kind):
        if _open(path, kind).is_mmdb:
            parsed = _read_database(path, kind, spec)
            return Loaded(parsed.compile(), Report("mmdb", parsed.skipped))
        places, code = _open(path).places, _code(kind, spec)
        if code not in places:
            read(_read(path, next(iter(places.values()))), "")  # is it the wrong kind of file?
            close = ", ".join(get_close_matches(code, places))
            raise MissingCategory(f"has no {kind}:{code}" + (close and f" (did you mean {close}?)"))
        parsed = read(_read(path, places[code]), spec)
        return Loaded(parsed.compile(), Report(kind, parsed.skipped))


def _code(kind: str, spec: str) -> str:
    return spec.partition("@")[0] if kind == "geosite" else spec


def _load(path: str, kind: str, spec: str) -> RuleSet:
    with _reporting(path, kind):
        sets = _open(path, kind).sets
    if (key := f"{kind}:{spec}") not in sets:
        if len(sets) >= MAX_CACHED_SETS:
            sets.clear()
        sets[key], report = compile_category(path, kind, spec)
        if report.skipped.count:
            log.warning("%s: %s", key, report.skipped)
    return sets[key]


@contextmanager
def _reporting(path: str, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ListError(f"{path}: cannot be read: {error.strerror}") from None
    except Truncated:
        raise ListError(f"{path}: the file is truncated or damaged; download it again") from None
    except _WrongKind:
        other = "geoip" if kind == "geosite" else "geosite"
        raise ListError(f"{path}: not a {kind} file; it looks like a {other} file") from None
    except ValueError as error:
        raise ListError(f"{path}: {error}", isinstance(error, MissingCategory)) from None


def _open(path: str, kind: str = "geosite") -> _Catalogue:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise ValueError(f"larger than the limit of {MAX_FILE_BYTES >> 20} MB")
    identity = (
        status.st_dev,
        status.st_ino,
        status.st_mtime_ns,
        status.st_ctime_ns,
        status.st_size,
    )
    catalogue = _catalogue(os.path.abspath(path), identity)
    if catalogue.is_mmdb and kind == "geosite":
        raise _WrongKind
    if kind == "asn" and not catalogue.is_mmdb:
        raise ValueError("asn takes a MaxMind database (.mmdb), and this is a .dat file")
    return catalogue


@lru_cache(MAX_CACHED_FILES)
def _catalogue(path: str, _identity: tuple[int, ...]) -> _Catalogue:
    if is_database(path):
        return _Catalogue({}, {}, {}, is_mmdb=True)
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES)
    try:
        places = _places(memoryview(data))
    except ValueError as error:
        if data[:256].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise ValueError(
                "not a .dat file: it is an HTML page, probably a failed download"
            ) from None
        if what := known_file(data):
            raise ValueError(f"not a .dat file: it is {what}") from None
        if isinstance(error, Truncated) and data.startswith(b"\n"):
            raise
        raise ValueError("not a geosite or geoip file, or a truncated or damaged one") from None
    if not places:
        raise ValueError("the file is empty")
    return _Catalogue(places, {}, {})


def _places(data: memoryview) -> dict[str, list[tuple[int, int]]]:
    places: dict[str, list[tuple[int, int]]] = {}
    for number, entry, end in located_fields(data):
        if number != 1 or isinstance(entry, int):
            raise ValueError("not a list of entries")
        code = next((_text(value) for field, value in fields(entry) if field == 1), "")
        places.setdefault(code.lower(), []).append((end - len(entry), len(entry)))
    return places


def _read(path: str, places: list[tuple[int, int]]) -> list[memoryview]:
    entries = []
    with open(path, "rb") as file:
        for offset, size in places:
            file.seek(offset)
            entries.append(memoryview(file.read(size)))
            if len(entries[-1]) < size:
                raise Truncated
    return entries


def _message(value: int | memoryview) -> memoryview:
    if isinstance(value, int):
        raise _WrongKind
    return value


def _text(value: int | memoryview) -> str:
    return str(_message(value), "utf-8", "replace")


def _number(value: int | memoryview) -> int:
    if not isinstance(value, int):
        raise _WrongKind
    return value


def _items(entries: list[memoryview]) -> Iterator[memoryview]:
    return (_message(item) for entry in entries for number, item in fields(entry) if number == 2)


def _sites(entries: list[memoryview], spec: str) -> ParsedList:
    code, *wanted = spec.split("@")
    parsed = ParsedList()
    seen: set[str] = set()
    for item in _items(entries):
        kind, value, attributes = _site(item)
        seen |= attributes
        if attributes.issuperset(wanted):
            parsed.attempt(partial(_add_site, parsed, kind), value)
    parsed.check_size()
    if missing := [attribute for attribute in wanted if attribute not in seen]:
        known = ", ".join(f"@{attribute}" for attribute in sorted(seen)) or "none"
        raise MissingCategory(f"geosite:{code} has no attribute @{missing[0]} (it has {known})")
    return parsed


def _site(item: memoryview) -> tuple[int, str, set[str]]:
    kind, value, attributes = 0, "", set()
    for number, field in fields(item):
        if number == 1:
            kind = _number(field)
        elif number == 2:
            value = _text(field)
        elif number == 3:
            attributes |= {_text(key).lower() for at, key in fields(_message(field)) if at == 1}
    return kind, value, attributes


def _add_site(parsed: ParsedList, number: int, value: str) -> None:
    kind = _KINDS.get(number)
    if kind is None or not value or (kind == "keyword" and not value.isascii()):
        raise ValueError("not a name entry")
    if kind == "regexp":
        count_regex(parsed, value)
    name = normalise_name(value) if kind in ("suffix", "full") else value
    parsed.names.setdefault(kind, []).append(name)


def _addresses(entries: list[memoryview], _spec: str) -> ParsedList:
    prefixes = []
    for item in _items(entries):
        parts = dict(fields(item))
        packed, length = bytes(_message(parts.get(1, 0))), _number(parts.get(2, 0))
        if length > 8 * len(packed):
            raise ValueError(f"damaged: a network has the prefix length {length}")
        prefixes.append(as_prefix((packed, length)))
    if any(field == (3, 1) for entry in entries for field in fields(entry)):  # reverse_match
        prefixes = [*_gaps(prefixes, 4), *_gaps(prefixes, 16)]
    return ParsedList(networks=prefixes)


def _gaps(prefixes: list[Prefix], size: int) -> Iterator[Prefix]:
    """The networks of one family that none of `prefixes` touches."""
    masks = ((int.from_bytes(p), (1 << 8 * size - n) - 1) for p, n in prefixes if len(p) == size)
    taken = sorted((value & ~host_bits, value | host_bits) for value, host_bits in masks)
    free = 0
    for first, last in [*taken, (1 << 8 * size, 0)]:
        if first > free:
            yield from range_prefixes(free.to_bytes(size), (first - 1).to_bytes(size))
        free = max(free, last + 1)
