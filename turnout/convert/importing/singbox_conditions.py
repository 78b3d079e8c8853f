"""sing-box's conditions. Fields fall into groups: all groups must hold, and any field of each."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from turnout.convert.importing import values
from turnout.convert.importing.documents import parse_json
from turnout.convert.importing.fields import Fields, items, mapping, shown, text, texts
from turnout.convert.importing.findings import Findings
from turnout.convert.importing.logic import (
    ALWAYS,
    NEVER,
    UNKNOWN,
    Expression,
    Holds,
    Opposite,
    both,
    either,
)
from turnout.core.rules import InSet, NameKind

MAX_NESTING = 32

_NAME_KINDS: dict[str, NameKind] = {
    "domain": "full",
    "domain_suffix": "suffix",
    "domain_keyword": "keyword",
    "domain_regex": "regexp",
}
_OWNERS = {"process_name": "process", "process_path": "process", "user": "user", "user_id": "user"}
_GROUPS = {
    **dict.fromkeys((*_NAME_KINDS, "geosite", "geoip", "ip_cidr", "ip_is_private"), "destination"),
    **dict.fromkeys(("source_ip_cidr", "source_ip_is_private", "source_geoip"), "source"),
    "port_range": "port",
}
_ACTION_KEYS = (
    *("type", "invert", "action", "outbound", "method", "no_drop", "sniffer", "timeout"),
    *("strategy", "server", "disable_cache", "rewrite_ttl", "client_subnet"),
    *("udp_timeout", "udp_connect", "udp_disable_domain_unmapping"),
    *("network_strategy", "fallback_delay", "override_address", "override_port"),
    *("tls_fragment", "tls_record_fragment", "tls_fragment_fallback_delay"),
)

Groups = dict[str, list[Expression]]


class Conditions:
    def __init__(self, found: Findings, inbounds: set[str], mode: str, sets: list[Fields]) -> None:
        self._found, self._inbounds, self._mode = found, inbounds, mode
        self._sets = {text(each.get("tag")): each for each in sets}
        self.resolved: Expression = NEVER  # the flows whose names have been looked up so far

    def read(self, rule: Fields, place: str, depth: int = 0) -> Expression:
        if depth > MAX_NESTING:
            raise ValueError(f"is nested more than {MAX_NESTING} deep")
        if rule.get("type") == "logical":
            if rule.get("mode") not in ("and", "or") or not rule.get("rules"):
                raise ValueError("a logical rule needs rules, and the mode `and` or `or`")
            parts = (
                self.read(mapping(each, "a rule"), f"{place}.rules[{index}]", depth + 1)
                for index, each in enumerate(items(rule["rules"]))
            )
            condition = both(parts) if rule["mode"] == "and" else either(parts)
        else:
            groups = self._groups(rule, place)
            tags = texts(rule.get("rule_set"))
            with_sets = [self._with_set(groups, tag, place, depth) for tag in tags]
            condition = either(with_sets) if tags else _all_groups(groups)
        return Opposite(condition) if rule.get("invert") else condition

    def _groups(self, rule: Fields, place: str) -> Groups:
        groups: Groups = defaultdict(list)
        for key, value in rule.items():
            if key not in (*_ACTION_KEYS, "rule_set") and items(value) and value is not False:
                group = groups[_GROUPS.get(key, key)]
                group.append(UNKNOWN)
                with self._found.part(f"{place}.{key}"):
                    group[-1] = self._field(key, texts(value), f"{place}.{key}")
        return groups

    def _field(self, key: str, written: list[str], place: str) -> Expression:
        any_value = partial(values.any_value, self._found, place, written)
        match key:
            case _ if key in _NAME_KINDS:
                return any_value(partial(_name, _NAME_KINDS[key]))
            case _ if key in _OWNERS:
                return any_value(partial(values.prefixed, _OWNERS[key]))
            case "process_path_regex":
                return any_value(values.program_pattern)
            case "geosite":
                return any_value(partial(values.prefixed, "geosite"))
            case "geoip":
                return self._address(lambda given: any_value(partial(_country, given=given)))
            case "ip_cidr":
                return self._address(lambda given: any_value(partial(values.network, given=given)))
            case "ip_is_private":
                return self._address(partial(values.networks, values.NOT_PUBLIC))
            case "ip_version" if written in (["4"], ["6"]):
                return values.network("0.0.0.0/0" if written == ["4"] else "::/0", given=True)
            case "source_ip_cidr":
                return any_value(partial(values.prefixed, "from"))
            case "source_ip_is_private":
                return values.sources(values.NOT_PUBLIC)
            case "port" | "port_range":
                closed = (re.sub(":$", ":65535", re.sub("^:", "0:", each)) for each in written)
                return values.ports(each.replace(":", "-") for each in closed)
            case "network":
                return values.transports(written)
            case "clash_mode":
                self._found.note(place, f"is read for the mode {shown(self._mode)} alone")
                return ALWAYS if written[0].lower() == self._mode.lower() else NEVER
            case "inbound":
                if self._inbounds and self._inbounds <= set(written):
                    return ALWAYS
                raise ValueError("rules cannot tell listeners apart")
        raise ValueError("Turnout has no such condition")

    def _address(self, test: Callable[[bool], Expression]) -> Expression:
        """A name has no address until a `resolve` action has been reached."""
        if self.resolved in (ALWAYS, NEVER):
            return test(self.resolved == NEVER)
        return either([test(True), both([self.resolved, test(False)])])

    def _with_set(self, groups: Groups, tag: str, place: str, depth: int) -> Expression:
        """A set of one plain rule lends its fields to the groups; any other is a further group."""
        with self._found.part(place := f"{place}.rule_set ({tag})"):
            if tag not in self._sets:
                raise ValueError("there is no such rule set")
            rules = self._rules_of(tag, self._sets[tag])
            if isinstance(rules, str):
                more = {"destination": [self._listed(tag, rules, place)]}
            elif len(rules) == 1 and not {"rules", "invert", "rule_set"} & rules[0].keys():
                more = self._groups(rules[0], place)
            else:
                more = {"rule_set": [self.read(rule, place, depth + 1) for rule in rules]}
            shared = {*_GROUPS.values()} & groups.keys() & more.keys()
            apart = [v for side in (groups, more) for k, v in side.items() if k not in shared]
            return both(map(either, [*(groups[key] + more[key] for key in shared), *apart]))
        return UNKNOWN

    def _rules_of(self, tag: str, entry: Fields) -> list[Fields] | str:
        """The set's rules, or the name of the list that stands for it."""
        if entry.get("type") == "remote":
            return self._found.add_url(tag, text(entry.get("url")))
        if entry.get("type") == "local":
            data = self._found.read_beside(text(entry.get("path")))
            if data.startswith(b"SRS"):
                return self._found.add_copy(tag, data, f"route.rule_set ({tag})")
            entry = mapping(parse_json(data.decode("utf-8-sig", "replace")), "a rule set")
        return [mapping(rule, "a rule") for rule in items(entry.get("rules"))]

    def _listed(self, tag: str, name: str, place: str) -> Expression:
        test, entry = InSet(f"list:{name}"), self._sets[tag]
        source = f"{tag} {text(entry.get('url') or entry.get('path')).rpartition('/')[2]}".lower()
        if "geoip" in source:
            return self._address(partial(Holds, test))
        if self.resolved != ALWAYS and "geosite" not in source:
            self._found.note(place, "if it holds networks, names are looked up to test them")
        return Holds(test)


def _all_groups(groups: Groups) -> Expression:
    return both(map(either, groups.values()))


def _name(kind: NameKind, value: str) -> Expression:
    if kind != "regexp" and value != value.lower():
        raise values.NeverMatchesError("sing-box compares it with names in lower case")
    return values.name(kind, value)


def _country(code: str, given: bool) -> Expression:
    if code == "private":
        return values.networks(values.NOT_PUBLIC, given)
    return values.prefixed("geoip", code, given)
