"""Reads queries and writes replies as plain bytes, so that a cache hit needs no full parser."""

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from turnout.core.facts import Transport

HEADER: Final = struct.Struct("!6H")
_RECORD: Final = struct.Struct("!HHIH")  # type, class, TTL, length of the data
_TYPE_AND_CLASS: Final = struct.Struct("!HH")
_OPTION: Final = struct.Struct("!HH")  # code, length of the data

QR, OPCODE, TC, RD, RA, AD, CD, RCODE = 0x8000, 0x7800, 0x200, 0x100, 0x80, 0x20, 0x10, 0xF
NOERROR, FORMERR, SERVFAIL, NXDOMAIN, NOTIMP, REFUSED, BADVERS = 0, 1, 2, 3, 4, 5, 16
A, SOA, PTR, TXT, AAAA, OPT, ANY = 1, 6, 12, 16, 28, 41, 255
_IN = 1
_DO = 0x8000
_NOT_FORWARDED = range(249, 255)  # keys, signatures, zone transfers and mail meta-queries
_TO_QUESTION = b"\xc0\x0c"

MAX_MESSAGE: Final = 65535
MAX_NAME: Final = 255
MAX_LABEL: Final = 63
MIN_UDP_SIZE: Final = 512
MAX_UDP_SIZE: Final = 4096
ADVERTISED_SIZE: Final = 1232  # fits any IPv6 path without fragments
OPT_SIZE: Final = 1 + _RECORD.size

_NOT_PLAIN = re.compile(rb"[^!-~]|[.\\]")


@dataclass(slots=True)
class Query:
    id: int
    flags: int
    question: bytes = b""  # in the asker's own case
    name: str = ""  # lower-case, with no trailing dot
    type: int = 0
    udp_size: int = 0  # 0 without EDNS
    dnssec_ok: bool = False
    error: int = NOERROR  # the code to reply with, if the query cannot be served

    @property
    def key(self) -> bytes:
        """All that an upstream's answer depends on."""
        bits = self.flags & CD | self.dnssec_ok
        return _folded(self.question) + bits.to_bytes()

    def size_limit(self, transport: Transport) -> int:
        if transport == "tcp":
            return MAX_MESSAGE
        return min(max(self.udp_size, MIN_UDP_SIZE), MAX_UDP_SIZE)


def read_query(wire: bytes) -> Query | None:
    """None for what must get no reply: a runt, or a response."""
    if len(wire) < HEADER.size:
        return None
    query_id, flags, questions, *sections = HEADER.unpack_from(wire)
    if flags & QR:
        return None
    query = Query(query_id, flags)
    try:
        query.error = _read_body(query, wire, questions, sum(sections))
    except (ValueError, IndexError, struct.error):
        query.error = FORMERR
    if flags & OPCODE:
        query.error = NOTIMP
    return query


def _read_question(query: Query, wire: bytes) -> int:
    """Returns its class."""
    labels = []
    at = HEADER.size
    while length := wire[at]:
        # A dot inside a label is escaped, or a name could pose as one below another's rule.
        labels.append(_NOT_PLAIN.sub(_escape, wire[at + 1 : at + 1 + length]))
        at += 1 + length
        if length > MAX_LABEL or at - HEADER.size >= MAX_NAME:
            raise ValueError("bad name")
    query.type, query_class = _TYPE_AND_CLASS.unpack_from(wire, at + 1)
    at += 1 + _TYPE_AND_CLASS.size
    query.question = wire[HEADER.size : at]
    query.name = b".".join(labels).lower().decode()
    return int(query_class)


def _read_body(query: Query, wire: bytes, questions: int, count: int) -> int:
    query_class = _read_question(query, wire) if questions == 1 else None
    at = _skip_questions(wire, questions)  # an error must carry EDNS too, if the query does
    version = 0
    for _ in range(count):
        fields = _skip_name(wire, at)
        kind, size, ttl, length = _RECORD.unpack_from(wire, fields)
        if kind == OPT:
            is_bad = query.udp_size or wire[at]
            query.udp_size = max(size, MIN_UDP_SIZE)
            if is_bad:
                raise ValueError("bad OPT record")
            query.dnssec_ok = bool(ttl & _DO)
            version = ttl >> 16 & 0xFF
            if not version:
                _check_options(wire, fields + _RECORD.size, length)
        at = fields + _RECORD.size + length
    if at > len(wire):
        raise ValueError("cut short")
    if version:
        return BADVERS
    if query_class is None or query.type == OPT:
        return FORMERR
    return REFUSED if query_class != _IN or query.type in _NOT_FORWARDED else NOERROR


def _check_options(wire: bytes, at: int, length: int) -> None:
    end = at + length
    while at < end:
        at += _OPTION.size + _OPTION.unpack_from(wire, at)[1]
    if at > end:
        raise ValueError("bad EDNS option")


def _escape(match: re.Match[bytes]) -> bytes:
    return b"\\%03d" % match[0][0]


def _skip_name(wire: bytes, at: int) -> int:
    while length := wire[at]:
        if length > MAX_LABEL:
            return at + 2
        at += 1 + length
    return at + 1


def _skip_questions(wire: bytes, count: int) -> int:
    at = HEADER.size
    for _ in range(count):
        at = _skip_name(wire, at) + _TYPE_AND_CLASS.size
    return at


def _folded(question: bytes) -> bytes:
    return question[:-4].lower() + question[-4:]


def own_query(name: str, kind: int) -> Query:
    """A query of the daemon's own. Raises `ValueError` for a name that DNS cannot hold."""
    labels = name.encode("ascii").split(b".")
    if len(name) + 2 > MAX_NAME or not all(0 < len(label) <= MAX_LABEL for label in labels):
        raise ValueError("not a valid name")
    encoded = b"".join(len(label).to_bytes() + label for label in labels)
    return Query(0, RD, encoded + b"\0" + _TYPE_AND_CLASS.pack(kind, _IN), name, kind)


def sibling_query(query: Query, kind: int) -> Query:
    """A query of the daemon's own for the same name, byte for byte, and another type."""
    name = query.question[: -_TYPE_AND_CLASS.size]
    return Query(0, RD | query.flags & CD, name + _TYPE_AND_CLASS.pack(kind, _IN), query.name, kind)


def _opt(dnssec_ok: bool, rcode: int = NOERROR) -> bytes:
    return b"\0" + _RECORD.pack(OPT, ADVERTISED_SIZE, rcode >> 4 << 24 | dnssec_ok * _DO, 0)


def upstream_query(query: Query, edns: bool = True) -> bytes:
    """Built afresh, with id 0, so that nothing that marks the asker is passed on."""
    header = HEADER.pack(0, RD | AD | query.flags & CD, 1, 0, 0, edns)
    return header + _folded(query.question) + (_opt(query.dnssec_ok) if edns else b"")


def is_reply_to(sent: bytes, reply: bytes) -> bool:
    if len(reply) < HEADER.size or reply[:2] != sent[:2]:
        return False
    _, flags, questions, *_ = HEADER.unpack_from(reply)
    if flags & (QR | OPCODE) != QR:
        return False
    if questions == 0:  # some servers leave the question out of an error
        return flags & RCODE not in (NOERROR, NXDOMAIN) or bool(flags & TC)
    end = _skip_name(sent, HEADER.size) + _TYPE_AND_CLASS.size
    return questions == 1 and _folded(reply[HEADER.size : end]) == sent[HEADER.size : end]


def flags_of(message: bytes) -> int:
    return int.from_bytes(message[2:4])


def ttl_offsets(message: bytes) -> tuple[int, ...]:
    """Where the TTLs stand in a well-formed message with one question and no OPT record."""
    offsets = []
    at = _skip_name(message, HEADER.size) + _TYPE_AND_CLASS.size
    while at < len(message):
        at = _skip_name(message, at)
        offsets.append(at + _TYPE_AND_CLASS.size)
        at += _RECORD.size + _RECORD.unpack_from(message, at)[3]
    return tuple(offsets)


class Record(NamedTuple):
    section: int  # 0 to 2: answer, authority, additional
    type: int
    type_at: int  # its offset in the message
    ttl: int
    data: bytes


def records(message: bytes) -> Iterator[Record]:
    """Raises `ValueError` if the message is damaged."""
    try:
        _, _, questions, *counts = HEADER.unpack_from(message)
        at = _skip_questions(message, questions)
        for section, count in enumerate(counts):
            for _ in range(count):
                type_at = _skip_name(message, at)
                kind, _, ttl, length = _RECORD.unpack_from(message, type_at)
                at = type_at + _RECORD.size + length
                yield Record(section, kind, type_at, ttl, message[at - length : at])
    except (IndexError, struct.error):
        raise ValueError("sent a damaged reply") from None


def aged(reply: bytes, seconds: int) -> bytes:
    """A reply as it stands after that long in a cache. Raises `ValueError` if it is damaged."""
    older = bytearray(reply)
    for section, kind, type_at, ttl, data in records(reply):
        if kind != OPT and ttl < 1 << 31:  # a greater one already counts as zero
            # A negative answer lasts no longer than the SOA's last field.
            life = min(ttl, int.from_bytes(data[-4:])) if (section, kind) == (1, SOA) else ttl
            older[type_at + 4 : type_at + 8] = max(0, life - seconds).to_bytes(4)
    return bytes(older)


def address_message(query: Query, addresses: Sequence[bytes], ttl: int) -> bytes:
    """A message for `stored_reply`, with a record for each packed address."""
    answers = b"".join(
        _TO_QUESTION + _RECORD.pack(A if len(data) == 4 else AAAA, _IN, ttl, len(data)) + data
        for data in addresses
    )
    return HEADER.pack(0, QR, 1, len(addresses), 0, 0) + query.question + answers


def one_record_reply(query: Query, data: bytes, ttl: int) -> bytes:
    return stored_reply(query, address_message(query, [data], ttl), (), ttl, MIN_UDP_SIZE)


def empty_reply(query: Query, rcode: int, flags: int = 0) -> bytes:
    flags |= QR | RA | query.flags & (OPCODE | RD | CD) | rcode & RCODE
    header = HEADER.pack(query.id, flags, bool(query.question), 0, 0, bool(query.udp_size))
    return header + query.question + (_opt(query.dnssec_ok, rcode) if query.udp_size else b"")


def stored_reply(
    query: Query, stored: bytes, offsets: tuple[int, ...], ttl: int, limit: int
) -> bytes:
    """Fits a stored message to its asker: id, flags, the question's case, TTLs, EDNS and size."""
    _, flags, _, answers, authorities, _ = HEADER.unpack_from(stored)
    edns = bool(query.udp_size)
    if len(stored) + edns * OPT_SIZE > limit:
        return empty_reply(query, flags & RCODE, TC)
    kept = RCODE | AD if query.dnssec_ok or query.flags & AD else RCODE
    flags = QR | RA | query.flags & (RD | CD) | flags & kept
    reply = bytearray(stored)
    HEADER.pack_into(reply, 0, query.id, flags, 1, answers, authorities, edns)
    reply[HEADER.size : HEADER.size + len(query.question)] = query.question
    packed_ttl = ttl.to_bytes(4)
    for offset in offsets:
        reply[offset : offset + 4] = packed_ttl
    if edns:
        reply += _opt(query.dnssec_ok)
    return bytes(reply)
