from array import array
from collections.abc import Iterable
from typing import Protocol

from turnout.ext.keywords import KeywordAutomaton
from turnout.ext.radix import RadixTree
from turnout.ext.trie import SuffixTrie

ATOM: int
REGEX: int
PORT: int
TRANSPORT: int
DOUBT: int
NOT: int
ALL: int
ANY: int
PORT_BUCKETS: int
ALWAYS: int
PENDING_REGEXES: int
PRIVATE_NAME: int
BY_NAME: int
TRANSPORTS: dict[str, int]
SOURCE_PORT: int
PROTOCOL: int
PROTOCOLS: dict[str, int]

class _Compiled(Protocol):
    tries: list[tuple[SuffixTrie, int]]
    trees: list[tuple[RadixTree, int]]
    sources: RadixTree
    keywords: KeywordAutomaton
    actions: array[int]
    atom_count: int
    uses: int
    def plan(self, situation: int) -> object: ...
    def owner_atoms(self, keys: Iterable[str]) -> list[int]: ...
    def regex_atoms(self, name: str) -> list[int]: ...

class NativeClassifier:
    def __init__(self, compiled: _Compiled) -> None: ...
    def prepare(self, situation: int) -> None: ...
    def judge(self, facts: object) -> int | tuple[int, ...]: ...
