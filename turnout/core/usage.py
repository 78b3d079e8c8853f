"""How often each application and each name was connected from or to."""

from msgspec import Struct


class Tally(Struct):
    flows: int = 0
    unmatched: int = 0  # those that no rule matched


class Usage(Struct, kw_only=True):
    apps: dict[str, Tally] = {}  # by id, else by the program's name
    names: dict[str, Tally] = {}
