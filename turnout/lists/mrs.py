"""mihomo's binary rule sets: under zstd, a header and then a trie of names or address ranges."""

from functools import partial

from turnout.lists.clash import add_domain
from turnout.lists.entries import add_range
from turnout.lists.model import ParsedList
from turnout.lists.packed import TRUNCATED, Cursor, check_unpacked, pair_up
from turnout.lists.signatures import ZSTD_MAGIC

_MAGIC, _VERSION = b"MRS", 1
_DOMAIN, _IPCIDR = 0, 1
_MAPPED = bytes(10) + b"\xff\xff"
_STEP_BYTES = 256  # so few cannot unpack to more than about 8 MB


def read(data: bytes) -> ParsedList:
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
