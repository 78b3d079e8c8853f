"""Splits packets that raw sockets will not, and joins those that reach the TUN in pieces."""

import random
import struct
import time
from collections.abc import Callable

from turnout.ext.packets import Packet, parse
from turnout.router.fair_cache import FairCache
from turnout.tun.crafting import with_ipv4_checksum

MAX_UNFINISHED = 256
MAX_PIECES = 128
PATIENCE = 5.0
_PIECE = 1216  # with any headers, within the 1280 bytes that every link carries
_IPV6_FRAGMENT = 44


def split(data: bytes) -> list[bytes]:
    size = 40 if data[0] >> 4 == 6 else (data[0] & 15) * 4
    header, body, identity = data[:size], data[size:], random.randrange(1, 1 << 16)
    pieces = []
    for offset in range(0, len(body), _PIECE):
        part, more = body[offset : offset + _PIECE], offset + _PIECE < len(body)
        if data[0] >> 4 == 6:
            extension = struct.pack("!BBHI", header[6], 0, offset | more, identity)
            pieces.append(_ipv6(header, _IPV6_FRAGMENT, extension + part))
        else:
            pieces.append(_ipv4(header, identity, more << 13 | offset // 8, part))
    return pieces


class _Unfinished:
    def __init__(self, started: float) -> None:
        self.started = started
        self.parts: dict[int, bytes] = {}
        self.size: int | None = None


class Reassembler:
    def __init__(self, now: Callable[[], float] = lambda: time.monotonic()) -> None:
        self._now = now
        self._unfinished: FairCache[tuple[str, int, int], _Unfinished] = FairCache(MAX_UNFINISHED)

    def add(self, piece: Packet) -> Packet | None:
        """The whole packet, once this piece completes it."""
        data, at = piece.data, piece.header_size
        if is_ipv6 := ":" in piece.source:
            protocol, _, field, identity = struct.unpack_from("!BBHI", data, at)
            offset, more, part = field & ~7, field & 1, data[at + 8 :]
        else:
            identity, field, _, protocol = struct.unpack_from("!HHBB", data, 4)
            offset, more, part = (field & 0x1FFF) * 8, field & 0x2000, data[at:]
        key = piece.destination, protocol, identity
        whole = self._unfinished.pop(piece.source, key)
        if whole is None or self._now() - whole.started > PATIENCE:
            whole = _Unfinished(self._now())
        whole.parts[offset] = part
        if not more:
            whole.size = offset + len(part)
        held = sum(map(len, whole.parts.values()))
        if at + max(held, offset + len(part)) > 0xFFFF or len(whole.parts) > MAX_PIECES:
            return None
        if whole.size is None or held < whole.size:
            self._unfinished.put(piece.source, key, whole)
            return None
        body = b""
        for offset, part in sorted(whole.parts.items()):
            if offset != len(body):  # overlaps are dropped (RFC 5722)
                return None
            body += part
        if len(body) != whole.size:  # pieces beyond the last
            return None
        joined = parse(
            _ipv6(data, protocol, body) if is_ipv6 else _ipv4(data[:at], identity, 0, body)
        )
        return None if joined is None or joined.is_fragment else joined


def _ipv4(header: bytes, identity: int, field: int, body: bytes) -> bytes:
    changed = struct.pack("!HHH", len(header) + len(body), identity, field)
    return with_ipv4_checksum(header[:2] + changed + header[8:]) + body


def _ipv6(header: bytes, protocol: int, body: bytes) -> bytes:
    return header[:4] + struct.pack("!HB", len(body), protocol) + header[7:40] + body
