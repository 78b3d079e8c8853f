import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrFragment, IPv6ExtHdrHopByHop
from scapy.utils import checksum as reference_checksum

from turnout.ext.packets import checksum, parse

V4 = {"src": "192.0.2.1", "dst": "198.51.100.2"}
V6 = {"src": "2001:db8::1", "dst": "2001:db8::2"}
HEADERS = [
    IP(**V4),
    IP(**V4, options=[IPOption_NOP()] * 8),
    IPv6(**V6),
    IPv6(**V6) / IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt(),
]
TRANSPORTS = {6: TCP(sport=7, dport=9, flags="SA", options=[("MSS", 9)]), 17: UDP(sport=7, dport=9)}
SAMPLES = [bytes(header / each / b"data") for header in HEADERS for each in TRANSPORTS.values()]


@pytest.mark.parametrize("header", HEADERS, ids=range(len(HEADERS)))
@pytest.mark.parametrize("protocol", TRANSPORTS)
def test_fields_are_found_behind_options_and_extension_headers(header, protocol):
    data = bytes(header / TRANSPORTS[protocol] / b"data")
    packet = parse(data + b"padding")
    assert (packet.data, packet.protocol, packet.payload) == (data, protocol, b"data")
    assert packet.ends == (header.src, 7, header.dst, 9)
    assert (packet.header_size, packet.flags) == (len(header), 0x12 if protocol == 6 else 0)
    assert not any(parse(data[:size]) for size in range(len(data)))


def test_fragments_and_pings_have_no_ports():
    pieces = [*fragment(IP(**V4) / UDP() / bytes(99), 48), IPv6(**V6) / IPv6ExtHdrFragment(m=1)]
    assert {(p.is_fragment, p.source_port) for p in map(parse, map(bytes, pieces))} == {(True, 0)}
    ping = parse(bytes(IP(**V4) / ICMP()))
    assert (ping.is_fragment, ping.source_port, ping.payload) == (False, 0, bytes(ICMP()))


@pytest.mark.parametrize(
    "packet",
    [
        IP(**V4, ihl=4) / UDP(),
        IP(**V4, ihl=15) / ICMP(),
        IP(**V4, len=19) / ICMP(),
        IP(**V4, version=5) / UDP(),
        IP(**V4) / TCP(dataofs=4),
        IP(**V4) / TCP(dataofs=15),
        IPv6(**V6) / IPv6ExtHdrDestOpt(len=200) / UDP(),
        IPv6(**V6, nh=44) / b"short",
    ],
    ids=range(8),
)
def test_lengths_that_lie_are_refused(packet):
    assert parse(bytes(packet)) is None


@given(st.sampled_from(SAMPLES), st.dictionaries(st.integers(0, 79), st.integers(0, 255)))
def test_a_damaged_packet_is_refused_or_stays_within_its_bytes(sample, damage):
    data = bytes(damage.get(at, byte) for at, byte in enumerate(sample))
    if packet := parse(data):
        assert data.startswith(packet.data)
        assert 20 <= packet.header_size <= len(packet.data) - len(packet.payload)


@given(st.binary(max_size=300))
def test_the_checksum_is_scapys(data):
    assert checksum(data) == reference_checksum(data)
