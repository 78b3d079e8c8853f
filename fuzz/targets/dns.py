"""DNS: a query, the upstream's reply to it, and the replies that are made from both.

dnspython is the second opinion on all that we write.
"""

import dns.message
import dns.rrset

from fuzz.inputs import SEPARATOR, check_message, exact, joined, split
from turnout.dns import digest as ech
from turnout.dns import wire
from turnout.dns.digest import digest
from turnout.ext.replies import ReadyReplies

MAX_LENGTH = 1500
WORDS = [SEPARATOR, b"\xc0\x0c", b"\0\0\x29\x04\xd0\0\0\x80\0\0\0", b"\xfe\x0d", b"\4test\0"]
WORDS += [kind.to_bytes(2) + b"\0\1" for kind in (1, 2, 5, 6, 28, 39, 41, 46, 47, 65, 250, 255)]

_SENDER = bytes([127, 0, 0, 1])
_ready = ReadyReplies()


def run(data: bytes) -> None:
    asked, answered, repeated = split(data, 3)
    assert all(name.isprintable() for name in ech.public_names(answered))
    _ready.answer(_SENDER, exact(asked), 0)
    query = wire.read_query(asked)
    if query is None:
        return
    assert query.name.isprintable()
    if query.error:
        assert wire.empty_reply(query, query.error)[:2] == asked[:2]
        return
    sent = wire.upstream_query(query)
    assert wire.read_query(sent).key == query.key
    if not wire.is_reply_to(sent, answered):
        # With the right id and question put in, the records can change on their own.
        answered = sent[:2] + answered[:2] + b"\0\1" + answered[2:8] + query.question + answered[8:]
    if wire.is_reply_to(sent, answered):
        _serve(query, asked, answered, repeated)


def _serve(query: wire.Query, asked: bytes, answered: bytes, repeated: bytes) -> None:
    try:
        answered = wire.aged(answered, 1) if query.id & 4 else answered
        entry = digest(query, answered, ipv6=not query.id & 1, strip_ech=bool(query.id & 2))
    except ValueError as error:
        check_message(error)
        return
    answer = entry.answer
    assert all(text.isprintable() for text in answer.aliases + answer.addresses)

    def reply_to(query: wire.Query) -> bytes:
        return wire.stored_reply(query, entry.wire, entry.ttl_offsets, 60, query.size_limit("udp"))

    reply = reply_to(query)
    message = dns.message.from_wire(reply)
    assert len(reply) <= query.size_limit("udp") and reply[12:].startswith(query.question)
    assert all(rrset.ttl == 60 for rrset in message.answer + message.authority)

    # The native table gives a repeat just what the resolver would, or nothing.
    offsets = () if wire.flags_of(reply) & wire.TC else entry.ttl_offsets
    _ready.keep(_SENDER, exact(asked), exact(reply), offsets, 60, 0, 30, None)
    try:
        for again in (asked, repeated):
            if (ready := _ready.answer(_SENDER, exact(again), 0)) is not None:
                other = wire.read_query(again)
                assert other and not other.error and ready == reply_to(other)
    finally:
        _ready.clear()


_SOA = ("test.", "SOA", "ns.test. admin.test. 1 2 3 4 60")
_SIGNATURE = "13 2 60 20990101000000 20200101000000 1 test. AAAA"
_ECH = "ADn+DQA1AAAgACAAAQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHwAEAAEAAQAGYy50ZXN0AAA="
_REPLIES = [
    ("A", [("a.test.", "CNAME", "b.test."), ("b.test.", "A", "192.0.2.1")], []),
    ("AAAA", [("a.test.", "AAAA", "2001:db8::1"), ("a.test.", "RRSIG", f"AAAA {_SIGNATURE}")], []),
    ("A", [("test.", "DNAME", "b."), ("a.test.", "CNAME", "a.b.")], [("test.", "NS", "ns.test.")]),
    ("TXT", [], [_SOA, ("test.", "NSEC", "z.test. A"), ("test.", "RRSIG", f"SOA {_SIGNATURE}")]),
    ("HTTPS", [("a.test.", "HTTPS", f"1 b.test. mandatory=ech ech={_ECH} ipv6hint=::1")], []),
    ("ANY", [("a.test.", "TXT", f"{'a' * 250} {'b' * 250}"), ("a.test.", "MX", "1 b.test.")], []),
]


def seeds() -> list[bytes]:
    found = []
    for number, (kind, answers, authorities) in enumerate(_REPLIES):
        query = dns.message.make_query("A.test", kind, want_dnssec=number in (1, 3), id=number * 7)
        reply = dns.message.make_response(query, recursion_available=True)
        for section, records in ((reply.answer, answers), (reply.authority, authorities)):
            section += (dns.rrset.from_text(name, 60, "IN", *rest) for name, *rest in records)
        asked, packed = query.to_wire(), reply.to_wire()
        records = packed[2:4] + packed[6:12] + packed[24:]
        found += [
            joined(asked, records, asked.lower()),
            joined(asked, b"\0\0" + packed[2:].lower()),
        ]
    return found
