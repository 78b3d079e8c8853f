"""Parses an upstream's reply into a cache entry that holds only what was asked for.

It forgives what the RFCs tell a recipient to ignore, and reads the public names in ECH configs.
"""

import re
from collections.abc import Collection
from typing import Final

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rdata
import dns.rdataclass
import dns.rrset
from dns.rdata import Rdata
from dns.rdataclass import IN
from dns.rdatatype import RdataType
from dns.rdtypes.svcbbase import ECHParam, MandatoryParam, ParamKey, SVCBBase
from dns.rrset import RRset

from turnout.core.addresses import as_address
from turnout.core.protocols import Answer
from turnout.dns import cache, wire

_SERVICES = (RdataType.SVCB, RdataType.HTTPS)
_ALIAS_MODE = bytes(2)  # the priority
_ADDITIONAL = 2
_OPAQUE = RdataType.make(65534)  # for private use, so the parser does not look inside

_VERSION = b"\xfe\x0d"
_HOST_NAME = re.compile(rb"[a-z0-9_.-]+")

MAX_CHAIN: Final = 16
MAX_RECORDS: Final = 512  # and addresses; each costs time whenever the answer is served
MAX_TTL: Final = 86400
MAX_NEGATIVE_TTL: Final = 3600

_PROOFS = (RdataType.NSEC, RdataType.NSEC3)
_HINTS = (ParamKey.IPV4HINT, ParamKey.IPV6HINT)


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


def public_names(config_list: bytes) -> list[str]:
    """Skips configs that are damaged or of another version, as a TLS client does."""
    names = []
    rest, _ = _vector(config_list, 2)
    while rest:
        version = rest[:2]
        config, rest = _vector(rest[2:], 2)
        _, after_key = _vector(config[3:], 2)  # the config id and the KEM come first
        _, after_suites = _vector(after_key, 2)
        name, _ = _vector(after_suites[1:], 1)  # after the maximum name length
        name = name.lower().rstrip(b".")
        if version == _VERSION and _HOST_NAME.fullmatch(name):
            names.append(name.decode())
    return names


def _vector(data: bytes, length_size: int) -> tuple[bytes, bytes]:
    """A length-prefixed field and what follows it; both are empty if it is cut short."""
    end = length_size + int.from_bytes(data[:length_size])
    return (data[length_size:end], data[end:]) if end <= len(data) else (b"", b"")


def digest(query: wire.Query, reply: bytes, *, ipv6: bool, strip_ech: bool) -> cache.Entry:
    """Raises `ValueError` for a reply that is damaged or is no answer."""
    if wire.flags_of(reply) & wire.TC:
        raise ValueError("sent a truncated reply on a connection")
    if len(reply) >= wire.HEADER.size and sum(wire.HEADER.unpack_from(reply)[3:]) > MAX_RECORDS:
        raise ValueError(f"sent more than {MAX_RECORDS} records")
    try:
        return _digest(query, *parse_reply(reply, query.type), ipv6, strip_ech)
    except dns.exception.DNSException as error:
        raise ValueError(f"sent a damaged reply ({type(error).__name__})") from None


def _digest(
    query: wire.Query, reply: dns.message.Message, trimmed: bool, ipv6: bool, strip_ech: bool
) -> cache.Entry:
    if reply.rcode() not in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
        raise ValueError(f"answered {dns.rcode.to_text(reply.rcode())}")
    asked = dns.name.from_wire(query.question, 0)[0].canonicalize()
    records = [rrset for rrset in reply.answer if rrset.rdclass == dns.rdataclass.IN]
    names, links = _follow(asked, records, query.type)
    found = [
        rrset
        for rrset in records
        if rrset.name == names[-1]
        and query.type in (rrset.rdtype, RdataType.ANY)
        and reply.rcode() == dns.rcode.NOERROR
    ]
    cover_names = _cover_names(found)  # even if stripped: a client may have the config already
    unwanted = [ParamKey.IPV6HINT] * (not ipv6) + [ParamKey.ECH] * strip_ech
    served = [_without(rrset, unwanted) for rrset in found if ipv6 or rrset.rdtype != wire.AAAA]
    altered = trimmed or served != found

    addresses = _addresses(served)
    if len(addresses) + len(cover_names) > MAX_RECORDS:
        raise ValueError(f"sent more than {MAX_RECORDS} addresses")

    # Only a zone that holds the end of the chain can say that nothing is there.
    zone = [
        rrset
        for rrset in reply.authority
        if rrset.rdtype == RdataType.SOA and not found and names[-1].is_subdomain(rrset.name)
    ]
    if not (found or links or zone) and _is_referral(reply):
        raise ValueError("does not resolve names for its clients")

    stored = dns.message.Message(0)
    stored.flags = dns.flags.QR if altered else dns.flags.QR | reply.flags & dns.flags.AD
    stored.set_rcode(reply.rcode())
    stored.question = [RRset(asked, dns.rdataclass.IN, RdataType.make(query.type))]
    stored.answer = links + served
    stored.authority = zone[:1]
    if query.dnssec_ok:
        stored.answer += _signatures(links if altered else stored.answer, records)
        stored.authority += [rrset for rrset in reply.authority if rrset.rdtype in _PROOFS]
        stored.authority += _signatures(stored.authority, reply.authority)

    limit = MAX_TTL if found else min(zone[0][0].minimum, MAX_NEGATIVE_TTL) if zone else 0
    ttl = min([limit, *(rrset.ttl for rrset in stored.answer + stored.authority)])
    packed = stored.to_wire(max_size=wire.MAX_MESSAGE - wire.OPT_SIZE, want_shuffle=False)
    onward = names[1:] + _service_targets(served, names)
    aliases = tuple(name.to_text(omit_final_dot=True).lower() for name in onward)
    return cache.Entry(
        query.type,
        packed,
        wire.ttl_offsets(packed),
        Answer(query.name, aliases, addresses, ttl, cover_names),
        cache.now(),
        unfinished=bool(links) and not (found or zone or reply.rcode()),
    )


def _follow(
    asked: dns.name.Name, records: list[RRset], kind: int
) -> tuple[list[dns.name.Name], list[RRset]]:
    """The names on the CNAME chain from `asked`, and the records that link them."""
    aliases = {rrset.name: rrset for rrset in records if rrset.rdtype == RdataType.CNAME}
    names = [asked]
    links = []
    while kind != RdataType.CNAME and (link := aliases.get(names[-1])):
        if len(names) > MAX_CHAIN:
            raise ValueError("sent a CNAME chain that does not end")
        links.append(link)
        names.append(link[0].target)
    renamed = [name for name in names if name in aliases]
    renames = [
        rrset
        for rrset in records
        if rrset.rdtype == RdataType.DNAME
        and any(name != rrset.name and name.is_subdomain(rrset.name) for name in renamed)
    ]
    return names, renames + links


def _service_targets(rrsets: list[RRset], chain: list[dns.name.Name]) -> list[dns.name.Name]:
    """The names that HTTPS and SVCB records send a client on to, much as a CNAME would."""
    targets = (each.target for rrset in rrsets for each in rrset if isinstance(each, SVCBBase))
    others = [name for name in dict.fromkeys(targets) if name not in (dns.name.root, *chain)]
    return others[:MAX_CHAIN]


def _is_referral(reply: dns.message.Message) -> bool:
    return not reply.flags & (dns.flags.RA | dns.flags.AA) and any(
        rrset.rdtype == RdataType.NS for rrset in reply.authority
    )


def _signatures(signed: list[RRset], section: list[RRset]) -> list[RRset]:
    covered = {(rrset.name, rrset.rdtype) for rrset in signed}
    return [
        rrset
        for rrset in section
        if rrset.rdtype == RdataType.RRSIG
        and (rrset.name, rrset.covers) in covered
        and rrset not in signed
    ]


def _without(rrset: RRset, keys: Collection[ParamKey]) -> RRset:
    if not keys or not isinstance(rrset[0], SVCBBase):
        return rrset
    return dns.rrset.from_rdata_list(
        rrset.name, rrset.ttl, [_service_without(service, keys) for service in rrset]
    )


def _service_without(service: SVCBBase, keys: Collection[ParamKey]) -> Rdata:
    params = {key: value for key, value in service.params.items() if key not in keys}
    mandatory = params.pop(ParamKey.MANDATORY, None)
    if mandatory and (still := [key for key in mandatory.keys if key not in keys]):
        params[ParamKey.MANDATORY] = MandatoryParam(still)  # type: ignore[no-untyped-call]
    return service.replace(params=params)


def _addresses(rrsets: list[RRset]) -> tuple[str, ...]:
    texts = []
    for rrset in rrsets:
        for record in rrset:
            if rrset.rdtype in (RdataType.A, RdataType.AAAA):
                texts.append(record.address)
            elif isinstance(record, SVCBBase):
                for hint in filter(None, map(record.params.get, _HINTS)):
                    texts += hint.addresses
    return tuple(dict.fromkeys(filter(None, map(as_address, texts))))


def _cover_names(rrsets: list[RRset]) -> tuple[str, ...]:
    names = []
    for rrset in rrsets:
        for record in rrset:
            config = record.params.get(ParamKey.ECH) if isinstance(record, SVCBBase) else None
            if isinstance(config, ECHParam):
                names += public_names(config.ech)
    return tuple(dict.fromkeys(names))
