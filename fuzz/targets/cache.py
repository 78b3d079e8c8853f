"""The compiled cache. Sizes and checksums are mended, so that damage reaches the look-ups."""

import struct
import zlib

import msgspec

from fuzz.inputs import SEPARATOR, exact, joined, split
from turnout.core.classifier import Classifier
from turnout.core.facts import UNKNOWN, Facts
from turnout.core.grammar import parse_rule
from turnout.core.sets import RuleSet
from turnout.ext.radix import RadixTree
from turnout.ext.trie import SuffixTrie
from turnout.lists import cache
from turnout.lists.model import Loaded, Report, Skipped, SkippedEntry
from turnout.lists.source import Identity

MAX_LENGTH = 4096
WORDS = [SEPARATOR, b"\xff\xff\xff\xff", b"\0\0\0\x80", b"null", b"1e999", b"\\ud800", b'"",']

_IDENTITY = Identity(1, "stamp")
_ENTRY_HEADER, _SET_HEADER, _SECTIONS = 20, 16, 10
_RAW, _CHECKSUMS, _SIZES = range(3)  # how much is mended
_RULES = [parse_rule(text) for text in ("list:a -> block", "not list:a port:443", "example.test")]
_FLOWS = [
    Facts("a.b.example.test", "10.1.2.3", 443, "tcp", owner=frozenset({"app:curl"})),
    Facts("only.test", "2001:db8::1", 443, "udp", by_name=True),
    Facts("ads.sub.test", "192.0.2.255", 80, "tcp"),
    Facts(UNKNOWN, "10.1.0.0", UNKNOWN, owner=UNKNOWN),
]


def _entry(label: bytes, body: bytes) -> bytes:
    good = _GOOD[0]
    outer = good[:12] + struct.pack("=II", len(label), zlib.crc32(label))
    inner = _split_entry(good)[1][:12] + struct.pack("=I", zlib.crc32(body))
    return outer + label + inner + body


def _split_entry(entry: bytes) -> tuple[bytes, bytes]:
    end = _ENTRY_HEADER + struct.unpack_from("=I", entry, 12)[0]
    return entry[_ENTRY_HEADER:end], entry[end:]


def _body(sections: list[bytes]) -> bytes:
    layers = (sections[at : at + _SECTIONS] for at in range(0, len(sections), _SECTIONS))
    sizes = struct.Struct(f"={_SECTIONS}Q")
    return b"".join(
        sizes.pack(*map(len, layer), *[0] * (_SECTIONS - len(layer))) + b"".join(layer)
        for layer in layers
    )


def run(data: bytes) -> None:
    mending, entry = int.from_bytes(data[:1]) % 3, data[1:]
    if mending == _CHECKSUMS:
        entry = _entry(*split(entry, 2))
    elif mending == _SIZES:
        entry = _entry(_split_entry(_GOOD[0])[0], _body(entry.split(SEPARATOR)))
    try:
        members, report = cache.decode(entry, _IDENTITY)
    except (ValueError, msgspec.DecodeError):
        return
    if report.skipped.count:
        str(report.skipped)
    for layer in members.layers():  # in the file, an overread would land in the next section
        layer.trie = SuffixTrie(*map(exact, layer.trie.buffers))
        layer.tree = RadixTree(*map(exact, layer.tree.buffers))
        layer.literal_tree = RadixTree(*map(exact, layer.literal_tree.buffers))
    assert len(RuleSet.from_buffer(members.to_bytes())) == len(members)
    look_up(members)


def look_up(members: RuleSet) -> None:
    classifier = Classifier(_RULES, "exclusive", {"list:a": members})
    for facts in _FLOWS:
        assert classifier.decide(facts).candidates
        classifier.entries(1, facts)
    list(members.networks())


def _sets() -> list[RuleSet]:
    names = [("suffix", "example.test"), ("full", "only.test"), ("sub", "sub.test")]
    exceptions = RuleSet([("full", "a.b.example.test")], ["10.1.2.0/24"])
    return [
        RuleSet(names),
        RuleSet(networks=["10.0.0.0/8", "10.1.0.0/17", "2001:db8::/32"]),
        RuleSet([("keyword", "ads"), ("regexp", "^a.*t$")], owners=["app:curl"]),
        RuleSet(names[:1], exceptions=exceptions, literal_networks=["192.0.2.0/24"]),
    ]


_REPORT = Report("plain", Skipped(1, [SkippedEntry(3, "?", "not a name")]))
_GOOD = [cache.encode(Loaded(members, _REPORT), _IDENTITY) for members in _sets()]


def seeds() -> list[bytes]:
    label, compiled = _split_entry(_GOOD[0])
    found = [bytes([_RAW]) + _GOOD[0], bytes([_CHECKSUMS]) + joined(label, compiled[_SET_HEADER:])]
    for entry in _GOOD:
        body, sections = _split_entry(entry)[1][_SET_HEADER:], []
        while body:
            sizes, body = struct.unpack_from(f"={_SECTIONS}Q", body), body[8 * _SECTIONS :]
            for size in sizes:
                sections.append(body[:size])
                body = body[size:]
        found.append(bytes([_SIZES]) + joined(*sections))
    return found
