"""How each protocol that a rule can name begins."""

import struct

import dns.message

from tests.hellos import client_hello, quic_initials

HANDSHAKE = b"\x13BitTorrent protocol" + bytes(8) + b"i" * 20 + b"p" * 20
STUN = b"\0\1\0\0\x21\x12\xa4\x42" + b"t" * 12
QUERY = dns.message.make_query("a.test", "A", id=0x4100).to_wire()  # the id looks like uTP
DHT = b"d1:ad2:id20:abcdefghij0123456789e1:q4:ping1:t2:aa1:y1:qe"


def utp(kind, delay=0, extension=0):
    return struct.pack("!BBHIIIHH", kind << 4 | 1, extension, 7, 123_456, delay, 1 << 20, 1, 0)


STREAMS = [
    ("bittorrent", HANDSHAKE),
    ("tls", client_hello(None)),
    ("http", b"GET /a HTTP/1.0\r\n\r\n"),
    ("http", b"POST http://a.test/ HTTP/1.1\r\n"),
    ("http", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
    ("ssh", b"SSH-2.0-OpenSSH_9.6\r\n"),
    ("stun", STUN),
    ("stun", b"\0\x14" + STUN),
    ("dns", len(QUERY).to_bytes(2) + QUERY),
    (None, b"OPTIONS * RTSP/1.0\r\n"),
    (None, b"PING"),
    (None, b"\0\0\0\x08\x04\xd2\x16\x2f"),  # PostgreSQL
    (None, b"\x13BitTorrent protocoL"),
]
DATAGRAMS = [
    ("bittorrent", DHT),
    ("bittorrent", b"d2:ip6:abcdef1:rd2:id20:abcdefghij0123456789e1:t2:aa1:y1:re"),
    ("bittorrent", utp(4)),
    ("bittorrent", utp(2, 9, extension=1) + b"\0\4" + bytes(4)),
    ("bittorrent", utp(0, 9) + b"piece"),
    ("bittorrent", struct.pack("!QII", 0x41727101980, 0, 5)),
    ("bittorrent", struct.pack("!QII", 99, 1, 5) + bytes(range(40)) + bytes(42)),
    ("quic", quic_initials("a.test")[0]),
    ("quic", quic_initials("a.test", 2)[0]),
    ("stun", STUN),
    ("dns", QUERY),
    (None, b"\1\0\0\0" + b"abcdefgh\0\1\0\0" + bytes(132)),  # WireGuard
    (None, b"\x41\0" + bytes(range(1, 60))),  # QUIC, after its handshake
    (None, b"\x23" + bytes(47)),  # NTP
    (None, b""),
]
