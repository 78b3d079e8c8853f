"""The capture reader and flow tracking. An input's first byte says what the rest is.

It is a capture file, or one to be gzipped here, or IP packets that are put into a capture here.
"""

import gzip
import struct
from functools import cache
from unittest.mock import patch

import msgspec

from fuzz.configs import confined
from fuzz.inputs import SEPARATOR, check_message, joined, scratch_file
from tests.hellos import handshake, quic_initials, records
from turnout.config.compiled import build_classifier
from turnout.config.loader import parse_config
from turnout.config.model import Config
from turnout.core.classifier import Classifier
from turnout.core.errors import BadInput
from turnout.replay.run import Report, replay
from turnout.tun.crafting import ACK, FIN, SYN, datagram, split

MAX_LENGTH = 4096
WORDS = [
    *(SEPARATOR, b"\x0a\x0d\x0d\x0a", b"\x1a\x2b\x3c\x4d", b"\xa1\xb2\x3c\x4d", b"\xff" * 4),
    *(b"\x81\0", b"\x88\x64", b"\x86\xdd", b"\0\x35", b"\xc0\x0c", b"\x09\0\1\0", b"SSH-2.0-"),
    *(kind.to_bytes(4, "little") for kind in (1, 2, 3, 4, 5, 6, 10, 113, 276, 0x80000001)),
]

_RULES = (
    "[a.test -> block, 'protocol:quic,ssh', 'from:02:00:00:00:00:01 udp', app:curl]",
    "[port:443 -> block, 192.0.2.0/24]",
    "['port:443 time:22:00-07:00 -> block', 192.0.2.0/24]",
)
_ETHERNET, _RAW = 1, 101


@cache
def _configs() -> list[Config]:
    with confined() as path:
        return [parse_config(f"split_tunnel: {{rules: {rules}}}", path) for rules in _RULES]


@cache
def _classifier(number: int) -> Classifier:
    with confined():
        return build_classifier(_configs()[number])


def _built_once(config: Config) -> Classifier:
    return _classifier([each is config for each in _configs()].index(True))


def run(data: bytes) -> None:
    kind, body = data[:1], data[1:]
    packets = body.split(SEPARATOR, 40) if kind == b"P" else None
    if packets:
        body = _pcap(_RAW, packets)
    path = scratch_file("capture")
    path.write_bytes(gzip.compress(body, 0) if kind == b"Z" else body)
    config, plain, scheduled = _configs()
    against = plain if len(data) % 8 else scheduled  # a schedule costs more than all the rest
    try:
        with patch("turnout.replay.run.build_classifier", _built_once):
            report = replay(path, config, against, list_flows=True)
    except BadInput as error:
        assert not packets
        check_message(error)
    else:
        assert not packets or report.packets == len(packets)
        _check(report)


def _check(report: Report) -> None:
    rows = report.flows or []
    assert sum(row.packets for row in rows) + sum(report.skipped.values()) <= report.packets
    assert all(row.name is None or row.name.isprintable() for row in rows)
    assert report.against and report.changed
    assert report.changed.flows == sum(
        r.against.route != r.outcome.route for r in rows if r.against
    )
    size = sum(row.sent + row.received for row in rows)
    for routing in report.routing, report.against:
        for totals in [routing.total], routing.actions.values(), routing.rules:
            assert sum(each.flows for each in totals) == len(rows)
            assert sum(each.bytes for each in totals) == size
    msgspec.json.encode(report)


def _pcap(link_type: int, frames: list[bytes]) -> bytes:
    """The gaps between frames grow, so that fragments, flows and names can expire."""
    head = struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, link_type)
    return head + b"".join(
        struct.pack("<IIII", 1_700_000_000 + number**3, 0, len(frame), len(frame)) + frame
        for number, frame in enumerate(frames)
    )


def _block(kind: int, body: bytes) -> bytes:
    body += bytes(-len(body) % 4)
    size = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", kind) + size + body + size


def _pcapng(frame: bytes) -> bytes:
    size, padded = len(frame), frame + bytes(-len(frame) % 4)
    resolution, comment, end = b"\x09\0\1\0\x09\0\0\0", b"\1\0\4\0note", bytes(4)
    return b"".join(
        (
            _block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1) + comment + end),
            _block(1, struct.pack("<HHI", _ETHERNET, 0, 65535) + resolution + end),
            _block(0x80000001, struct.pack("<IHH4s", 7, 2, 4, b"curl") + end),
            _block(6, struct.pack("<5I", 0, 1 << 28, 0, size, size) + padded + comment + end),
            _block(3, struct.pack("<I", size) + frame),
            _block(2, struct.pack("<HH4I", 0, 0, 1 << 28, 0, size, size) + frame),
            _block(10, b"KSLT" + struct.pack("<I", 4) + b"keys"),
        )
    )


def _ipv4(protocol: int, body: bytes, outward: bool = True) -> bytes:
    ends = [b"\x0a\0\0\2", b"\xc0\0\2\1"][:: 1 if outward else -1]
    return struct.pack("!BxH4xBB2x4s4s", 0x45, 20 + len(body), 64, protocol, *ends) + body


def _segment(port: int, flags: int, sequence: int, data: bytes = b"", out: bool = True) -> bytes:
    ports = (40_000, port) if out else (port, 40_000)
    return _ipv4(6, struct.pack("!HHIIBB6x", *ports, sequence, 1, 0x50, flags) + data, out)


def seeds() -> list[bytes]:
    hello = records(handshake(b"a.test"))
    reply = b"\0\1\x81\x80\0\1\0\1\0\0\0\0\1a\4test\0\0\1\0\1\xc0\x0c\0\1\0\1\0\0\1\0\0\4\xc0\0\2\1"
    answer = datagram(("10.0.0.1", 53), ("10.0.0.2", 5000), reply)
    ends = ("fd00::2", 5000), ("2001:db8::1", 443)
    syn, macs = _segment(443, SYN, 0), bytes(6) + b"\2\0\0\0\0\1"
    conversations = [
        [
            *(answer, syn, _segment(443, SYN | ACK, 0, out=False)),
            *(_segment(443, ACK, 21, hello[20:]), _segment(443, ACK, 1, hello[:20])),
            *(_segment(443, FIN, 1 + len(hello)), _segment(443, SYN, 9)),
        ],
        [_segment(53, ACK, 1, len(reply).to_bytes(2) + reply, out=False), syn],
        [_segment(80, ACK, 7, b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")],
        [datagram(*ends, initial) for initial in quic_initials("a.test")],
        split(datagram(*ends, bytes(1600))),
        [
            _ipv4(1, b"\x08\0\0\0\0\1\0\1"),
            _ipv4(1, b"\0\0\0\0\0\1\0\1", False),
            _ipv4(47, bytes(4)),
        ],
    ]
    files = [
        _pcap(_ETHERNET, [macs + b"\x81\0\0\1\x08\0" + answer, macs + b"\x08\0" + syn]),
        _pcap(113, [b"\0\0\0\1\0\6" + bytes(8) + b"\x08\0" + syn]),
        _pcapng(macs + b"\x08\0" + syn),
    ]
    return [
        *(b"P" + joined(*packets) for packets in conversations),
        *(b"F" + file for file in files),
        b"Z" + files[-1],
        b"F" + gzip.compress(files[0], mtime=0),
    ]
