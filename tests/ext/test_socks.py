import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnout.ext import socks

V6 = bytes(range(16))
MESSAGES = [
    (socks.parse_greeting, b"\x05\x02\x00\x02", b"\x00\x02"),
    (socks.parse_greeting, b"\x05\x00", b""),
    (socks.parse_password, b"\x01\x02al\x03p\x00w", (b"al", b"p\x00w")),
    (socks.parse_password, b"\x01\x00\x00", (b"", b"")),
    (
        socks.parse_request,
        b"\x05\x01\x00\x01\x7f\0\0\x01\xff\xfe",
        (1, (0, b"\x7f\0\0\x01", 65534)),
    ),
    (socks.parse_request, b"\x05\x03\x00\x04" + V6 + b"\x00\x50", (3, (0, V6, 80))),
    (socks.parse_request, b"\x05\x01\x00\x03\xff" + b"a" * 255 + b"\0\1", (1, (1, b"a" * 255, 1))),
    (socks.parse_request4, b"\x04\x01\x00\x50\x7f\0\0\x01me\0", (1, (0, b"\x7f\0\0\x01", 80))),
    (socks.parse_request4, b"\x04\x01\x00\x50\0\0\0\0\0", (1, (0, bytes(4), 80))),
    (socks.parse_request4, b"\x04\x01\x00\x50\0\0\0\x07\0a.test\0", (1, (1, b"a.test", 80))),
]


@pytest.mark.parametrize(("parse", "message", "fields"), MESSAGES)
def test_a_message_is_read_once_whole_and_no_further(parse, message, fields):
    assert all(parse(message[:size]) is None for size in range(len(message)))
    assert parse(message) == parse(message + b"more") == (len(message), fields)


@pytest.mark.parametrize(
    ("parse", "message"),
    [
        (socks.parse_greeting, b"G"),
        (socks.parse_password, b"\x05"),
        (socks.parse_request, b"\x04"),
        (socks.parse_request4, b"\x04\x01\x00\x50\x7f\0\0\x01" + b"u" * 256),
        (socks.parse_request4, b"\x04\x01\x00\x50\0\0\0\x01\0" + b"n" * 256),
        (socks.parse_datagram, b"\0\0\x01\x01\x7f\0\0\x01\x00\x35"),
        (socks.parse_datagram, b"\0\0\0\x01\x7f\0\0\x01\x00"),
    ],
)
def test_malformed_messages_are_refused(parse, message):
    with pytest.raises(socks.Malformed):
        parse(message)


def test_an_unknown_address_type_has_its_own_error():
    with pytest.raises(socks.BadAddressType):
        socks.parse_request(b"\x05\x01\x00\x02")


def test_a_datagram_gives_the_start_of_its_payload():
    assert socks.parse_datagram(b"\0\0\0\x03\x01a\x00\x35query") == (8, (True, b"a", 53))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([0, 1, 3, 4, 5, 255]), max_size=40).map(bytes))
def test_a_result_depends_only_on_the_bytes_it_claims(data):
    for parse in {parse for parse, _, _ in MESSAGES} | {socks.parse_datagram}:
        result = None
        with contextlib.suppress(socks.Malformed):
            result = parse(data)
        if result is not None:
            assert 0 < result[0] <= len(data)
            assert parse(data[: result[0]]) == result
