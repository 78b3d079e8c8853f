"""The TLS sniffer, on a stream and on a bare hello."""

import re
from collections.abc import Callable

from fuzz.inputs import cuts, exact
from tests.hellos import client_hello, handshake, records
from turnout.ext.sniff import hello_name, stream_name

MAX_LENGTH = 20_000
WORDS = [b"\x16\3\1", b"\x16\3\3\0\1", b"\0\0", b"\0\x15", b"example.test", b"0x7f", b"xn--"]

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")


def sniffed(sniff: Callable[[bytes], str | None], data: bytes) -> str | None:
    """Checks that a name is valid, and that an early answer is the final one."""
    whole = sniff(exact(data))
    assert not whole or (_NAME.fullmatch(whole) and len(whole) <= 253)
    for cut in cuts(data):
        assert sniff(exact(data[:cut])) in ("", whole)
    return whole


def run(data: bytes) -> None:
    if data[:1] == b"\x16":
        sniffed(stream_name, data)
    elif data[:1] == b"\1":
        bare = sniffed(hello_name, data)
        if len(data) < 2000:  # a hello means the same however it is framed
            assert stream_name(exact(records(data, 1 + len(data) % 61 + len(data) // 32))) == bare
    elif name := hello_name(exact(handshake(data))):  # few mutants keep all five lengths right
        assert _NAME.fullmatch(name) and name.encode() == data.lower().removesuffix(b".")


def seeds() -> list[bytes]:
    bare = [handshake(b"Example.test."), handshake(b".".join([b"a" * 63] * 3 + [b"b" * 61]))]
    bare += [handshake(b"10.0.0.0x1"), handshake(b"late.test", padding=16_300)]
    return [b"a.test", *bare, *map(records, bare), records(bare[0], 7), client_hello("real.test")]
