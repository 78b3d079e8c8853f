"""The native reader of CONNECT accepts nothing that the proxy's own parser would read otherwise."""

import pytest

from turnout.ext.connect import is_plain, parse_connect
from turnout.proxy.client import canonical_host
from turnout.proxy.http_messages import parse_request

FIREFOX = (
    b"CONNECT a.test:443 HTTP/1.1\r\nUser-Agent: Mozilla/5.0 (X11)\r\n"
    b"Proxy-Connection: keep-alive\r\nConnection: keep-alive\r\nHost: a.test:443\r\n\r\n"
)


@pytest.mark.parametrize("head", [FIREFOX, b"CONNECT a.test:443 HTTP/1.0\r\n\r\n"])
def test_a_plain_head_is_read_once_it_is_whole(head):
    size, request = parse_request(head + b"more")
    assert parse_connect(head + b"more") == (size, request.host.encode(), request.port)
    assert not any(parse_connect(head[:length]) for length in range(len(head)))


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        *((b":443 ", port) for port in (b":0 ", b":65536 ", b": ", b" ", b":4x ", b":443  ")),
        (b"CONNECT", b"connect"),
        (b"HTTP/1.1", b"HTTP/1.2"),
        (b"\r\nHost", b"\nHost"),
        (b"\r\nHost", b"\r\n Host"),
        (b"\r\nConnection:", b"\r\nHost:"),
        (b"\r\nConnection:", b"\r\nContent-Length:"),
        (b"X11", b"\0"),
    ],
)
def test_anything_else_is_left_alone(usual, odd):
    assert parse_connect(FIREFOX.replace(usual, odd, 1)) is None


def test_a_plain_name_is_its_own_spelling():
    plain = [b"a", b"_x.a-b.test", b"1.a", b"a" * 63 + b".b", b"a." * 126 + b"a"]
    assert all(is_plain(name) and canonical_host(name) == name.decode() for name in plain)
    odd = [b"", b".", b"a.", b".a", b"a..b", b"A.b", b"127.1", b"a.0x1", b"a b", b"a" * 64]
    assert not any(map(is_plain, [*odd, b"a" * 64 + b".b", b"a." * 126 + b"ab", "é".encode()]))
