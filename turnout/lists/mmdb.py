"""The networks of one country in a MaxMind database."""

import os
from collections.abc import Iterator
from difflib import get_close_matches
from ipaddress import ip_address
from typing import Any

from turnout.core.sets import Prefix
from turnout.lists.model import LimitError, ParsedList
from turnout.lists.signatures import MMDB_TAIL_BYTES, is_mmdb

MAX_NODES = 20_000_000

_DAMAGED = "the MaxMind database is truncated or damaged; download it again"


def is_database(path: str) -> bool:
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - MMDB_TAIL_BYTES))
        return is_mmdb(file.read(MMDB_TAIL_BYTES))


def read_country(path: str, code: str) -> ParsedList:
    import maxminddb

    parsed = ParsedList()
    codes: dict[int, tuple[str, ...]] = {}
    try:
        with maxminddb.open_database(path, maxminddb.MODE_FILE) as database:
            for prefix, record in _networks(path, database.metadata()):
                if record not in codes:
                    codes[record] = _codes(database.get(ip_address(prefix[0])))
                if code in codes[record]:
                    parsed.networks.append(prefix)
    except LimitError:
        raise
    except (RuntimeError, TypeError, LookupError, ValueError):
        raise ValueError(_DAMAGED) from None
    if not parsed.networks:
        if not (known := set().union(*codes.values())):
            raise ValueError("this MaxMind database has no countries")
        close = ", ".join(get_close_matches(code, known))
        raise ValueError(f"has no geoip:{code}" + (close and f" (did you mean {close}?)"))
    return parsed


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
