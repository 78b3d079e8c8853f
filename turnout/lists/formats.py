"""Detects a list's format from its contents alone, and hands it to that format's reader."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import islice

from turnout.lists import adblock, clash, packed, plain, singbox
from turnout.lists.model import ParsedList
from turnout.lists.text import MAX_LINE_LENGTH, ZSTD_MAGIC, decode, is_srs, without_comment

MAX_VOTES = 5000
STRAY_SHARE = 10  # marks on fewer than one line in so many are strays in a plain list
RIVAL_SHARE = 3  # a second format with a third of the first one's lines makes a file ambiguous

_BARE = r"(?:\w[\w.-]*+|[0-9a-fA-F:./]++(?<=\w)|[0-9a-fA-F]++:[0-9a-fA-F:]*+)[ \t]*+(?:$|[ \t]#|# )"
# Searching for a line end is far quicker than for `^`, so the text is given one to start with.
_BARE_LINE = re.compile(rf"\n[ \t]*+(?!\.){_BARE}", re.M)
_OTHER_LINE = re.compile(rf"\n[ \t]*+(?![#!;\n]|//|(?!\.){_BARE})(.+)", re.M)
_MARKS = {
    "hosts": r"(?:0|[0-9]+(?:\.[0-9]+){3}|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*(?:%\w+)?)\s+"
    r"(?![0-9./]+$|[0-9a-f]*:)\w",
    "dnsmasq": r'(?:--)?(?:server|local|address|ipset|nftset)\s*=\s*"?/',
    "v2fly": r"(?:domain|full|keyword|regexp|include):\s*\S+(?:\s+[@&]\S+)*$|[\w.-]+(?::|\s+)@\S",
    "surge": r"(?:(?:DOMAIN|HOST|IP6?|PROCESS|URL|USER|SRC|DST|DEST)-[A-Z0-9-]+|DOMAIN|HOST|GEOIP"
    r"|AND|OR|NOT)\s*,\s*\S",
    "clash": r"\+\.\S+$|- +\S+$",
    "adblock": r"\||@@|\[(?:adblock|adguard|autoproxy)|\S*(?:\^\|?$|\^\$|#[@?$]?#\S)|/\S+/$",
    "surge-domain-set": r"\.[\w.-]+$",
}
_MARK = re.compile("|".join(f"({pattern})" for pattern in _MARKS.values()), re.I)
# The first's reader also understands the second's lines.
_INCLUDES = (("adblock", "hosts"), ("clash", "surge"), ("clash", "surge-domain-set"))
_CONFIGURATION = re.compile(
    r"\n(?:(?:proxies|proxy-groups|proxy-providers|rule-providers|split_tunnel):"
    r"|\[(?:Interface|Proxy|General)\])"
)

_TEXT: dict[str, Callable[[str], ParsedList]] = {
    "plain": plain.read,
    "hosts": plain.read_hosts,
    "adblock": adblock.read,
    "dnsmasq": plain.read_dnsmasq,
    "v2fly": plain.read_v2fly,
    "clash": clash.read,
    "surge": clash.read_surge,
    "surge-domain-set": plain.read_domain_set,
    "sing-box": singbox.read,
}
_BINARY: dict[str, Callable[[bytes], ParsedList]] = {"mrs": packed.read_mrs, "srs": packed.read_srs}

READERS = (*_TEXT, *_BINARY)  # the names that `format:` takes


def detect(text: str) -> str:
    """Raises `ValueError` if the text is something else, or could be either of two formats."""
    text = "\n" + text
    others = [found[1][:MAX_LINE_LENGTH] for found in islice(_OTHER_LINE.finditer(text), MAX_VOTES)]
    head = "\n" + "\n".join(others)
    if _CONFIGURATION.search(head):
        raise ValueError("not a list: it is a whole configuration; use `turnout import`")
    if singbox.START.search("\n".join(others[:5])):
        return "clash" if '"payload"' in head and '"rules"' not in head else "sing-box"
    if clash.PAYLOAD.search(head):
        return "clash"
    names = list(_MARKS)
    marks = filter(None, (_MARK.match(without_comment(line)) for line in others))
    votes = Counter(names[(mark.lastindex or 0) - 1] for mark in marks)
    if not votes:
        return "plain"
    for wider, narrower in _INCLUDES:
        if votes[wider]:
            votes[wider] += votes.pop(narrower, 0)
    (first, most), *rest = votes.most_common(2)
    if len(others) < MAX_VOTES and not _is_decisive(first, head):
        bare = len(list(islice(_BARE_LINE.finditer(text), STRAY_SHARE * most + 1)))
        if bare > STRAY_SHARE * most:
            return "plain"
    for second, count in rest:
        if count * RIVAL_SHARE >= most and (count > 1 or most == 1):
            raise ValueError(
                f"its format is ambiguous: it has both {first} and {second} lines; "
                "split the file, or choose one with `format:`"
            )
    return first


def _is_decisive(format: str, head: str) -> bool:
    """v2fly reads bare names as a plain list does, and one lost exception would block too much."""
    return format == "v2fly" or (format == "adblock" and "\n@@" in head)


def read_list(data: bytes, format: str | None = None) -> tuple[str, ParsedList]:
    """The format, detected unless given, and the entries. A `ValueError` says what is wrong."""
    format = format or ("srs" if is_srs(data) else "mrs" if data.startswith(ZSTD_MAGIC) else None)
    if format is not None and format in _BINARY:
        parsed = _BINARY[format](data)
    else:
        text = decode(data)
        if not text or text.isspace():  # what a failed save or export leaves
            raise ValueError("the file is empty; if it is meant to be, put a # comment in it")
        format = format or detect(text)
        parsed = _TEXT[format](text)
    parsed.check_size()
    if parsed.skipped.count and len(parsed) == 0:
        raise ValueError(f"no entry can be used as format {format}: {parsed.skipped}")
    return format, parsed
