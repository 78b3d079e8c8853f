"""Takes the rules from a user's configuration or lists. Nothing else in them is used."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bench.arena import progress
from bench.network import FAR_SITE, PLAIN_PORT, SITE, SITE_NAME, BenchError
from bench.rules import Rule
from turnout import Facts, RuleSet, load_geoip, load_geosite
from turnout.config.lists import source_of
from turnout.config.loader import load_config
from turnout.config.model import Config
from turnout.core import rules as grammar
from turnout.core.text import printable
from turnout.lists.formats import read_list
from turnout.lists.geodata import geosite_entries
from turnout.lists.source import Source, compile_source


class _LeftOut(Exception):
    """Says why a rule cannot be given to every contender."""


def own_rules(config_file: Path | None, list_files: Sequence[Path]) -> list[Rule]:
    rules, left_out = [], Counter()
    if config_file:
        config = load_config(config_file)
        for rule in config.active.rules:
            action = rule.action_in(config.active.mode)
            blank = Rule(action if action in ("direct", "block") else "tunnel")
            try:
                rules += _translate(rule, blank, config)
            except _LeftOut as reason:
                left_out[str(reason)] += 1
    for path in list_files:
        rules += _from_list(path, None, Rule("block"))
    kept = [rule for rule in rules if not _catches_the_load(rule)]
    left_out["they would catch the benchmark's own flows"] = len(rules) - len(kept)
    for reason, count in (+left_out).items():
        progress(f"rules left out for every contender: {count:,}, since {reason}")
    if not kept:
        raise BenchError("none of your rules can be used")
    return kept


def _translate(rule: grammar.Rule, blank: Rule, config: Config) -> list[Rule]:
    places = []
    for part in grammar.parts_of(rule.condition):
        match part:
            case grammar.PortIn(ranges) if not blank.ports:
                blank = replace(blank, ports=ranges)
            case grammar.TransportIs(transport) if not blank.transport:
                blank = replace(blank, transport=transport)
            case grammar.NameIs() | grammar.AddressIn() | grammar.InSet() if not places:
                places.append(part)
            case _:
                raise _LeftOut("they test more than one destination, ports and a transport")
    match places:
        case [grammar.NameIs(kind, value)]:
            return [replace(blank, names=[(kind, value)])]
        case [grammar.AddressIn(network)]:
            return [replace(blank, networks=[str(network)])]
        case [grammar.InSet(reference)]:
            return _from_set(reference, blank, config)
    return [blank]


def _from_set(reference: str, blank: Rule, config: Config) -> list[Rule]:
    kind, _, name = reference.partition(":")
    if kind == "list":
        return _from_list(_file_of(config, reference), config.lists[name].format, blank)
    path = _file_of(config, reference)
    if kind == "geoip":
        return list(_split(blank, [], list(load_geoip(path, name).networks())))
    load_geosite(path, name)  # refuses an unknown category
    if "@" in name:
        raise _LeftOut("they filter a geosite category by attribute")
    return list(_split(blank, geosite_entries(path, name), []))


def _file_of(config: Config, reference: str) -> Path:
    if (source := source_of(config, reference)) is None:
        raise _LeftOut("their list has not been downloaded")
    return Path(source.path)


def _from_list(path: Path, format: str | None, blank: Rule) -> list[Rule]:
    members, report = compile_source(Source(str(path), format))
    if report.skipped.count:
        progress(f"{printable(str(path))}: {report.skipped}")
    parsed = read_list(path.read_bytes(), report.format)[1]
    if parsed.exceptions or parsed.owners or parsed.names.get("sub"):
        progress(f"{printable(str(path))}: its exceptions, apps and sub: names are left out")
    kinds = parsed.names.keys() - {"sub"}
    names = [(kind, name) for kind in sorted(kinds) for name in parsed.names[kind]]
    return list(_split(blank, names, list(members.networks())))


def _split(blank: Rule, names: Sequence, networks: Sequence) -> Iterator[Rule]:
    if names:
        yield replace(blank, names=names)
    if networks:
        yield replace(blank, networks=networks)


def _catches_the_load(rule: Rule) -> bool:
    if rule.transport == "udp":
        return False
    if rule.ports and not any(first <= PLAIN_PORT <= last for first, last in rule.ports):
        return False
    if not rule.names and not rule.networks:
        return True
    members = RuleSet(rule.names, rule.networks)
    return any(
        members.entries(Facts(SITE_NAME, site, PLAIN_PORT, "tcp")) for site in (SITE, FAR_SITE)
    )
