"""Parses an upstream's reply, forgiving what the RFCs tell a recipient to ignore."""

import dns.message
import dns.rdata
from dns.rdataclass import IN
from dns.rdatatype import RdataType

from turnout.dns import wire

_SERVICES = (RdataType.SVCB, RdataType.HTTPS)
_ALIAS_MODE = bytes(2)  # the priority
_ADDITIONAL = 2
_OPAQUE = RdataType.make(65534)  # for private use, so the parser does not look inside


def parse_reply(reply: bytes, asked: int) -> tuple[dns.message.Message, bool]:
    """The message, and whether its answer had to be changed."""
    masked, trimmed = bytearray(reply), False
    for record in wire.records(reply):
        is_unused = record.section == _ADDITIONAL and record.type != wire.OPT
        is_alias = record.section == 0 and record.type == asked and _is_alias_with_params(record)
        if is_unused or is_alias:
            masked[record.type_at : record.type_at + 2] = _OPAQUE.to_bytes(2)
        trimmed |= is_alias
    message = dns.message.from_wire(bytes(masked), ignore_trailing=True)
    if trimmed:
        kind = RdataType.make(asked)
        for rrset in [each for each in message.answer if each.rdtype == _OPAQUE]:
            aliases = message.find_rrset(message.answer, rrset.name, IN, kind, create=True)
            for opaque in rrset:
                alias = dns.rdata.from_wire(IN, kind, opaque.data, 0, _end_of_target(opaque.data))
                aliases.add(alias, rrset.ttl)
    return message, trimmed


def _is_alias_with_params(record: wire.Record) -> bool:
    if record.type not in _SERVICES or not record.data.startswith(_ALIAS_MODE):
        return False
    return _end_of_target(record.data) < len(record.data)


def _end_of_target(data: bytes) -> int:
    at = len(_ALIAS_MODE)
    while at < len(data) and 0 < data[at] <= wire.MAX_LABEL:
        at += 1 + data[at]
    return at + 1 if data[at : at + 1] == b"\0" else len(data)
