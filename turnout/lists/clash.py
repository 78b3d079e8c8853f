"""Clash rule providers of all three behaviours, and Surge rule lists, which share their rules."""

import re
from collections.abc import Iterator
from functools import partial

from turnout.core.conditions import any_case
from turnout.core.rules import NameKind
from turnout.lists.model import (
    MAX_ENTRIES,
    LimitError,
    ParsedList,
    add_host,
    add_name,
    add_process,
    network_of,
    wildcard_regex,
)
from turnout.lists.plain import refuse_title
from turnout.lists.text import CLEAN_NAME, read_lines

_KEY = r"""["']?(?:payload|rules)["']?[ \t]*:"""
PAYLOAD = re.compile(rf"(?:^|\{{)[ \t]*+{_KEY}", re.M | re.I)

_FLOW_PAYLOAD = re.compile(r"(?:\s|#[^\n]*+)*+(?=\[)")
_FRAME = re.compile(rf"{_KEY}|---|\.\.\.|%YAML.*", re.I)
_ITEM = re.compile(r"""-\s*(?:'([^']*)'|"((?:[^"\\]|\\.)*)"|([^'"\s].*))""")
_RULE = rf"(?:domain-suffix,{CLEAN_NAME}|domain,{CLEAN_NAME})(?:,[a-z-]++)?"
_KINDS: dict[str, NameKind] = {
    "DOMAIN": "full",
    "DOMAIN-SUFFIX": "suffix",
    "DOMAIN-KEYWORD": "keyword",
}


def read(text: str) -> ParsedList:
    """YAML, or the text form that has the items alone."""
    key = PAYLOAD.search(text)
    if key and (flow := _FLOW_PAYLOAD.match(text, key.end())):
        return _read_flow("\n" * text.count("\n", 0, flow.end()) + text[flow.end() :])
    # By line, as mihomo reads it too: many times quicker than a YAML parser.
    item = rf"(?:{_RULE}|\+\.{CLEAN_NAME}|{CLEAN_NAME})"
    kinds: tuple[NameKind, ...] = ("suffix", "full") * 2
    if not key:
        return read_lines(text, _add_text_line, item, kinds)
    common = rf"""- (?:'{item}'|{item}|"{item}")"""
    return read_lines(text, _add_yaml_line, common, kinds * 3)


def read_surge(text: str) -> ParsedList:
    return read_lines(text, _add_rule, _RULE, ("suffix", "full"))


def _add_text_line(parsed: ParsedList, entry: str) -> None:
    refuse_title(parsed, entry)
    (_add_yaml_line if entry.startswith("- ") else _add_item)(parsed, entry)


def _add_yaml_line(parsed: ParsedList, entry: str) -> None:
    if _FRAME.fullmatch(entry):
        return
    if found := _ITEM.fullmatch(entry):
        _add_item(parsed, (found[1] or found[3] or (found[2] or "").replace("\\\\", "\\")).strip())
    else:
        raise ValueError("not an item of the payload, or one with an unclosed quote")


def _read_flow(text: str) -> ParsedList:
    parsed = ParsedList()
    for count, (line, item) in enumerate(_flow_items(text)):
        if count >= MAX_ENTRIES:
            raise LimitError(f"over the limit of {MAX_ENTRIES:,} entries")
        parsed.attempt(partial(_add_item, parsed), item, line)
    return parsed


def _flow_items(text: str) -> Iterator[tuple[int, str]]:
    import yaml

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    line, is_open = 1, False
    try:
        for event in yaml.parse(text.replace("\t", " "), loader):
            line = event.start_mark.line + 1 if event.start_mark else line
            if isinstance(event, yaml.ScalarEvent):
                yield line, event.value.strip()
            elif isinstance(event, yaml.SequenceEndEvent):
                return
            elif is_open:
                raise ValueError(f"line {line}: the payload must be a list of strings")
            else:
                is_open = isinstance(event, yaml.SequenceStartEvent)
    except yaml.YAMLError:
        raise ValueError(f"the payload is truncated or not valid YAML after line {line}") from None


def _add_item(parsed: ParsedList, item: str) -> None:
    if "," in item:
        _add_rule(parsed, item)
    else:
        add_domain(parsed, item)


def add_domain(parsed: ParsedList, item: str) -> None:
    """`+.d` is a suffix, `.d` only what is below, `*` one whole label, and a bare name exact."""
    prefix = next((prefix for prefix in ("+.", ".") if item.startswith(prefix)), "")
    name = item.removeprefix(prefix)
    if "*" in name:
        if "?" in name or any("*" in label and label != "*" for label in name.split(".")):
            raise ValueError("* must stand for a whole label")
        start = {"+.": r"(?:^|\.)", ".": r"\.", "": "^"}[prefix]
        add_name(parsed, "regexp", start + wildcard_regex(name, "[^.]+") + "$")
    elif prefix:
        add_name(parsed, "suffix" if prefix == "+." else "sub", name)
    else:
        add_host(parsed, "full", name)


def _add_rule(parsed: ParsedList, rule: str) -> None:
    kind, comma, rest = rule.partition(",")
    if not comma:
        raise ValueError("not a rule such as DOMAIN-SUFFIX,example.com")
    kind = re.sub("^HOST", "DOMAIN", kind.strip().upper())  # Quantumult X's spelling
    value, *options = (part.strip() for part in rest.split(","))
    options = [option.lower() for option in options]
    if kind in _KINDS:
        add_name(parsed, _KINDS[kind], value)
    elif kind == "DOMAIN-REGEX":
        add_name(parsed, "regexp", rest.strip())
    elif kind == "DOMAIN-WILDCARD":
        add_name(parsed, "regexp", f"^{wildcard_regex(value)}$")
    elif kind in ("IP-CIDR", "IP-CIDR6", "IP6-CIDR"):
        if "src" in options:
            raise ValueError("a list cannot test the source address")
        networks = parsed.literal_networks if "no-resolve" in options else parsed.networks
        networks.append(network_of(value))
    elif kind in ("PROCESS-NAME", "PROCESS-PATH"):
        add_process(parsed, any_case(value.strip('"')))
    elif kind == "IP-ASN":
        raise ValueError("a list cannot hold an AS number: give it an asn: rule of its own")
    else:
        raise ValueError("a list holds only names, destination networks and programs")
