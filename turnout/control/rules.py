"""The rules as the front ends show them. Nothing here needs a daemon, the disk or the network."""

from collections.abc import Mapping
from itertools import islice

from turnout.config import summary
from turnout.config.compiled import profile_warnings
from turnout.config.groups import RouteNames
from turnout.config.model import Config, Profile
from turnout.config.networks import circumstances_of
from turnout.config.profiles import BUILT_IN_ACTIONS, DEFAULT_PROFILE, Scope
from turnout.config.rule_edits import new_rule
from turnout.control.messages import RuleCheck, RuleDraft, RuleRow, Rules
from turnout.control.outline import off_infos, rule_infos
from turnout.core.grammar import RuleError
from turnout.core.networks import UNIDENTIFIED, Attachment
from turnout.core.rules import Rule, default_action
from turnout.core.verdict import TUNNEL
from turnout.core.warnings import warnings_around

MAX_DRAFT_WARNINGS = 10


def rules_of(
    config: Config,
    hits: Mapping[str | None, int] | None = None,
    attachment: Attachment = UNIDENTIFIED,
) -> Rules:
    """`hits` is keyed by a rule's text, and by None for the default."""
    profile, unclaimed = config.active, dict(hits or {})
    rows = rule_infos(profile, RuleRow, circumstances_of(config, attachment))
    for row in rows:
        row.hits = unclaimed.pop(row.rule, 0)  # of two that are the same, only the first matches
    for warning in profile_warnings(profile):
        rows[warning.number - 1].warnings.append(warning.text)
    return Rules(
        revision=config.revision,
        profile=config.profile or DEFAULT_PROFILE,
        enabled=profile.enabled,
        mode=profile.mode,
        rules=rows,
        off=off_infos(profile),
        default=default_action(profile.mode) if profile.enabled else TUNNEL,
        default_hits=unclaimed.get(None, 0),
        actions=[*BUILT_IN_ACTIONS, *config.nodes, *config.groups],
    )


def check_rule(config: Config, draft: RuleDraft) -> RuleCheck:
    """What `AddRule` would do. No list is loaded, so a geodata category is taken on trust."""
    names = RouteNames([*config.nodes, *config.groups], config.subscriptions)
    try:
        rule = new_rule(
            draft.rule,
            draft.via,
            Scope(names, devices=config.devices, networks=config.networks, lists=config.lists),
        )
        rules, number, what = _placed(config.active, rule, draft.before)
    except RuleError as error:
        return RuleCheck(error=str(error))
    warnings = warnings_around(rules, number, config.active.mode)
    return RuleCheck(
        rule=rule.text,
        summary=[f"{what}: {summary.rule_route(config, rule)}"],
        warnings=[warning.text for warning in islice(warnings, MAX_DRAFT_WARNINGS)],
    )


def _placed(profile: Profile, rule: Rule, before: int | None) -> tuple[list[Rule], int, str]:
    """The list with the rule in it, the rule's number, and the change in words."""
    rules = list(profile.rules)
    if before is not None and not 1 <= before <= len(rules) + 1:
        raise RuleError(f"there is no rule {before}: pick from 1 to {len(rules) + 1}")
    index = len(rules) if before is None else before - 1
    what = f"Adds rule {index + 1}"
    for at, old in enumerate(rules):
        is_alike = old.condition == rule.condition and old.no_resolve == rule.no_resolve
        if is_alike and at not in profile.ends:
            what = f"Changes the action of rule {at + 1}"
            if rules.pop(at) == rule:
                what = f"Rule {at + 1} is already there"
            index = at if before is None else index - (at < index)
            if index != at:
                what += f", and moves to {index + 1}"
            break
    rules.insert(index, rule)
    return rules, index + 1, what
