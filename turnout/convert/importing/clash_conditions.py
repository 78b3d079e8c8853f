"""Clash's conditions, written `TYPE,value`, and its rule providers."""

import re
from collections.abc import Callable
from functools import partial

from turnout.convert.importing import values
from turnout.convert.importing.fields import Fields, mapping, shown, text, texts
from turnout.convert.importing.findings import Findings
from turnout.convert.importing.logic import UNKNOWN, Expression, Holds, Opposite, both, either
from turnout.core.rules import InSet, NameKind

MAX_NESTING = 32

_NAME_KINDS: dict[str, NameKind] = {
    "DOMAIN": "full",
    "DOMAIN-SUFFIX": "suffix",
    "DOMAIN-KEYWORD": "keyword",
}
_PREFIXES = {
    "GEOSITE": "geosite",
    "SRC-IP-CIDR": "from",
    "PROCESS-NAME": "process",
    "PROCESS-PATH": "process",
    "UID": "user",
}
_WITH_COMMAS = ("AND", "OR", "NOT", "DOMAIN-REGEX", "PROCESS-PATH-REGEX", "PROCESS-NAME-REGEX")


def split_rule(line: str, has_target: bool) -> tuple[str, str, str, list[str]]:
    """The type, the value, the target and the options."""
    kind, *rest = (part.strip() for part in line.split(","))
    kind = kind.upper()
    if kind in ("MATCH", "FINAL"):
        rest.insert(0, "")
    elif kind in _WITH_COMMAS:
        last = len(rest) - has_target
        rest = [",".join(rest[:last]), *rest[last:]]
    if len(rest) < 1 + has_target:
        raise ValueError("a rule is written TYPE,value,target")
    return kind, rest[0], rest[1] if has_target else "", rest[1 + has_target :]


class Conditions:
    def __init__(self, found: Findings, providers: Fields) -> None:
        self._found, self._providers = found, providers
        # Clash keeps an address once it has looked it up, so `no-resolve` counts only until then.
        self._resolved = False

    def read(self, kind: str, value: str, options: list[str], place: str, depth: int) -> Expression:
        try:
            return self._read(kind, value, options, place, depth)
        except values.NeverMatchesError as error:
            self._found.ignore(place, f"{shown(value)} never matches there: {error}")
            return either([])
        except ValueError as error:
            self._found.refuse(place, f"{shown(f'{kind},{value}')}: {error}")
            return UNKNOWN

    def _read(
        self, kind: str, value: str, options: list[str], place: str, depth: int
    ) -> Expression:
        if depth > MAX_NESTING:
            raise ValueError(f"is nested more than {MAX_NESTING} deep")
        if "src" in options:
            if not kind.startswith("IP-CIDR"):
                raise ValueError("a source can only be matched by its network")
            kind = "SRC-IP-CIDR"
        match kind:
            case "MATCH" | "FINAL":
                return both([])
            case "AND" | "OR" | "NOT":
                parts = [self._nested(each, place, depth) for each in _operands(value)]
                if kind == "NOT" and len(parts) != 1:
                    raise ValueError("NOT takes one rule")
                if kind == "NOT":
                    return Opposite(parts[0])
                return both(parts) if kind == "AND" else either(parts)
            case "DOMAIN-SUFFIX" if value.startswith("."):
                raise values.NeverMatchesError("Clash puts a dot before it itself")
            case _ if kind in _NAME_KINDS:
                return values.name(_NAME_KINDS[kind], value.lower())
            case _ if kind in _PREFIXES:
                return values.prefixed(_PREFIXES[kind], value)
            case "DOMAIN-REGEX":
                return values.name("regexp", value if value == value.lower() else f"(?i){value}")
            case "DOMAIN-WILDCARD":
                pattern = re.escape(value.lower()).replace(r"\*", ".*").replace(r"\?", ".")
                return values.name("regexp", f"^{pattern}$")
            case "PROCESS-PATH-REGEX":
                return values.program_pattern(value)
            case "IP-CIDR" | "IP-CIDR6":
                return values.network(value, self._given(options, depth))
            case "GEOIP" if value.lower() in ("lan", "private"):
                ranges = values.NOT_PUBLIC if value.lower() == "lan" else values.GEOIP_PRIVATE
                return values.networks(ranges, self._given(options, depth))
            case "GEOIP":
                return values.prefixed("geoip", value, self._given(options, depth))
            case "DST-PORT":
                return values.ports(value.split("/"))
            case "NETWORK":
                return values.transports([value])
            case "RULE-SET":
                return self._provided(value, options, place, depth)
        raise ValueError("Turnout has no such condition")

    def _given(self, options: list[str], depth: int) -> bool:
        if "no-resolve" in options:
            return not self._resolved
        self._resolved |= depth == 0
        return False

    def _nested(self, line: str, place: str, depth: int, more: tuple[str, ...] = ()) -> Expression:
        kind, value, _, options = split_rule(line, has_target=False)
        return self.read(kind, value, [*options, *more], place, depth + 1)

    def _provided(self, tag: str, options: list[str], place: str, depth: int) -> Expression:
        if tag not in self._providers:
            raise ValueError("there is no such rule provider")
        found, provider = self._found, mapping(self._providers[tag], "a provider")
        behaviour = text(provider.get("behavior")).lower()
        given = behaviour == "ipcidr" and self._given(options, depth)
        if provider.get("type") == "inline":
            readers: dict[str, Callable[[str], Expression]] = {
                "domain": _pattern,
                "ipcidr": partial(values.network, given=given),
            }
            nested = partial(self._nested, place=place, depth=depth, more=tuple(options))
            read = readers.get(behaviour, nested)
            return values.any_value(found, place, texts(provider.get("payload")), read)
        if behaviour == "classical" and "no-resolve" in options:
            found.note(place, "names are looked up for the networks in it that allow that")
        # Without the format, a bare name would be read as a suffix, where Clash means it exactly.
        format = "clash" if behaviour == "domain" and provider.get("format") == "text" else None
        if provider.get("type") == "http":
            name = found.add_url(tag, text(provider.get("url")), format)
        else:
            name = found.add_copy(tag, found.read_beside(text(provider.get("path"))), place, format)
        return Holds(InSet(f"list:{name}"), given)


def _operands(value: str) -> list[str]:
    """`((A),(B))` holds A and B."""
    operands, depth, start = [], 0, 0
    for index, character in enumerate(value):
        if character == "(":
            depth += 1
            start = index + 1 if depth == 2 else start
        elif character == ")":
            depth -= 1
            if depth == 1:
                operands.append(value[start:index])
    if depth or not operands:
        raise ValueError("its rules are written ((TYPE,value),(TYPE,value))")
    return operands


def _pattern(value: str) -> Expression:
    value = value.lower()
    if "*" in value:
        start = {"+": r"(^|\.)", ".": r"\."}.get(value[0], "^")
        return values.name(
            "regexp", start + re.escape(value.lstrip("+.")).replace(r"\*", "[^.]+") + "$"
        )
    if value.startswith(("+.", ".")):
        return values.name("suffix", value.removeprefix("+."))
    return values.name("full", value)
