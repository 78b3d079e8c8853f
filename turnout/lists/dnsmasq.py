"""dnsmasq options that name domains between slashes."""

import re

from turnout.core.names import normalise_name
from turnout.lists.entries import add_name, wildcard_regex
from turnout.lists.model import LimitError, ParsedList
from turnout.lists.text import CLEAN_NAME, read_lines

_OPTION = re.compile(r'(?:--)?(server|local|address|ipset|nftset)\s*=\s*"?/(.*)/([^/]*)', re.I)


def read(text: str) -> ParsedList:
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
