"""Tells a flow's application protocol from its first bytes."""

import re
from typing import Final

from turnout.core import quic
from turnout.core.facts import AppProtocol

# What a flow may speak. None stands for any other protocol, and no entry for "it cannot be told".
Candidates = tuple[AppProtocol | None, ...]

MAX_REQUEST_LINE: Final = 32_768

_HANDSHAKE = b"\x13BitTorrent protocol"  # BEP 3
_TRACKER_CONNECT = bytes.fromhex("0000041727101980 00000000")  # BEP 15
_STUN_COOKIE = bytes.fromhex("2112a442")  # RFC 8489
_MAX_UTP_WINDOW = 16 << 20
_DNS_HEADER_SIZE, _MIN_DNS_QUERY, _MAX_DNS_QUERY = 12, 17, 2048

_DHT = re.compile(rb"d[0-9]{1,2}:(?=.*1:y1:[qre]).*e", re.S)  # BEP 5
# A query or an update, with one question and few other records.
_DNS_HEADER = re.compile(rb"..[\x00\x01\x20\x21\x28].\0\x01\0.\0.\0.", re.S)
_REQUEST = re.compile(rb"[\r\n]{0,4}[A-Z][A-Z_-]{0,19} [^ \n]++ +HTTP/[12]\.[0-9]")
_REQUEST_START = re.compile(rb"[\r\n]{0,4}(?:CONNECT |[A-Z][A-Z_-]{0,19} (?:[/*]|https?:))[^\n]*")
_METHODS = (b"GET", b"HEAD", b"POST", b"PUT", b"DELETE", b"CONNECT", b"OPTIONS", b"PATCH", b"PRI")


def stream_protocols(data: bytes) -> Candidates:
    """For all that one side of a TCP stream has sent. With several, more bytes could tell."""
    answers: dict[AppProtocol, bool | None] = {
        "bittorrent": _starts(data, _HANDSHAKE),
        "tls": _is_tls(data),
        "ssh": _starts(data, b"SSH-"),
        "http": _is_http(data[:MAX_REQUEST_LINE]),
        "stun": _is_stun_stream(data),
        "dns": _is_dns_stream(data),
    }
    certain = tuple(name for name, answer in answers.items() if answer)
    return certain[:1] or (*(name for name, answer in answers.items() if answer is None), None)


def datagram_protocol(data: bytes) -> AppProtocol | None:
    """For a UDP flow's first datagram. The weakest signatures are tried last."""
    if _is_stun(data) and len(data) >= 20 + int.from_bytes(data[2:4]):
        return "stun"
    if any(quic.packets(data)):
        return "quic"
    if data.startswith(_TRACKER_CONNECT) or _DHT.fullmatch(data):
        return "bittorrent"
    if _is_dns(data):
        return "dns"
    return "bittorrent" if _is_utp(data) or _is_announce(data) else None


# The tests below that can give None do so while the data is too short to tell.


def _starts(data: bytes, signature: bytes) -> bool | None:
    return (
        None
        if len(data) < len(signature) and signature.startswith(data)
        else data.startswith(signature)
    )


def _is_tls(data: bytes) -> bool | None:
    return _starts(data[:2] + data[5:6], b"\x16\x03\x01")  # a handshake record, a ClientHello


def _is_http(data: bytes) -> bool | None:
    if _REQUEST.match(data):
        return True
    if _REQUEST_START.fullmatch(data):
        return len(data) == MAX_REQUEST_LINE or None
    return None if any((each + b" https:").startswith(data) for each in _METHODS) else False


def _is_stun(data: bytes) -> bool | None:
    if data[:1] > b"\x3f" or int.from_bytes(data[3:4]) % 4:
        return False
    return _starts(data[4:8], _STUN_COOKIE)


def _is_stun_stream(data: bytes) -> bool | None:
    """TURN sends it bare, and ICE after a length (RFC 4571)."""
    if data[:1] > b"\x03":
        return False
    bare, framed = _is_stun(data), _is_stun(data[2:10])
    return bare if bare is not False else framed


def _is_dns_stream(data: bytes) -> bool | None:
    if len(data) < 2:
        return None if data <= bytes([_MAX_DNS_QUERY >> 8]) else False
    if not _MIN_DNS_QUERY <= int.from_bytes(data[:2]) <= _MAX_DNS_QUERY:
        return False
    header = data[2 : 2 + _DNS_HEADER_SIZE]
    if not _DNS_HEADER.match(header + b"\0\0\0\0\0\1\0\0\0\0\0\0"[len(header) :]):
        return False
    return len(header) == _DNS_HEADER_SIZE or None


def _is_dns(data: bytes) -> bool:
    if not _DNS_HEADER.match(data):
        return False
    at = _DNS_HEADER_SIZE
    while at < len(data) and 0 < data[at] < 64:
        at += 1 + data[at]
    return at + 5 <= len(data) and data[at] == 0 and data[at + 4] in (1, 3, 4, 255)  # its class


def _is_utp(data: bytes) -> bool:
    """BEP 29. The header has no magic number, so each type must look its part."""
    if len(data) < 20 or data[0] not in b"\x01\x11\x21\x31\x41":
        return False
    extension, end = data[1], 20
    while extension:
        if extension > 3 or end + 2 > len(data):
            return False
        extension, end = data[end], end + 2 + data[end + 1]
    if end >= len(data):
        return end == len(data) and (data[0] != 0x01 or _is_utp_data(data))
    if data[0] == 0x41:  # a SYN has measured no delay yet
        return not any(data[8:12])
    return data[0] == 0x01 and _is_utp_data(data)


def _is_utp_data(data: bytes) -> bool:
    # WireGuard's first message starts with 1 and three zeros.
    return (
        any(data[1:4]) and any(data[4:8]) and 1024 <= int.from_bytes(data[12:16]) <= _MAX_UTP_WINDOW
    )


def _is_announce(data: bytes) -> bool:
    """A client that still holds a tracker's connection id skips the connect."""
    return (
        len(data) >= 98
        and data[8:12] == b"\0\0\0\1"
        and data[80:84] <= b"\0\0\0\4"
        and len(set(data[16:36])) > 12
    )
