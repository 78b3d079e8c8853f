"""The QUIC sniffer. An input is datagrams, each either raw or frames that are sealed here."""

from fuzz.inputs import SEPARATOR, exact, joined
from tests.hellos import crypto_frame, handshake, quic_initial, quic_initials, quic_zero_rtt
from turnout.core import quic
from turnout.core.sniffing import INCOMPLETE, QuicSniffer
from turnout.ext.sniff import hello_name

MAX_LENGTH = 4096
WORDS = [SEPARATOR, b"\0\0\0\1", b"\x6b\x33\x43\xcf", b"\6\0", b"\2\0\0\0\0", b"\3", b"\xc0"]

# The bits of a part's first byte. Its low two are the packet number's width; the number follows.
SEALED, VERSION_2, OTHER_ID, OTHER_KEYS, PADDED, COALESCED = 4, 8, 16, 32, 64, 128
_IDS = (b"first-id", b"second")


def run(data: bytes) -> None:
    datagrams: list[bytes] = []
    for part in filter(None, data.split(SEPARATOR, 40)):
        packet = _seal(part[0], part[1:3], part[3:]) if part[0] & SEALED else part[1:]
        if part[0] & COALESCED and datagrams:
            packet = datagrams.pop() + packet
        datagrams.append(packet)
    sniffer, settled = QuicSniffer(), INCOMPLETE
    for datagram in datagrams:
        answer = sniffer.feed(datagram)
        assert answer != "" and settled in (INCOMPLETE, answer)
        settled = answer


def _seal(flags: int, number: bytes, frames: bytes) -> bytes:
    fragments = quic.crypto_fragments(frames)
    stream = quic.assemble(fragments)
    assert len(stream) <= len(frames) and len(quic.assemble(fragments[::-1])) == len(stream)
    hello_name(exact(stream))
    return quic_initial(
        frames,
        _IDS[bool(flags & OTHER_ID)],
        version=2 if flags & VERSION_2 else 1,
        number=int.from_bytes(number),
        width=1 + (flags & 3),
        keys_from=_IDS[bool(flags & OTHER_KEYS)],
        pad_to=1180 if flags & PADDED else 4,
    )


def seeds() -> list[bytes]:
    hello = handshake(b"example.test")
    whole, first, rest = (crypto_frame(a, hello[a:b]) for a, b in ((0, 99), (0, 40), (40, 99)))
    acks = b"\1\0\0\2\5\0\1\0\1\1\3\5\0\0\0\1\1\1"

    def sealed(flags: int, number: int, frames: bytes) -> bytes:
        return bytes([SEALED | flags]) + number.to_bytes(2) + frames

    return [
        sealed(0, 0, whole),
        sealed(VERSION_2 | 3, 7, acks + rest + first),
        joined(sealed(OTHER_ID | PADDED, 1, rest), sealed(1, 0, first)),
        joined(sealed(1, 250, first), sealed(COALESCED, 260, rest)),
        joined(sealed(0, 0, first), sealed(OTHER_ID | OTHER_KEYS, 1, rest)),
        joined(b"\0" + quic_zero_rtt(_IDS[0]), sealed(0, 0, whole)),
        joined(*(b"\0" + datagram for datagram in quic_initials("raw.test"))),
    ]
