import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, UDP, defragment, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, defragment6, fragment6

from turnout.ext.packets import parse
from turnout.tun.crafting import MAX_UNFINISHED, Reassembler, split

V4 = IP(src="192.0.2.1", dst="198.51.100.2")
V6 = IPv6(src="2001:db8::1", dst="2001:db8::2")
BODY = UDP(sport=7, dport=9) / random.Random(0).randbytes(4000)


def piece(offset, size, more, identity=1):
    header = IP(src=V4.src, dst=V4.dst, proto=253, id=identity, frag=offset, flags=int(more))
    return parse(bytes(header / bytes(size)))


def test_scapy_joins_what_is_split():
    four, six = split(bytes(V4 / BODY)), split(bytes(V6 / BODY))
    assert max(map(len, four + six)) <= 1280
    assert bytes(defragment([IP(each) for each in four])[0])[20:] == bytes(V4 / BODY)[20:]
    assert bytes(defragment6([IPv6(each) for each in six])) == bytes(V6 / BODY)


@pytest.mark.parametrize("header", [V4, V6], ids=["ipv4", "ipv6"])
def test_what_scapy_splits_is_joined_in_any_order_despite_repeats(header):
    if header is V4:
        pieces = fragment(V4 / BODY, 600)
    else:
        pieces = fragment6(V6 / IPv6ExtHdrFragment(id=5) / BODY, 600)
    for seed in range(5):
        random.Random(seed).shuffle(pieces)
        joiner = Reassembler()
        *early, whole = [joiner.add(parse(bytes(each))) for each in [pieces[0], *pieces]]
        assert not any(early) and whole.data == bytes(header / BODY)


@pytest.mark.parametrize(
    "pieces", [[(0, 16, True), (1, 16, False)], [(0, 65_000, True), (8125, 1000, False)]]
)
def test_overlapping_and_oversized_packets_are_dropped(pieces):
    joiner = Reassembler()
    assert not any(joiner.add(piece(*each)) for each in pieces)


def test_the_oldest_unfinished_packet_makes_room():
    joiner = Reassembler()
    for identity in range(MAX_UNFINISHED + 1):
        joiner.add(piece(0, 8, True, identity))
    assert joiner.add(piece(1, 8, False, 1)) and not joiner.add(piece(1, 8, False, 0))


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 3, 8, 16]), st.booleans())))
def test_junk_never_joins_into_a_size_that_no_last_piece_gave(pieces):
    joiner = Reassembler()
    sizes = {8 * offset + size for offset, size, more in pieces if not more}
    for each in pieces:
        if (packet := piece(*each)).is_fragment and (whole := joiner.add(packet)):
            assert len(whole.payload) in sizes


def test_pieces_beyond_the_last_are_not_joined_on():
    joiner = Reassembler()
    assert not any(joiner.add(piece(*each)) for each in [(2, 8, 1), (0, 8, 1), (1, 8, 0)])


def test_another_hosts_unfinished_packets_do_not_push_one_out():
    joiner = Reassembler()
    joiner.add(piece(0, 8, True))
    other = bytearray(bytes(IP(src="192.0.2.66", dst=V4.dst, proto=253, flags=1) / bytes(8)))
    for identity in range(2 * MAX_UNFINISHED):
        other[4:6] = identity.to_bytes(2)
        assert joiner.add(parse(bytes(other))) is None
    assert joiner.add(piece(1, 8, False))
