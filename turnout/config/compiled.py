"""What a configuration's rules come to: a classifier, and warnings about them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from turnout.config.errors import ConfigError, Problem
from turnout.config.files import make_folder
from turnout.config.model import Config
from turnout.config.paths import state_dir
from turnout.core.classifier import Classifier
from turnout.core.rules import default_action
from turnout.core.verdict import TUNNEL
from turnout.core.warnings import rule_warnings
from turnout.lists.loading import SetLoader
from turnout.lists.model import ListError, Loaded
from turnout.lists.source import Source


def _cache_folder() -> Path:
    folder = state_dir() / "compiled"
    with contextlib.suppress(OSError):  # without it, sets are compiled every time
        make_folder(folder)
    return folder


_loader = SetLoader(_cache_folder)


def build_classifier(config: Config, previous: Classifier | None = None) -> Classifier:
    """Returns `previous` itself if the rules and their sets are the same."""
    profile = config.active
    sets, problems = {}, []
    for reference, line, result in _load_sets(config):
        if isinstance(result, ListError):
            problems.append(Problem(config.path, line, str(result)))
        else:
            sets[reference] = result.members
    if problems:
        raise ConfigError.listing(problems)
    rules, mode = (profile.rules, profile.mode) if profile.enabled else ((), "exclusive")
    if previous and (previous.rules, previous.mode, previous.sets) == (rules, mode, sets):
        return previous
    return Classifier(rules, mode, sets)


def config_warnings(config: Config) -> list[str]:
    profile = config.active
    found = rule_warnings(profile.rules, profile.mode) if profile.enabled else []
    # Hiding a permanent rule for a while is what a temporary one is for.
    hidden = [f" is shadowed by rule {at + 1} (" for at in profile.ends]
    problems = [
        Problem(config.path, profile.lines[number - 1], text)
        for number, text in found
        if not any(phrase in text for phrase in hidden)
    ]
    for reference, first_line, result in _load_sets(config):
        if isinstance(result, Loaded) and result.report.skipped.count:
            text = f"{reference} ({_source(config, reference).path}): {result.report.skipped}"
            problems.append(Problem(config.path, first_line, text))
    if config.selected is None and (line := _tunnel_line(config)) is not None:
        text = "there is no node, so tunnel traffic will be refused: turnout node add NAME LINK"
        problems.append(Problem(config.path, line, text))
    return [str(problem) for problem in problems]


def _load_sets(config: Config) -> Iterator[tuple[str, int, Loaded | ListError]]:
    """Each set that the rules in force name, with the first line that does."""
    profile = config.active
    first_lines: dict[str, int] = {}
    if profile.enabled:
        for rule, line in zip(profile.rules, profile.lines, strict=True):
            for reference in rule.sets:
                first_lines.setdefault(reference, line)
    sources = {reference: _source(config, reference) for reference in first_lines}
    results = _loader.load(sources.values())
    return ((name, line, results[sources[name]]) for name, line in first_lines.items())


def _source(config: Config, reference: str) -> Source:
    kind, _, name = reference.partition(":")
    if kind == "list":
        return Source(str(config.lists[name].path), config.lists[name].format)
    path = config.geosite if kind == "geosite" else config.geoip
    assert path is not None, "the loader refuses a set with no file"
    return Source(str(path), kind, name)


def _tunnel_line(config: Config) -> int | None:
    """The first line that sends traffic to the tunnel."""
    profile = config.active
    if not profile.enabled or default_action(profile.mode) == TUNNEL:
        return profile.mode_line
    rules = zip(profile.rules, profile.lines, strict=True)
    return next((line for rule, line in rules if rule.action_in(profile.mode) == TUNNEL), None)
