"""What a configuration's rules come to: a classifier, and warnings about them."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from turnout.config.devices import is_held_back
from turnout.config.errors import ConfigError, Problem
from turnout.config.groups import group_warnings
from turnout.config.lists import cache_folder, file_name, origin_of, source_of, used_sets
from turnout.config.model import Config, Profile
from turnout.config.networks import circumstances_of, networks_used
from turnout.config.own_ports import own_port_warnings
from turnout.config.subscriptions import member_warnings
from turnout.core.addresses import as_address
from turnout.core.circumstances import Circumstances
from turnout.core.classifier import Classifier
from turnout.core.networks import UNIDENTIFIED, Attachment
from turnout.core.private import is_private_host
from turnout.core.rules import NameIs, OwnerIs, Rule, default_action, parts_of
from turnout.core.sets import RuleSet
from turnout.core.verdict import BLOCK, TUNNEL, Mode
from turnout.core.warnings import RuleWarning, rule_warnings
from turnout.lists.loading import SetLoader
from turnout.lists.model import ListError, Loaded
from turnout.nodes.wireguard import WireGuard
from turnout.storage.downloads import DownloadCache

_loader = SetLoader(cache_folder)


def build_classifier(
    config: Config, previous: Classifier | None = None, *, unattended: bool = False
) -> Classifier:
    """`load_sets` and `classifier_for` in one, for a caller that resolves no names."""
    sets = load_sets(config, previous.sets if previous else {}, unattended=unattended)
    return classifier_for(config, sets, previous)


def load_sets(
    config: Config, before: Mapping[str, RuleSet | None], *, unattended: bool = False
) -> dict[str, RuleSet | None]:
    """The sets of the rules and of `dns.names`, with None for one that has not arrived.

    When `unattended`, nobody is there to mend an error: a download that lacks a set leaves it
    unknown, and a file that has gone bad leaves its set as it was `before`.
    """
    sets: dict[str, RuleSet | None] = {}
    problems = []
    for reference, line, result in _load_sets(config):
        if not isinstance(result, ListError):
            sets[reference] = None if result is None else result.members
        elif unattended and reference in before:
            sets[reference] = before[reference]
        elif isinstance(origin_of(config, reference), DownloadCache) and (
            unattended or (reference in before and before[reference] is None)
        ):
            sets[reference] = None
        else:
            problems.append(Problem(config.path, line, str(result)))
    if problems:
        raise ConfigError.listing(problems)
    return sets


def classifier_for(
    config: Config,
    loaded: Mapping[str, RuleSet | None],
    previous: Classifier | None = None,
    attachment: Attachment = UNIDENTIFIED,
) -> Classifier:
    """Returns `previous` itself if the rules, their sets and those in force are the same."""
    profile = config.active
    rules, mode = (profile.rules, profile.mode) if profile.enabled else ((), "exclusive")
    sets = {name: loaded.get(name) for rule in rules for name in rule.sets}
    wanted = rules, mode, sets, config.untunnelled_actions()
    if previous and _device_members(previous.rules) != _device_members(rules):
        previous = None
    if previous and (previous.rules, previous.mode, previous.sets, previous.aliases) == wanted:
        return previous.under(circumstances_of(config, attachment))
    return classifier_of(*wanted, circumstances_of(config, attachment))


def _device_members(rules: Sequence[Rule]) -> list[object]:
    return [device.members for rule in rules for device in rule.devices]


def classifier_of(
    rules: Sequence[Rule],
    mode: Mode,
    sets: Mapping[str, RuleSet | None],
    aliases: Mapping[str, str],
    circumstances: Circumstances,
) -> Classifier:
    """Skips each rule that blocks by a set that is not loaded, since it would block everything."""
    skipped = {
        number
        for number, rule in enumerate(rules, 1)
        if BLOCK in (rule.action, aliases.get(rule.action_in(mode)))
        and any(sets.get(name) is None for name in rule.sets)
    }
    return Classifier(rules, mode, sets, skipped, aliases, circumstances)


def profile_warnings(profile: Profile) -> list[RuleWarning]:
    """What is wrong with the profile's rules. It loads no list."""
    found = rule_warnings(profile.rules, profile.mode) if profile.enabled else []
    # Hiding a permanent rule for a while is what a temporary one is for.
    temporary = {at + 1 for at in profile.ends}
    rules = profile.rules
    return [
        warning
        for warning in found
        if (by := warning.shadowed_by) not in temporary
        and not (by and is_held_back(rules[warning.number - 1], rules[by - 1]))
    ]


def config_warnings(config: Config) -> list[str]:
    profile = config.active
    problems = [
        Problem(config.path, profile.lines[warning.number - 1], warning.text)
        for warning in profile_warnings(profile)
    ]
    problems += _set_problems(config)
    problems += _resolver_problems(config)
    problems += _passed_over_servers(config)
    if sys.platform != "linux" and (names := networks_used(config)):
        text = f"networks can be identified only on Linux, so network:{names[0]} stays unknown"
        problems.append(Problem(config.path, profile.mode_line, text))
    if config.selected is None and (line := _tunnel_line(config)) is not None:
        text = "there is no node, so tunnel traffic will be refused: turnout node add NAME LINK"
        problems.append(Problem(config.path, line, text))
    return (
        [str(problem) for problem in problems]
        + member_warnings(config)
        + own_port_warnings(config)
        + group_warnings(config)
    )


def _passed_over_servers(config: Config) -> Iterator[Problem]:
    """A company's list has its own resolver, which tunnelled names must not reach."""
    profile = config.active
    if not profile.enabled or default_action(profile.mode) != TUNNEL:
        return
    routed = {name for rule in profile.rules for name in rule.sets}
    for each in config.dns.sets:
        is_private = any(is_private_host(server.host) for server in each.servers if server.host)
        if is_private and each.reference.startswith("list:") and each.reference not in routed:
            text = (
                f"the names of {each.reference} take the tunnel, so its private DNS server is not"
                f" asked; to use it, add the rule `{each.reference} -> direct`"
            )
            yield Problem(config.path, each.line, text)


def _set_problems(config: Config) -> Iterator[Problem]:
    stale = set()
    for reference, line, result in _load_sets(config):
        origin = origin_of(config, reference)
        error = origin.record().error if isinstance(origin, DownloadCache) else None
        if result is None:
            why = f" ({error})" if error else ""
            text = (
                f"{reference} has not been fetched{why}: {_effect_until_fetched(config, reference)}"
            )
            yield Problem(config.path, line, text)
        elif isinstance(result, ListError):
            yield Problem(config.path, line, f"{reference} cannot be loaded: {result}")
        else:
            if result.report.skipped.count:
                place = "" if isinstance(origin, DownloadCache) else f" ({origin})"
                yield Problem(config.path, line, f"{reference}{place}: {result.report.skipped}")
            if reference.startswith(("list:", "asn:")) and len(result.members) == 0:
                yield Problem(config.path, line, f"{reference} is empty, so it matches nothing")
            if error and (name := file_name(reference)) not in stale:
                stale.add(name)
                text = f"{name} could not be updated, so the old copy is in use: {error}"
                yield Problem(config.path, line, text)


def _effect_until_fetched(config: Config, reference: str) -> str:
    users = [(n, rule) for n, rule in enumerate(config.active.rules, 1) if reference in rule.sets]
    blocking = [
        n for n, r in users if config.follow_choices(r.action_in(config.active.mode)) == BLOCK
    ]
    effects = [f"rule {n} is skipped and blocks nothing" for n in blocking]
    if len(effects) < len(users):
        effects.append("whatever it might match takes the most protective route")
    if any(each.reference == reference for each in config.dns.sets):
        effects.append("its names are asked of their route's usual servers")
    return "; ".join(effects)


def _load_sets(config: Config) -> Iterator[tuple[str, int, Loaded | ListError | None]]:
    """Each set in use, the first line that names it, and None if it has not been fetched."""
    first_lines = used_sets(config)
    sources = {reference: source_of(config, reference) for reference in first_lines}
    results = _loader.load(filter(None, sources.values()))
    for reference, line in first_lines.items():
        source, origin = sources[reference], origin_of(config, reference)
        result = None if source is None else results[source]
        if source and isinstance(result, ListError) and isinstance(origin, DownloadCache):
            named = str(result).replace(source.path, f"the download of {file_name(reference)}")
            result = None if origin.drop_if_damaged() else ListError(named)
        yield reference, line, result


def _resolver_problems(config: Config) -> Iterator[Problem]:
    """The WireGuard nodes that are sent names, and have no DNS server within their reach."""
    profile, lines = config.active, {}
    if not profile.enabled or default_action(profile.mode) == TUNNEL:
        lines[config.follow_choices(TUNNEL)] = profile.mode_line
    for rule, line in zip(profile.rules, profile.lines, strict=True) if profile.enabled else ():
        action = rule.action_in(profile.mode)
        if any(isinstance(test, NameIs | OwnerIs) for test in parts_of(rule.condition)):
            lines.setdefault(config.follow_choices(action), line)
    exceptions = [server.host for server in config.dns.exception_servers]
    for name, node in config.nodes.items():
        if name in lines and isinstance(node, WireGuard):
            hosts = node.dns_servers or [server.host for server in config.dns.tunnel]
            addresses = list(map(as_address, [*hosts, *exceptions]))
            if not any(address is None or node.reaches(address) for address in addresses):
                text = (
                    f"no name can be resolved through {name}, since its AllowedIPs leave out "
                    f"{', '.join(hosts)}: name a server within them as its DNS, or in dns.names"
                )
                yield Problem(config.path, lines[name], text)


def _tunnel_line(config: Config) -> int | None:
    """The first line that sends traffic to the tunnel."""
    profile = config.active
    if not profile.enabled or default_action(profile.mode) == TUNNEL:
        return profile.mode_line
    rules = zip(profile.rules, profile.lines, strict=True)
    return next((line for rule, line in rules if rule.action_in(profile.mode) == TUNNEL), None)
