import mmap
import struct
import zlib
from contextlib import suppress
from ipaddress import ip_address, ip_network
from random import Random

import pytest

from turnout import Classifier, Facts, RuleSet, parse_rule
from turnout.ext.radix import RadixBuilder

NAMES = [("suffix", f"H{n}.example.") for n in range(3000)]


def matches(members, **facts):
    classifier = Classifier([parse_rule("geosite:a")], "exclusive", {"geosite:a": members})
    return classifier.decide(Facts(**facts)).certain.rule == 1


def test_a_set_works_from_a_mapped_file(tmp_path):
    path = tmp_path / "set"
    path.write_bytes(RuleSet(NAMES, exceptions=RuleSet([("sub", "h7.example")])).to_bytes())
    with path.open("rb") as file:
        members = RuleSet.from_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    assert len(members) == 3000
    assert matches(members, name="a.h2999.example")
    assert matches(members, name="h7.example")
    assert not matches(members, name="a.h7.example")


@pytest.mark.parametrize("size", [4, 16])
def test_every_enclosing_prefix_is_found(size):
    random = Random(size)
    keys = [bytes(random.choices(b"\x01\x80\xfe", k=size)) for _ in range(100)]
    networks = {ip_network((key, random.randint(0, 8 * size)), strict=False) for key in keys * 4}
    members = RuleSet(networks=networks)
    for address in map(ip_address, keys):
        found = members.entries(Facts(address=str(address)))
        assert sorted(map(ip_network, found)) == sorted(n for n in networks if address in n)


@pytest.mark.parametrize("size", [4, 16])
def test_the_radix_tree_agrees_with_pytricia(size):
    pytricia = pytest.importorskip("pytricia")  # Windows has none
    random, builder, oracle = Random(size), RadixBuilder(), pytricia.PyTricia(8 * size)
    keys = [bytes(random.choices(b"\x00\x01\x7f\x80\xfe\xff", k=size)) for _ in range(600)]
    for key in keys[:400]:
        length = random.randint(0, 8 * size)
        builder.add(key, length)
        oracle[str(ip_network((key, length), strict=False))] = None
    tree = builder.build()
    assert len(tree) == len(oracle)
    for key in keys:
        enclosing, prefix = [], oracle.get_key(str(ip_address(key)))
        while prefix:
            enclosing.append(ip_network(prefix))
            prefix = oracle.parent(prefix)
        assert sorted(map(ip_network, tree.entries(key))) == sorted(enclosing)


def test_damage_is_refused():
    data = RuleSet(NAMES[:5]).to_bytes()
    for damaged in (b"", data[:-1], data[:-1] + b"\xff", data[:8] + b"\x09" + data[9:]):
        with pytest.raises(ValueError, match="compiled set"):
            RuleSet.from_buffer(damaged)


@pytest.mark.parametrize("apart_from", [1, 1000])
def test_damage_behind_a_right_checksum_does_no_harm(apart_from, monkeypatch):
    monkeypatch.setattr("turnout.core.classifier.MIN_NAMES_APART", apart_from)
    monkeypatch.setattr("turnout.core.classifier.MIN_NETWORKS_APART", apart_from)
    random, used = Random(1), 0
    data = RuleSet(NAMES[:5], ["192.0.2.0/24", "2001:db8::/32"]).to_bytes()
    for _ in range(300):
        damaged = bytearray(data)
        for _ in range(8):
            damaged[random.randrange(100, len(data))] = random.randrange(256)
        struct.pack_into("=I", damaged, 12, zlib.crc32(damaged[16:]))
        with suppress(ValueError):
            matches(RuleSet.from_buffer(damaged), name="h1.example", address="192.0.2.1")
            used += 1
    assert used


@pytest.mark.parametrize("entry", [("suffix", "a b"), ("regexp", "("), ("keyword", ""), ("x", "a")])
def test_a_bad_entry_is_refused(entry):
    with pytest.raises(ValueError):
        RuleSet([entry])


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (b'"ads"', b'""   '),
        (b'"^a"', b'"(a"'),
        (b"[1, false", b"[-1,false"),
        (b"[1, false, ", b"[1e999, 0, "),
        (b"\7example", b"\x70example"),
        (b"\4\xc0\0\2\0", b"\5\xc0\0\2\0"),
    ],
)
def test_unusable_contents_are_refused_whatever_the_checksum_says(good, bad):
    names = [("suffix", "example"), ("keyword", "ads"), ("regexp", "^a")]
    data = bytearray(RuleSet(names, ["192.0.2.0/24"]).to_bytes().replace(good, bad))
    struct.pack_into("=I", data, 12, zlib.crc32(data[16:]))
    with pytest.raises(ValueError, match="damaged"):
        RuleSet.from_buffer(data)
