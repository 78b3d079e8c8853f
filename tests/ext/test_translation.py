from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6

from turnout.ext.packets import parse
from turnout.ext.translation import Translation

OWN = {4: ("198.19.255.241", 4004), 6: ("fd74::1", 6006)}
CLIENT, SERVER = ("192.0.2.1", 5000), ("198.51.100.2", 80)
PORTS = st.integers(1, 65535)


def translation():
    return Translation(*(part for a, port in OWN.values() for part in (ip_address(a).packed, port)))


def segment(source, destination, flags, payload=b"", seq=1):
    header = (IPv6 if ":" in source[0] else IP)(src=source[0], dst=destination[0])
    return bytes(
        header / TCP(sport=source[1], dport=destination[1], flags=flags, seq=seq) / payload
    )


def opened(table, client=CLIENT, server=SERVER):
    """The client as the listener sees it."""
    syn = segment(client, server, "S")
    slot = table.open(parse(syn))
    return parse(table.rewrite(syn)).source, slot


@settings(deadline=None, max_examples=60)
@given(st.data(), st.sampled_from([4, 6]), st.binary(max_size=40))
def test_both_directions_come_out_as_scapy_would_build_them(data, version, payload):
    network = "192.0.0.0/8" if version == 4 else "2001:db8::/32"
    endpoints = st.tuples(st.ip_addresses(network=network).map(str), PORTS)
    client, server, table = data.draw(endpoints), data.draw(endpoints), translation()
    peer, own = opened(table, client, server), OWN[version]
    assert table.rewrite(segment(client, server, "A", payload)) == segment(peer, own, "A", payload)
    assert table.rewrite(segment(own, peer, "A", payload)) == segment(server, client, "A", payload)


def test_strangers_and_new_connections_on_old_ports_belong_to_no_session():
    table = translation()
    peer = opened(table)
    assert table.rewrite(segment((CLIENT[0], 5001), SERVER, "A")) is None
    assert table.rewrite(segment(CLIENT, SERVER, "S", seq=2)) is None
    assert table.rewrite(segment(OWN[4], ("198.19.255.254", peer[1]), "A")) is None
    assert table.rewrite(segment(OWN[6], ("fd74::2", peer[1]), "A")) is None
    with pytest.raises(ValueError, match="not a TCP packet"):
        table.open(parse(bytes(IP(src=CLIENT[0], dst=SERVER[0]) / UDP())))
    assert opened(table) != peer and table.count == 1


@pytest.mark.parametrize(
    ("ours", "theirs", "left"), [("FA", "A", 1), ("FA", "FA", 0), ("R", "A", 0)]
)
def test_a_session_ends_when_both_sides_have(ours, theirs, left):
    table = translation()
    peer = opened(table)
    table.rewrite(segment(CLIENT, SERVER, ours))
    table.rewrite(segment(OWN[4], peer, theirs))
    for _ in range(100):
        table.sweep()
    assert table.count == left


def test_a_full_table_refuses_and_a_reused_slot_has_another_address():
    table, syn = translation(), segment(CLIENT, SERVER, "S")
    address, slot = opened(table)
    others = (parse(syn[:22] + port.to_bytes(2) + syn[24:]) for port in range(100, 65536))
    assert not all(map(table.open, others))
    assert table.count == 65536 - 1024
    table.close(slot)
    new_address, new_slot = opened(table)
    assert new_slot == slot and new_address != address


@given(st.dictionaries(st.integers(0, 39), st.integers(0, 255), max_size=4), st.integers(0, 40))
@settings(deadline=None)
def test_junk_is_passed_over_or_keeps_its_size(damage, size):
    table = translation()
    opened(table)
    data = bytes(damage.get(at, b) for at, b in enumerate(segment(CLIENT, SERVER, "A")))[:size]
    assert len(table.rewrite(data) or data) == size
