"""What `.srs` and `.mrs` files share: a bounded cursor, and a succinct trie of reversed names."""

from array import array
from itertools import chain, compress, repeat
from operator import add

from turnout.lists.model import MAX_ENTRIES, LimitError

MAX_UNPACKED_BYTES = 64 << 20
MAX_KEY_LENGTH = 512
TRUNCATED = "the file is truncated or damaged; download it again"

_BITS = bytes.maketrans(b"01", b"\0\1")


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
