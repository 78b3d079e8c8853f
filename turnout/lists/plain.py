"""Reads lists of bare names: plain, v2fly's, Surge's domain sets, hosts files and dnsmasq's."""

import re

from turnout.core.names import normalise_name
from turnout.core.rules import NameKind
from turnout.lists.model import (
    ADDRESS_LIKE,
    LimitError,
    ParsedList,
    add_host,
    add_name,
    add_typed_range,
    wildcard_regex,
)
from turnout.lists.text import CLEAN_NAME, COMMENT, read_lines

# Not every #, which is syntax in `example.com##.banner`.
_COMMENT = re.compile(COMMENT.pattern + r"|#(?![#@?$%])(?<![#@?$%]#)")
_FOREIGN = re.compile(r"[\s:/,;|^$@!#=]")
_RANGE = re.compile(r"([0-9.]{7,15}|[0-9a-f]*:[0-9a-f:]+) ?- ?([0-9.]{7,15}|[0-9a-f:]+)", re.I)
_WILDCARD = re.compile(r"^[*+]?\.")
_HEADING = re.compile(r"(?i:domain|host|hostname|name|ip|cidr|url|site|\w*list)s?|[A-Z][a-z]{3,}")
_V2FLY_KINDS: dict[str, NameKind] = {
    "domain": "suffix",
    "full": "full",
    "keyword": "keyword",
    "regexp": "regexp",
}
_V2FLY_ATTRIBUTES = re.compile(r"(?::@|\s[@&])[\w!-].*")

_HOSTS_COMMENT = re.compile(COMMENT.pattern + "|#")
_SINK = re.compile(r"0|0\.0\.0\.0|127\.0\.0\.1|0*+:0*+:[0:]*+1?")
# What every hosts file says about the machine itself.
_OWN_NAME = re.compile(
    r"(?:localhost[46]?(?:\.localdomain[46]?)?|local|broadcasthost|ip6-[a-z]+|0\.0\.0\.0)\.?", re.I
)

_OPTION = re.compile(r'(?:--)?(server|local|address|ipset|nftset)\s*=\s*"?/(.*)/([^/]*)', re.I)


def read(text: str) -> ParsedList:
    """A name covers all names below it, as in a rule."""
    return read_lines(text, _add_plain, CLEAN_NAME, ("suffix",), _COMMENT)


def read_v2fly(text: str) -> ParsedList:
    common = rf"(?:(?:domain:)?{CLEAN_NAME}|full:{CLEAN_NAME})(?:[: ]@[a-z!-]+)?"
    return read_lines(text, _add_v2fly, common, ("suffix", "full"), _COMMENT)


def read_domain_set(text: str) -> ParsedList:
    common = rf"\.{CLEAN_NAME}|{CLEAN_NAME}"
    return read_lines(text, _add_to_domain_set, common, ("suffix", "full"), _COMMENT)


def refuse_title(parsed: ParsedList, entry: str) -> None:
    """A first line of one word could be a top-level domain, and would then match far too much."""
    if _HEADING.fullmatch(entry) and len(parsed) == 0:
        raise ValueError("taken for a title; end it with a dot if it is a name")


def _add_plain(parsed: ParsedList, entry: str) -> None:
    entry = entry.rstrip(",; \t")
    if len(entry) > 2 and entry[0] + entry[-1] in ('""', "''", "“”", "\u2018\u2019"):
        entry = entry[1:-1]
    refuse_title(parsed, entry)
    if ends := _RANGE.fullmatch(entry):
        add_typed_range(parsed, ends[1], ends[2])
    elif ADDRESS_LIKE.fullmatch(entry):
        add_host(parsed, "suffix", entry)
    elif _FOREIGN.search(entry):
        raise ValueError("not a plain name, address or network")
    else:
        add_name(parsed, "suffix", _WILDCARD.sub("", entry))


def _add_v2fly(parsed: ParsedList, entry: str) -> None:
    entry = _V2FLY_ATTRIBUTES.sub("", entry).rstrip()
    prefix, colon, value = entry.partition(":")
    prefix = prefix.strip().lower()
    if colon and prefix == "include":
        raise ValueError("other files are not read: add that one as a list, or use geosite:")
    if colon and prefix in _V2FLY_KINDS:
        add_name(parsed, _V2FLY_KINDS[prefix], value.strip())
    else:
        _add_plain(parsed, entry)


def _add_to_domain_set(parsed: ParsedList, entry: str) -> None:
    refuse_title(parsed, entry)
    if entry.startswith("."):
        add_name(parsed, "suffix", entry[1:])
    else:
        add_host(parsed, "full", entry)


def read_hosts(text: str) -> ParsedList:
    """Hosts files. A name that is pointed at nowhere is an entry, for that name alone."""
    common = rf"(?:0\.0\.0\.0|127\.0\.0\.1|::1?)[ \t]++(?!localhost|ip6-){CLEAN_NAME}"
    return read_lines(text, add_line, common, ("full",), _HOSTS_COMMENT)


def add_line(parsed: ParsedList, entry: str) -> None:
    address, *names = entry.split()
    if not names and "." in address and not ADDRESS_LIKE.fullmatch(address):
        add_host(parsed, "full", address)  # as Pi-hole and AdGuard Home read a bare name
        return
    if not names or not ADDRESS_LIKE.fullmatch(address.partition("%")[0]):
        raise ValueError("not an address followed by names")
    names = [name for name in names if not _OWN_NAME.fullmatch(name)]
    if names and not _SINK.fullmatch(address):
        raise ValueError("it gives the name a real address, so it is no block entry")
    faults = []
    for name in names:
        try:
            add_name(parsed, "full", name)
        except ValueError as error:
            faults.append(f"{name[:40]}: {error}" if len(names) > 1 else str(error))
    if faults:
        raise ValueError(faults[0])


def read_dnsmasq(text: str) -> ParsedList:
    """dnsmasq options that name domains between slashes."""
    ordinary: set[str] = set()

    def add(parsed: ParsedList, entry: str) -> None:
        if not (found := _OPTION.fullmatch(entry)):
            raise ValueError("not an option that names domains, as server=/example.com/ does")
        domains = [domain.strip() for domain in found[2].split("/")]
        if found[1].lower() in ("server", "local") and found[3].strip(' "') == "#":
            ordinary.update(normalise_name(domain.lstrip(".")) for domain in domains)
        else:
            _add_domains(parsed, domains)

    common = rf"(?:(?:server|local|ipset|nftset)(?!.*/#)|address)=/{CLEAN_NAME}/[\w.:#,]*+"
    parsed = read_lines(text, add, common, ("suffix",))
    if ordinary:
        _take_out(parsed, ordinary)
    return parsed


def _add_domains(parsed: ParsedList, domains: list[str]) -> None:
    fault = None
    for domain in domains:
        try:
            if domain in ("", "#", "*", "."):
                raise ValueError("it names no domain, but all names or those without a dot")
            if domain.startswith("*."):
                add_name(parsed, "sub", domain[2:])
            elif domain.startswith("*"):
                add_name(parsed, "regexp", wildcard_regex(normalise_name(domain[1:])) + "$")
            else:
                add_name(parsed, "suffix", domain.lstrip("."))
        except LimitError:
            raise
        except ValueError as error:
            fault = fault or error
    if fault:
        raise fault


def _take_out(parsed: ParsedList, ordinary: set[str]) -> None:
    """`server=/d/#` returns `d` to the usual servers, and the longest match wins."""
    listed = set(parsed.names["suffix"])
    ordinary -= listed
    for name in sorted(ordinary | listed):
        labels, depth = name.split("."), 1
        for at in reversed(range(len(labels))):
            depth += ".".join(labels[at:]) in (ordinary if depth % 2 else listed)
        if depth > 1:
            layer = parsed
            for _ in range(depth - 1):
                layer.exceptions = layer.exceptions or ParsedList()
                layer = layer.exceptions
            layer.names.setdefault("suffix", []).append(name)
