"""The values of a rule's fields, as tests. A long run of them becomes a list."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from turnout.config.edits import AddList
from turnout.convert.importing.fields import shown
from turnout.convert.importing.findings import Findings, ForeignRule
from turnout.convert.importing.logic import ALWAYS, NEVER, UNKNOWN, Expression, Holds, either
from turnout.core.addresses import as_address
from turnout.core.conditions import PREFIXES, parse_network, parse_source
from turnout.core.names import normalise_name
from turnout.core.rules import AddressIn, InSet, NameIs, NameKind, TransportIs
from turnout.core.verdict import DIRECT
from turnout.lists.singbox import name_field

MAX_INLINE_VALUES = 24

NO_CAPTURE_SPLIT = "left out: all traffic meets the rules, so write this split as rules"

# What the `private` code of the v2fly address database holds.
GEOIP_PRIVATE = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
    *("172.16.0.0/12", "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16"),
    *("198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3"),
    *("::/127", "fc00::/7", "fe80::/10", "ff00::/8"),
)
# What sing-box and mihomo call private without a database.
NOT_PUBLIC = (
    *("0.0.0.0/32", "10.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
    *("192.168.0.0/16", "224.0.0.0/4", "::/127", "fc00::/7", "fe80::/10", "ff00::/8"),
)


class NeverMatchesError(ValueError):
    """The home tool accepts the value, and no flow meets it."""


def any_value(
    found: Findings, place: str, values: Iterable[str], read: Callable[[str], Expression]
) -> Expression:
    choices: list[Expression] = []
    for value in values:
        try:
            choices.append(read(value))
        except NeverMatchesError as error:
            found.ignore(place, f"{shown(value)} never matches there: {error}")
        except ValueError as error:
            found.refuse(place, f"{shown(value)}: {error}")
            choices.append(UNKNOWN)
    return either(_packed(found, choices))


def name(kind: NameKind, value: str) -> Expression:
    if kind == "regexp":
        return prefixed("regexp", value)
    if not re.fullmatch(r"[\w.-]+", value, re.ASCII):
        raise NeverMatchesError("it is compared letter by letter with a host name in ASCII")
    if kind == "keyword":
        return prefixed("keyword", value)
    if kind == "suffix" and value.startswith("."):
        kind, value = "sub", value[1:]
    if value.startswith(".") or value.endswith(".") or as_address(value):
        raise NeverMatchesError("no host name is written like that")
    return Holds(NameIs(kind, normalise_name(value)))


def prefixed(prefix: str, value: str, given: bool = False) -> Holds:
    if not value.isprintable():
        raise ValueError("has a control character")
    parse = parse_source if prefix == "from" else PREFIXES[prefix]  # no other tool names a device
    return Holds(parse(value), given)


def network(value: str, given: bool) -> Holds:
    return Holds(AddressIn(parse_network(value.strip())), given)


def networks(values: Iterable[str], given: bool) -> Expression:
    return either(network(value, given) for value in values)


def bypass(found: Findings, place: str, written: list[str]) -> None:
    """Adds a rule for the networks that the tool leaves out of its capture."""
    tests = any_value(found, place, written, lambda each: network(each, given=True))
    found.rules.append(ForeignRule(place, tests, DIRECT))


def sources(values: Iterable[str]) -> Expression:
    return either(prefixed("from", value) for value in values)


def ports(ranges: Iterable[str], prefix: str = "port") -> Expression:
    """No flow has port 0, with which "any port" is often begun."""
    written = [each.replace(" ", "") for each in ranges]
    wanted = [re.sub("^0-", "1-", each) for each in written if each not in ("", "0", "0-0")]
    if not wanted:
        return NEVER
    test = prefixed(prefix, ",".join(wanted))
    return ALWAYS if str(test.part) == f"{prefix}:1-65535" else test


def transports(values: Iterable[str]) -> Expression:
    wanted = {value.strip().lower() for value in values}
    if wanted == {"icmp"}:
        raise NeverMatchesError("rules here are for TCP and UDP")
    wanted.discard("icmp")
    if unknown := wanted - {"tcp", "udp"}:
        raise ValueError(f"rules tell only tcp from udp, not {shown(min(unknown))}")
    if len(wanted) == 1:
        return Holds(TransportIs("tcp" if "tcp" in wanted else "udp"))
    return ALWAYS


def program_pattern(pattern: str) -> Expression:
    """A pattern for a program's path, if it spells one path or one folder."""
    plain = re.fullmatch(r"\^((?:[^\\.*+?()\[\]{}|^$]|\\[^\w])+)(\$|\.[*+]\$?)?", pattern)
    path = re.sub(r"\\(.)", r"\1", plain[1]) if plain else ""
    if not plain or path.endswith(("/", "\\")) == (plain[2] == "$"):
        raise ValueError("a program is matched by name, path or folder, not by a pattern")
    return prefixed("process", path)


def _packed(found: Findings, choices: list[Expression]) -> list[Expression]:
    kept: list[Expression] = []
    runs: dict[tuple[type, bool], list[Holds]] = defaultdict(list)
    for choice in choices:
        if isinstance(choice, Holds) and isinstance(choice.part, NameIs | AddressIn):
            runs[type(choice.part), choice.given].append(choice)
        else:
            kept.append(choice)
    packed: list[Expression] = []
    for (kind, given), run in runs.items():
        if len(run) <= MAX_INLINE_VALUES:
            packed += run
        else:
            copy = AddList("", contents=_list_of(run))
            listed = found.add_list("names" if kind is NameIs else "networks", copy)
            packed.append(Holds(InSet(f"list:{listed}"), given))
    return packed + kept


def _list_of(run: list[Holds]) -> bytes:
    """As a sing-box rule set, the format that has every kind of name."""
    rule: dict[str, list[str]] = defaultdict(list)
    for part in (each.part for each in run):
        if isinstance(part, NameIs):
            field, value = name_field(part.kind, part.value)
            rule[field].append(value)
        elif isinstance(part, AddressIn):
            rule["ip_cidr"].append(str(part.network))
    return json.dumps({"version": 1, "rules": [rule]}, indent=1).encode()
