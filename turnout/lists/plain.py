"""One name, address or network on each line. A name covers all names below it, as in a rule."""

import re

from turnout.core.conditions import parse_name
from turnout.core.names import MAX_NAME_LENGTH
from turnout.core.sets import Prefix, as_prefix
from turnout.lists.model import ParsedList
from turnout.lists.text import lines_of

_CLEAN_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}+\.)*+[a-z][a-z0-9_-]{0,62}")
_COMMENT = re.compile(r"(?:^|\s)#")  # elsewhere a # is syntax, as in `example.com##.banner`
_ADDRESS_LIKE = re.compile(r"(?:[0-9.]+|\[?[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*\]?)(?:/[0-9.]+)?", re.I)
_FOREIGN = re.compile(r"[\s:/,;|^$@!#=]")


def read(data: bytes) -> ParsedList:
    names: list[str] = []
    parsed = ParsedList(names={"suffix": names})
    for number, line in enumerate(lines_of(data), 1):
        if _CLEAN_NAME.fullmatch(line) and len(line) <= MAX_NAME_LENGTH:
            names.append(line)
        elif entry := _COMMENT.split(line.lstrip("\ufeff"), 1)[0].strip():
            try:
                if _ADDRESS_LIKE.fullmatch(entry):
                    parsed.networks.append(_network(entry))
                elif _FOREIGN.search(entry):
                    raise ValueError("not a plain name, address or network")
                else:
                    names.append(parse_name(entry).value)
            except ValueError as error:
                parsed.skipped.add(number, entry, str(error))
    return parsed


def _network(text: str) -> Prefix:
    packed, length = as_prefix(text)
    if length > 8 * len(packed):
        raise ValueError("the prefix is longer than the address")
    return packed, length
