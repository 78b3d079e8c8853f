from random import Random

import pytest

from tests.first_bytes import DATAGRAMS, STREAMS
from turnout import parse_rule
from turnout.core.app_protocols import datagram_protocol, stream_protocols
from turnout.core.warnings import rule_warnings


@pytest.mark.parametrize(("protocol", "data"), STREAMS, ids=range(len(STREAMS)))
def test_a_stream_is_recognised_and_never_ruled_out_early(protocol, data):
    assert stream_protocols(data) == (protocol,)
    for cut in range(len(data)):
        assert protocol in stream_protocols(data[:cut]), cut


def test_datagrams_are_recognised():
    assert [datagram_protocol(data) for _, data in DATAGRAMS] == [name for name, _ in DATAGRAMS]


def test_encrypted_traffic_is_not_taken_for_a_protocol():
    random = Random(1)
    samples = [random.randbytes(random.randint(24, 200)) for _ in range(20_000)]
    assert set(map(datagram_protocol, samples)) == {None}
    assert set(map(stream_protocols, samples)) == {(None,)}


def test_spelling_and_faults():
    rule = parse_rule("PROTOCOL:tls,QUIC source-port:7, 5-6 not asn:AS64496 -> block")
    assert rule.text == "not asn:64496 source-port:5-7 protocol:quic,tls -> block"
    for text, cause in (
        ("protocol:rdp", "known: bittorrent"),
        ("protocol:udp", "without protocol:"),
        ("protocol:tls protocol:ssh", "never both"),
        ("source-port:1 source-port:2", "never both"),
        ("source-port:0", "1 to 65535"),
        ("asn:4294967296", "operator's number"),
    ):
        with pytest.raises(ValueError, match=cause):
            parse_rule(text)


def test_shadowing():
    texts = ["protocol:quic,tls", "source-port:1-99", "asn:1", "port:50", "protocol:ssh,tls"]
    texts += ["a.test protocol:tls", "source-port:50", "asn:1 udp"]
    found = rule_warnings([*map(parse_rule, texts)], "exclusive")
    assert [(each.number, each.shadowed_by) for each in found] == [(6, 1), (7, 2), (8, 3)]
