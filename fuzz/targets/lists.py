"""Every list format, and geodata. An input's first byte picks the reader.

The bodies of `.srs` and `.mrs` files are compressed here, or no mutation would get past that.
"""

import json
import zlib

import zstandard

from fuzz.inputs import TEXT_WORDS, YAML_WORDS, check_message, scratch_file, words
from fuzz.targets.cache import look_up
from turnout.lists import cache, geodata
from turnout.lists.formats import READERS
from turnout.lists.model import ListError
from turnout.lists.source import Identity, Source, compile_source

MAX_LENGTH = 2048
WORDS = [
    *words("|| @@ ^ $important $badfilter $denyallow= $dnstype= ## +. *. regexp: full: include:"),
    *words("server=/ address=/ payload: DOMAIN-SUFFIX, DOMAIN-REGEX, IP-CIDR6, ,no-resolve AND,(("),
    *words('"invert":true, "logical" "rules": "domain_regex": "process_path": ::ffff: /0 0.0.0.0'),
    *TEXT_WORDS,
    *YAML_WORDS,
]

_WAYS = (None, *READERS, "srs body", "mrs body", "geosite", "geoip", "asn")
_CATEGORIES = {"geosite": ("shop", "shop@ads"), "geoip": ("de",), "asn": ("64496",)}
_IDENTITY = Identity(1, "stamp")


def run(data: bytes) -> None:
    way, content = _WAYS[int.from_bytes(data[:1]) % len(_WAYS)], data[1:]
    if way == "srs body":
        way, content = None, b"SRS\3" + zlib.compress(content, 0)
    elif way == "mrs body":
        way, content = None, zstandard.compress(b"MRS\1" + content, 1)
    path = scratch_file("list")
    path.write_bytes(content)
    geodata._catalogue.cache_clear()  # two inputs can share a size and a time stamp
    for category in _CATEGORIES.get(way, [None]):
        try:
            loaded = compile_source(Source(str(path), way, category))
        except ListError as error:
            check_message(error)
            continue
        assert not loaded.report.skipped.count or str(loaded.report.skipped).isprintable()
        members = cache.decode(cache.encode(loaded, _IDENTITY), _IDENTITY).members
        assert members.to_bytes() == loaded.members.to_bytes()
        if len(data) % 4 == 0:  # it costs more than all the rest
            look_up(members)


_SING_BOX = [
    {"domain": ["a.test"], "domain_suffix": [".b.test"], "ip_cidr": "192.0.2.0/25"},
    {"domain_keyword": "ads", "domain_regex": "^a", "process_name": "curl", "port": 443},
    {
        "type": "logical",
        "mode": "and",
        "rules": [{"domain_suffix": "d.test"}, {"domain": "ok.d.test", "invert": True}],
    },
]
_TEXTS = {
    "plain": "# note\nexample.test\n*.b.test\n10.0.0.0/8\n10.0.0.1-10.0.0.9\n2001:db8::/32\n",
    "hosts": "127.0.0.1 localhost\n0.0.0.0 a.test b.test # note\n::1 bücher.test\n",
    "adblock": "[Adblock Plus]\n! note\n||a.test^\n@@||ok.a.test^$important\n|b.test^\n"
    "||c*.test^\n/^ad[0-9]/\n||d.test^$badfilter\n||e.test^$denyallow=f.e.test\na.test##.ad\n",
    "dnsmasq": "server=/a.test/b.test/192.0.2.1\naddress=/c.test/#\nnftset=/d.test/4#inet#t#s\n",
    "v2fly": "domain:a.test @ads\nfull:b.test\nkeyword:ads\nregexp:^a.*$\ninclude:other\n",
    "clash": "payload:\n  - '+.a.test'\n  - \"*.b.test\"\n  - 10.0.0.0/8\n  - DOMAIN,c.test\n",
    "surge": "DOMAIN-SUFFIX,a.test\nDOMAIN-KEYWORD,ads\nIP-CIDR,10.0.0.0/8,no-resolve\n"
    "PROCESS-NAME,curl\nDOMAIN-WILDCARD,a?*.test\nOR,((DOMAIN,a.test),(DOMAIN,b.test))\n",
    "surge-domain-set": ".a.test\nb.test\n",
    "sing-box": json.dumps({"version": 3, "rules": _SING_BOX}),
}


def _trie(names: list[str], size_bytes: int) -> bytes:
    keys = {name[::-1] for name in names}
    prefixes = {key[:at] for key in keys for at in range(len(key) + 1)}
    nodes = sorted(prefixes, key=lambda node: (len(node), node))
    ends = "".join(str(int(node in keys)) for node in nodes)
    shape = "".join("0" * sum(n[:-1] == node for n in nodes[1:]) + "1" for node in nodes)
    body = b"\1"
    for bits in (ends, shape):
        packed = [int(bits[at : at + 64][::-1], 2).to_bytes(8) for at in range(0, len(bits), 64)]
        body += len(packed).to_bytes(size_bytes) + b"".join(packed)
    return body + (len(nodes) - 1).to_bytes(size_bytes) + "".join(n[-1] for n in nodes[1:]).encode()


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return bytes([number << 3, value])
    return bytes([number << 3 | 2, len(value)]) + value


def _maxmind(value: dict[str, object] | str | bytes | int) -> bytes:
    if isinstance(value, dict):
        pairs = (_maxmind(key) + _maxmind(item) for key, item in value.items())
        return bytes([0xE0 | len(value)]) + b"".join(pairs)
    if isinstance(value, str):
        return bytes([0x40 | len(value)]) + value.encode()
    return value if isinstance(value, bytes) else b"\xa2" + value.to_bytes(2)


def _database(ip_version: int) -> bytes:
    record = _maxmind({"country": {"iso_code": "DE"}, "asn": "AS64496"})
    tree = b"".join(pointer.to_bytes(3) for pointer in (18, 1, 2, 18 + len(record)))
    metadata = {
        "node_count": b"\xc1\2",
        "record_size": 24,
        "ip_version": ip_version,
        "database_type": "Test",
        "languages": b"\0\4",
        "binary_format_major_version": 2,
        "binary_format_minor_version": 0,
        "build_epoch": b"\1\2\1",
        "description": {},
    }
    records = record + _maxmind("FR")
    return tree + bytes(16) + records + b"\xab\xcd\xefMaxMind.com" + _maxmind(metadata)


def _binaries() -> list[tuple[str | None, bytes]]:
    names = b"\0\2" + _trie(["a.test", "\nb.test", "\r.c.test", "\rd.test"], 1) + b"\xff\0"
    ranges = b"\0\6\1" + (1).to_bytes(8) + b"\4\x0a\0\0\1\4\x0a\0\0\x09\3\1\3ads\xff\0"
    adguard = b"\0\x10" + _trie(["\na.test", "\rb*.test\b"], 1) + b"\xff\0"
    others = b"\0\x09\1\1\xbb\x13\x15\1\0\1\4\x0a\0\0\0\x08\x0b\1\4curl\xff\1"
    mapped = bytes(10) + b"\xff\xff\xc0\0\2"
    mrs_names = bytes(17) + _trie(["a.test", "+.a.test", "*.c.test"], 8)
    sites = b"".join(
        _field(2, _field(1, kind) + _field(2, value) + _field(3, _field(1, b"ads")))
        for kind, value in enumerate((b"track", b"^cdn", b"shop.test", b"a.test"))
    )
    network = _field(2, _field(1, b"\xc0\0\2\0") + _field(2, 24))
    return [
        ("srs body", b"\2" + names + ranges),
        ("srs body", b"\2\1\0\2" + adguard + names[:-1] + b"\1\0" + others),
        ("mrs body", mrs_names),
        ("mrs body", b"\1" + bytes(16) + b"\1" + (1).to_bytes(8) + mapped + b"\1" + mapped + b"\4"),
        ("srs", b"SRS\1" + zlib.compress(b"\1" + names)),
        ("mrs", zstandard.compress(b"MRS\1" + mrs_names)),
        ("geosite", _field(1, _field(1, b"SHOP") + sites)),
        ("geoip", _field(1, _field(1, b"DE") + network + _field(3, 1))),
        ("geoip", _database(4)),
        ("geoip", _database(6)),
        ("asn", _database(6)),
    ]


def seeds() -> list[bytes]:
    texts = [(way, text.encode()) for name, text in _TEXTS.items() for way in (name, None)]
    texts.append((None, "a.test\r\n".encode("utf-16")))
    return [bytes([_WAYS.index(way)]) + content for way, content in texts + _binaries()]
