"""Which reader a list's contents go to."""

from collections.abc import Callable

from turnout.lists import adblock, clash, dnsmasq, hosts, mrs, plain, singbox, srs
from turnout.lists.detect import detect
from turnout.lists.model import ParsedList
from turnout.lists.signatures import ZSTD_MAGIC, is_srs
from turnout.lists.text import decode

_TEXT: dict[str, Callable[[str], ParsedList]] = {
    "plain": plain.read,
    "hosts": hosts.read,
    "adblock": adblock.read,
    "dnsmasq": dnsmasq.read,
    "v2fly": plain.read_v2fly,
    "clash": clash.read,
    "surge": clash.read_surge,
    "surge-domain-set": plain.read_domain_set,
    "sing-box": singbox.read,
}
_BINARY: dict[str, Callable[[bytes], ParsedList]] = {"mrs": mrs.read, "srs": srs.read}

READERS = (*_TEXT, *_BINARY)  # the names that `format:` takes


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
