"""A compiled set: names, networks or owners, less its exceptions."""

import json
import socket
import struct
import zlib
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network, IPv6Network
from mmap import mmap
from typing import Self

from turnout.core.addresses import MAPPED_PREFIX, pack
from turnout.core.conditions import parse_network
from turnout.core.facts import Facts
from turnout.core.names import normalise_name
from turnout.core.regexes import compile_regex
from turnout.core.rules import NameKind, Network
from turnout.ext.radix import RadixBuilder, RadixTree
from turnout.ext.trie import FULL, SUB, SUFFIX, SuffixTrie, TrieBuilder

FORMAT_VERSION = 2
MAX_EXCEPTION_DEPTH = 8
TRIE_KINDS = {"suffix": SUFFIX, "full": FULL, "sub": SUB}

Prefix = tuple[bytes, int]  # a packed address and a prefix length

_SPELLINGS = {SUFFIX: "domain", FULL: "full", SUB: "sub"}
_MAX_COUNT = 1 << 30
_MAGIC = b"TURNSET\n"
# In this machine's byte order, as the indexes are: a foreign file fails the version check.
_HEADER = struct.Struct("=8sII")  # magic, version, checksum of the rest
_LAYER = struct.Struct("=10Q")  # the sizes of the description and the nine index buffers


class RuleSet:
    """Matches a flow when any entry does and `exceptions` does not. Never changed once built.

    Raises `ValueError` for a bad entry. With `no_resolve`, the networks do not see the address of
    a flow that was asked for by name. `literal_networks` never do.
    """

    def __init__(
        self,
        names: Iterable[tuple[NameKind, str]] = (),
        networks: Iterable[str | Network | Prefix] = (),
        owners: Iterable[str] = (),
        *,
        exceptions: "RuleSet | None" = None,
        no_resolve: bool = False,
        literal_networks: Iterable[str | Network | Prefix] = (),
    ) -> None:
        trie, tree = TrieBuilder(), RadixBuilder()
        keywords, regexes = [], []
        self.indexed_names = 0
        for kind, value in names:
            if kind in TRIE_KINDS:
                if not trie.add(value, TRIE_KINDS[kind]):
                    trie.add(normalise_name(value), TRIE_KINDS[kind])
                self.indexed_names += 1
            elif kind == "regexp":
                compile_regex(value)
                regexes.append(value)
            elif kind == "keyword" and value and value.isascii():
                keywords.append(value.lower())
            else:
                raise ValueError(f"not a name entry: {kind}:{value!r}")
        for network in networks:
            tree.add(*as_prefix(network))
        self.trie, self.tree = trie.build(), tree.build()
        literal = RadixBuilder()
        for network in literal_networks:
            literal.add(*as_prefix(network))
        self.literal_tree = literal.build()
        self.keywords = tuple(dict.fromkeys(keywords))
        self.regexes = tuple(dict.fromkeys(regexes))
        self.owners = frozenset(owners)
        self.exceptions = exceptions
        self.no_resolve = no_resolve
        if len(list(self.layers())) > MAX_EXCEPTION_DEPTH:
            raise ValueError(f"exceptions nest more than {MAX_EXCEPTION_DEPTH} deep")

    def __len__(self) -> int:
        """The number of entries, exceptions aside."""
        names = self.indexed_names + len(self.keywords) + len(self.regexes)
        return names + sum(map(len, self.trees())) + len(self.owners)

    def __bool__(self) -> bool:
        return True  # an empty set has loaded, which None has not

    def layers(self) -> Iterator["RuleSet"]:
        """This set, its exceptions, theirs, and so on."""
        yield self
        if self.exceptions is not None:
            yield from self.exceptions.layers()

    @property
    def is_only_networks(self) -> bool:
        """Whether nothing but an address can make a flow a member."""
        others = self.indexed_names or self.keywords or self.regexes or self.owners
        return bool(self.trees()) and not others

    def trees(self) -> list[RadixTree]:
        """Those of its indexes of networks that are not empty."""
        return [tree for tree in (self.tree, self.literal_tree) if len(tree)]

    def networks(self) -> Iterator[str]:
        return (_show_prefix(tree[index]) for tree in self.trees() for index in range(len(tree)))

    def entries(self, facts: Facts) -> list[str]:
        """The entries that match what is known, whatever the exceptions say."""
        found = []
        if isinstance(name := facts.name, str):
            found += [f"{_SPELLINGS[kind]}:{entry}" for kind, entry in self.trie.entries(name)]
            found += [f"keyword:{word}" for word in self.keywords if word in name]
            found += [f"regexp:{text}" for text in self.regexes if compile_regex(text).search(name)]
        if isinstance(facts.address, str) and not (self.no_resolve and facts.by_name):
            found += map(_show_prefix, self.tree.entries(pack(facts.address)))
        if isinstance(facts.address, str) and not facts.by_name:
            found += map(_show_prefix, self.literal_tree.entries(pack(facts.address)))
        if isinstance(facts.owner, frozenset):
            found += sorted(self.owners & facts.owner)
        return found

    def to_bytes(self) -> bytes:
        pieces: list[bytes | memoryview] = []
        for layer in self.layers():
            texts = [layer.keywords, layer.regexes, sorted(layer.owners)]
            description = json.dumps([layer.indexed_names, layer.no_resolve, *texts]).encode()
            sections = [memoryview(description), *layer.trie.buffers, *layer.tree.buffers]
            sections += layer.literal_tree.buffers
            pieces += [_LAYER.pack(*map(len, sections)), *sections]
        checksum = 0
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
        return b"".join([_HEADER.pack(_MAGIC, FORMAT_VERSION, checksum), *pieces])

    @classmethod
    def from_buffer(cls, buffer: bytes | bytearray | memoryview | mmap) -> Self:
        """Uses the buffer in place. Raises `ValueError` unless it is what `to_bytes` wrote."""
        view = memoryview(buffer)
        if len(view) < _HEADER.size or view[: len(_MAGIC)] != _MAGIC:
            raise ValueError("not a compiled set")
        _, version, checksum = _HEADER.unpack_from(view)
        if version != FORMAT_VERSION:
            raise ValueError(f"a compiled set of version {version}; this reads {FORMAT_VERSION}")
        try:
            if zlib.crc32(view[_HEADER.size :]) != checksum:
                raise ValueError("wrong checksum")
            return cls._read_layer(view[_HEADER.size :], 1)
        except (ValueError, TypeError, RecursionError, struct.error) as error:
            raise ValueError(f"the compiled set is damaged ({error})") from None

    @classmethod
    def _read_layer(cls, view: memoryview, depth: int) -> Self:
        sections, rest = [], view[_LAYER.size :]
        for size in _LAYER.unpack_from(view):
            if size > len(rest):
                raise ValueError("cut short")
            sections.append(rest[:size])
            rest = rest[size:]
        if depth > MAX_EXCEPTION_DEPTH:
            raise ValueError("too many exceptions")
        count, no_resolve, keywords, regexes, owners = json.loads(bytes(sections[0]))
        if not all(isinstance(text, str) for text in (*keywords, *regexes, *owners)):
            raise ValueError("an entry is not text")
        if not isinstance(count, int) or not 0 <= count < _MAX_COUNT:
            raise ValueError("not a number of names")
        exceptions = cls._read_layer(rest, depth + 1) if rest else None
        # Checked as new ones are: another release of RE2 may refuse what this one stored.
        names: list[tuple[NameKind, str]] = [("keyword", word) for word in keywords]
        names += [("regexp", pattern) for pattern in regexes]
        layer = cls(names, owners=owners, exceptions=exceptions, no_resolve=bool(no_resolve))
        layer.indexed_names = count
        layer.trie, layer.tree = SuffixTrie(*sections[1:4]), RadixTree(*sections[4:7])
        layer.literal_tree = RadixTree(*sections[7:])
        if not (layer.trie.is_whole() and all(tree.is_whole() for tree in layer.trees())):
            raise ValueError("a broken index")
        return layer


def as_prefix(network: str | Network | Prefix) -> Prefix:
    if isinstance(network, IPv4Network | IPv6Network):
        packed, length = network.network_address.packed, network.prefixlen
    elif isinstance(network, str):
        address, _, digits = network.partition("/")
        try:  # the plain spelling, ten times quicker than `ipaddress`
            packed, length = pack(address), int(digits)
        except (OSError, ValueError):
            return as_prefix(parse_network(network))
    else:
        packed, length = network
    if len(packed) not in (4, 16):
        raise ValueError(f"an address of {len(packed)} bytes")
    if length >= 96 and packed.startswith(MAPPED_PREFIX):
        return packed[12:], length - 96
    return packed, length


def _show_prefix(prefix: Prefix) -> str:
    packed, length = prefix
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    return f"{socket.inet_ntop(family, packed)}/{length}"
