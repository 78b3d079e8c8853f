"""Changes to set elements, as netlink messages.

Before any such change libnftables reads back every range of every set, which takes far longer
than the change once a country's networks are in one. The kernel applies a batch whole or not.
"""

import math
import struct
import time
from collections.abc import Iterable, Iterator, Mapping

from turnout.core.addresses import pack
from turnout.firewall.netlink import CREATE, NESTED, REQUEST, attribute
from turnout.firewall.nft_guard import LEARNED_SETS
from turnout.firewall.nft_text import Table
from turnout.firewall.policy import Learned

MAX_CHANGES = 200  # for each table; a batch and its replies must fit the socket's buffers

_NFTABLES, _INET = 10, 1
_ADD, _DELETE = _NFTABLES << 8 | 12, _NFTABLES << 8 | 14
_BEGIN, _END = 16, 17
_TABLE, _SET, _ELEMENTS = 1, 2, 3
_ELEMENT, _KEY, _VALUE, _FLAGS, _TIMEOUT = 1, 1, 1, 3, 4
_INTERVAL_END = 1
_MERGED_SETS = ("direct4", "direct6", "private4", "private6")  # no two of their ranges touch


def batch(messages: bytes) -> bytes:
    def mark(kind: int) -> bytes:
        return _message(kind, 0, struct.pack("!BBH", 0, 0, _NFTABLES))

    return mark(_BEGIN) + messages + mark(_END)


def set_of(address: str, entry: Learned) -> str:
    return LEARNED_SETS[not entry.bypass] + ("6" if ":" in address else "4")


def learned_messages(
    table: str, changes: Mapping[str, Learned | None], held: Mapping[str, Learned]
) -> bytes:
    """What is held is added before it is deleted, since it may have expired."""
    messages, now = [], time.time()
    for address, entry in changes.items():
        key = pack(address)
        if address in held:
            name = set_of(address, held[address])
            messages += [_change(kind, table, name, [_element(key)]) for kind in (_ADD, _DELETE)]
        if entry is not None and entry.expires > now:
            timeout = attribute(_TIMEOUT, (1000 * math.ceil(entry.expires - now)).to_bytes(8))
            messages.append(_change(_ADD, table, set_of(address, entry), [_element(key, timeout)]))
    return b"".join(messages)


def range_messages(table: Table, previous: Table) -> bytes | None:
    """None unless the tables differ in a few ranges at most."""
    if (table.flags, table.chains, [*table.sets]) != (
        previous.flags,
        previous.chains,
        [*previous.sets],
    ):
        return None
    messages, count = [], 0
    for name, contents in table.sets.items():
        if contents == previous.sets[name]:
            continue
        new, old = set(contents[1]), set(previous.sets[name][1])
        if name not in _MERGED_SETS or (count := count + len(new ^ old)) > MAX_CHANGES:
            return None
        for kind, ranges in ((_DELETE, old - new), (_ADD, new - old)):
            for first, last in sorted(map(_ends, ranges)):
                if not any(first) or min(last) == 255:
                    return None  # libnftables has its own way with the ends of the address space
                messages.append(_change(kind, table.name, name, _interval(first, last)))
    return b"".join(messages)


def _ends(element: str) -> tuple[bytes, bytes]:
    first, _, last = element.partition("-")
    return pack(first), pack(last or first)


def _interval(first: bytes, last: bytes) -> Iterator[bytes]:
    yield _element(first)
    after = (int.from_bytes(last) + 1).to_bytes(len(last))
    yield _element(after, attribute(_FLAGS, _INTERVAL_END.to_bytes(4)))


def _element(key: bytes, extra: bytes = b"") -> bytes:
    return attribute(_ELEMENT | NESTED, attribute(_KEY | NESTED, attribute(_VALUE, key)) + extra)


def _change(kind: int, table: str, name: str, elements: Iterable[bytes]) -> bytes:
    body = (
        struct.pack("!BBH", _INET, 0, 0)
        + attribute(_TABLE, table.encode() + b"\0")
        + attribute(_SET, name.encode() + b"\0")
        + attribute(_ELEMENTS | NESTED, b"".join(elements))
    )
    return _message(kind, CREATE if kind == _ADD else 0, body)


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return struct.pack("=IHHII", 16 + len(body), kind, REQUEST | flags, 0, 0) + body
