import subprocess
import sys
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.hellos import (
    client_hello,
    crypto_frame,
    handshake,
    quic_initial,
    quic_initials,
    quic_zero_rtt,
    records,
)
from turnout.core.sniffing import (
    INCOMPLETE,
    MAX_HELLO,
    MAX_QUIC_DATAGRAMS,
    QuicSniffer,
    sniff_stream,
)

NAME = "www.example.test"
HELLO = handshake(NAME.encode(), padding=300)
HEAD, TAIL = crypto_frame(0, HELLO[:200]), crypto_frame(200, HELLO[200:])
FIRST_ID, SECOND_ID = b"first-id", b"the-second-id"
LONGEST = ".".join(["a" * 63] * 4)[:253]


def answers_to_prefixes(data):
    return list(dict.fromkeys(sniff_stream(data[:size]) for size in range(len(data) + 1)))


def feed(*datagrams):
    sniffer = QuicSniffer()
    return [sniffer.feed(datagram) for datagram in datagrams]


@pytest.mark.parametrize("record_size", [1, 2, 3, 7, 100, 16384])
def test_tls_split_at_any_byte_over_any_records(record_size):
    assert answers_to_prefixes(records(client_hello(NAME)[5:], record_size)) == [INCOMPLETE, NAME]


def test_tls_without_a_name():
    assert answers_to_prefixes(client_hello(None)) == [INCOMPLETE, None]


@pytest.mark.parametrize(
    ("raw", "name"),
    [("A.Test.", "a.test"), ("_x.1.a-b", "_x.1.a-b"), ("nas", "nas"), (LONGEST + ".", LONGEST)],
)
def test_names_are_normalised(raw, name):
    assert sniff_stream(records(handshake(raw.encode()))) == name


@pytest.mark.parametrize(
    "raw",
    [
        *("", ".", "a..b", ".a", "a..", "a b", "a\0b", "a\x1b", "é.test", "a" * 64, LONGEST + "a"),
        *("192.0.2.1", "192.0.2.1.", "0xC0000201", "2001:db8::1", "[2001:db8::1]:80", "a." * 500),
    ],
)
def test_junk_and_addresses_are_not_names(raw):
    assert sniff_stream(records(handshake(raw.encode()))) is None
    assert sniff_stream(f"GET / HTTP/1.1\r\nHost: {raw}\r\n\r\n".encode()) is None


@pytest.mark.parametrize(
    ("request_head", "name"),
    [
        (b"GET / HTTP/1.1\r\nHost: a.test\r\n", "a.test"),
        (b"\r\nM-SEARCH * HTTP/1.0\nX-Host: b.test\nhOsT:\tA.test.:8080 \n", "a.test"),
        (b"GET HTTP://u:p@A.test:80/@b HTTP/1.1\r\nHost: b.test\r\n", "a.test"),
        (b"GET http://a.test HTTP/1.1\r\n", "a.test"),
        (b"GET /http://b.test/ HTTP/1.1\r\nHost:a.test\r\n", "a.test"),
        (b"CONNECT a.test:443 HTTP/1.1\r\n", "a.test"),
        (b"POST / HTTP/1.0\r\n\r\nHost: body.test\r\n", None),
        (b"GET / HTTP/1.1\r\nHost: a.test:b\r\n", None),
        (b"PRI * HTTP/2.0\r\n", None),
    ],
)
def test_http_split_at_any_byte(request_head, name):
    assert answers_to_prefixes(request_head) == [INCOMPLETE, name]


@pytest.mark.parametrize(
    "start", [b"\0", b"SSH-2", b"EHLO a.", b"PING\r", b"\x16\1", b"\x16\3\1\0\0", b"\x13Bit", b"hi"]
)
def test_other_protocols_are_known_from_their_first_bytes(start):
    assert sniff_stream(start) is None


def test_the_search_stops_at_the_limit():
    for data in records(handshake(b"a.test", MAX_HELLO)), b"GET /" + b"a" * MAX_HELLO:
        assert sniff_stream(data[: MAX_HELLO - 1]) is INCOMPLETE
        assert sniff_stream(data[:MAX_HELLO]) is sniff_stream(data) is None


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("parts", [1, 2, 4])
def test_quic_in_any_order(version, parts):
    for order in permutations(quic_initials(NAME, version, parts)):
        assert feed(*order) == [INCOMPLETE] * (parts - 1) + [NAME]


def test_quic_frames_shuffled_repeated_and_overlapping_among_others():
    acks = b"\2\5\0\1\0\1\1" + b"\3\5\0\0\0\7\7\7"
    frames = [TAIL, b"\0\0\1", crypto_frame(150, HELLO[150:250]), acks, TAIL, b"\1", HEAD]
    assert feed(quic_initial(b"".join(frames), FIRST_ID, number=70000, width=4)) == [NAME]


@pytest.mark.parametrize("version", [1, 2])
def test_quic_coalesced_and_after_zero_rtt(version):
    early = quic_zero_rtt(FIRST_ID, version)
    head = quic_initial(HEAD, FIRST_ID, version=version, pad_to=0)
    tail = quic_initial(TAIL, FIRST_ID, version=version, number=1, pad_to=0)
    assert feed(early, tail + early + head + bytes(500)) == [INCOMPLETE, NAME]


@pytest.mark.parametrize("change", [{"keys_from": FIRST_ID}, {"token": b"from a Retry"}])
def test_quic_connection_id_changes(change):
    datagrams = quic_initial(HEAD, FIRST_ID), quic_initial(TAIL, SECOND_ID, number=1, **change)
    for order in permutations(datagrams):
        assert feed(*order) == [INCOMPLETE, NAME]


def test_quic_packet_number_outgrows_its_encoding():
    head = quic_initial(HEAD, FIRST_ID, number=255)
    assert feed(head, quic_initial(TAIL, FIRST_ID, number=256, width=1)) == [INCOMPLETE, NAME]


def test_quic_junk_ends_the_search_only_at_the_start():
    head, tail = quic_initials(NAME)
    for junk in b"", b"\x40" + bytes(50), head[:600], head[:4] + b"\7" + head[5:]:
        assert feed(junk, head, tail) == [None] * 3
        assert feed(head, junk, tail, junk) == [INCOMPLETE, INCOMPLETE, NAME, NAME]


def test_quic_gives_up_on_a_hello_that_never_completes():
    far = quic_initial(crypto_frame(2**61, b"x"), FIRST_ID)
    assert feed(*[far] * MAX_QUIC_DATAGRAMS)[-2:] == [INCOMPLETE, None]


def test_cryptography_is_not_loaded_for_other_traffic():
    code = (
        "import sys; from turnout.core.sniffing import QuicSniffer;"
        "QuicSniffer().feed(bytes(1200)); print('cryptography' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@st.composite
def damaged(draw, *originals):
    data = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(data)


def is_valid(answer):
    allowed = set("abcdefghijklmnopqrstuvwxyz0123456789-_.")
    return answer in (None, INCOMPLETE) or (set(answer) <= allowed and all(answer.split(".")))


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.binary()
    | damaged(
        records(handshake(b"a.test"), 40),
        b"GET / HTTP/1.1\r\nHost: a.test:80\r\n\r\n",
        b"GET http://a.test/ HTTP/1.1\r\n\r\n",
    )
)
def test_junk_streams_get_one_valid_answer_that_more_bytes_never_change(data):
    first, *later = answers_to_prefixes(data)
    assert first is INCOMPLETE
    assert len(later) <= 1
    assert all(map(is_valid, later))


@settings(deadline=None, derandomize=True, max_examples=200)
@given(damaged(HEAD + TAIL, b"\2\5\0\1\0\1\1" + TAIL), damaged(quic_initial(HEAD, FIRST_ID)))
def test_junk_quic_gets_a_valid_answer(frames, datagram):
    assert all(map(is_valid, feed(datagram, quic_initial(frames, FIRST_ID))))
