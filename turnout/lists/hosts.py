"""Hosts files. A name that is pointed at nowhere is an entry, for that name alone."""

import re

from turnout.lists.entries import ADDRESS_LIKE, add_host, add_name
from turnout.lists.model import ParsedList
from turnout.lists.text import CLEAN_NAME, COMMENT, read_lines

_COMMENT = re.compile(COMMENT.pattern + "|#")
_SINK = re.compile(r"0|0\.0\.0\.0|127\.0\.0\.1|0*+:0*+:[0:]*+1?")
# What every hosts file says about the machine itself.
_OWN_NAME = re.compile(
    r"(?:localhost[46]?(?:\.localdomain[46]?)?|local|broadcasthost|ip6-[a-z]+|0\.0\.0\.0)\.?", re.I
)


def read(text: str) -> ParsedList:
    common = rf"(?:0\.0\.0\.0|127\.0\.0\.1|::1?)[ \t]++(?!localhost|ip6-){CLEAN_NAME}"
    return read_lines(text, add_line, common, ("full",), _COMMENT)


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
