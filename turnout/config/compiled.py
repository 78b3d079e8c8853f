"""What a configuration's rules come to: a classifier, and warnings about them."""

from pathlib import Path

from turnout.config.errors import ConfigError, Problem
from turnout.config.model import Config
from turnout.core.classifier import Classifier
from turnout.core.rules import default_action
from turnout.core.verdict import TUNNEL
from turnout.core.warnings import rule_warnings
from turnout.lists.geodata import ListError, load_geoip, load_geosite


def build_classifier(config: Config) -> Classifier:
    profile = config.active
    if not profile.enabled:
        return Classifier((), "exclusive", {})
    first_lines: dict[str, int] = {}
    for rule, line in zip(profile.rules, profile.lines, strict=True):
        for reference in rule.sets:
            first_lines.setdefault(reference, line)
    sets, problems = {}, []
    for reference, line in first_lines.items():
        kind, _, name = reference.partition(":")
        load = load_geosite if kind == "geosite" else load_geoip
        try:
            sets[reference] = load(_set_file(config, kind), name)
        except ListError as error:
            problems.append(Problem(config.path, line, str(error)))
    if problems:
        raise ConfigError.listing(problems)
    return Classifier(profile.rules, profile.mode, sets)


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
    if config.selected is None and (line := _tunnel_line(config)) is not None:
        text = "there is no node, so tunnel traffic will be refused: turnout node add NAME LINK"
        problems.append(Problem(config.path, line, text))
    return [str(problem) for problem in problems]


def _set_file(config: Config, kind: str) -> Path:
    path = config.geosite if kind == "geosite" else config.geoip
    assert path is not None, "the loader refuses a set with no file"
    return path


def _tunnel_line(config: Config) -> int | None:
    """The first line that sends traffic to the tunnel."""
    profile = config.active
    if not profile.enabled or default_action(profile.mode) == TUNNEL:
        return profile.mode_line
    rules = zip(profile.rules, profile.lines, strict=True)
    return next((line for rule, line in rules if rule.action_in(profile.mode) == TUNNEL), None)
