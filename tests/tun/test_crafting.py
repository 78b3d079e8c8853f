import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import ICMPv6DestUnreach, IPv6

from turnout.ext.packets import parse
from turnout.tun.crafting import datagram, port_unreachable, reset_for

FAMILIES = pytest.mark.parametrize(
    ("client", "server"), [("192.0.2.1", "198.51.100.2"), ("2001:db8::1", "2001:db8::2")]
)


def header(source, destination):
    if ":" in source:
        return IPv6(src=source, dst=destination)
    return IP(src=source, dst=destination, id=0)


@FAMILIES
@settings(deadline=None, max_examples=40)
@given(payload=st.binary(max_size=99))
def test_a_datagram_is_scapys(client, server, payload):
    expected = header(server, client) / UDP(sport=9, dport=7) / payload
    assert datagram((server, 9), (client, 7), payload) == bytes(expected)


@FAMILIES
@pytest.mark.parametrize(
    ("offending", "answer"),
    [
        ({"flags": "S", "seq": 2**32 - 1}, {"flags": "RA", "ack": 4}),
        ({"flags": "PA", "seq": 5, "ack": 77}, {"flags": "R", "seq": 77}),
    ],
)
def test_a_reset_has_the_numbers_that_its_receiver_accepts(client, server, offending, answer):
    packet = header(client, server) / TCP(sport=7, dport=9, **offending) / b"data"
    expected = header(server, client) / TCP(sport=9, dport=7, window=0, **answer)
    assert reset_for(parse(bytes(packet))) == bytes(expected)


@FAMILIES
def test_a_refusal_quotes_the_start_of_the_datagram(client, server):
    quoted = bytes(header(client, server) / UDP(sport=7, dport=9) / bytes(4000))[:512]
    error = ICMPv6DestUnreach(code=4) if ":" in client else ICMP(type=3, code=3)
    expected = header(server, client) / error / quoted
    assert port_unreachable((client, 7), (server, 9), bytes(4000)) == bytes(expected)
