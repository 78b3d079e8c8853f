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
from turnout.core.placement import effective_index, hidden_by_senders
from turnout.core.rules import Rule, default_action
from turnout.core.slips import hints_for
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
    for at, text in hidden_by_senders(profile.rules if profile.enabled else (), profile.mode):
        if not rows[at].warnings:
            rows[at].warnings.append(text)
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
        scope = Scope(names, devices=config.devices, networks=config.networks, lists=config.lists)
        rule = new_rule(draft.rule, draft.via, scope, draft.typed)
        rules, number, what = _placed(config.active, rule, draft)
    except RuleError as error:
        return RuleCheck(error=str(error), revision=config.revision)
    warnings = warnings_around(rules, number, config.active.mode)
    twin = _twin(config.active, rule)
    old = rule if twin is None else config.active.rules[twin]
    hints = hints_for(draft.rule) if draft.typed else []
    effect = summary.rule_effect(config, rule, rules if draft.typed or draft.lift else ())
    return RuleCheck(
        revision=config.revision,
        replaces=None if old == rule else old.text,
        rule=rule.text,
        summary=[f"{what}: {effect}"],
        warnings=[warning.text for warning in islice(warnings, MAX_DRAFT_WARNINGS)] + hints,
    )


def _twin(profile: Profile, rule: Rule) -> int | None:
    """The index of the permanent rule with the same condition."""
    for at, old in enumerate(profile.rules):
        is_alike = old.condition == rule.condition and old.no_resolve == rule.no_resolve
        if is_alike and at not in profile.ends:
            return at
    return None


def _placed(profile: Profile, rule: Rule, draft: RuleDraft) -> tuple[list[Rule], int, str]:
    """The list with the rule in it, the rule's number, and the change in words."""
    rules, before, at = list(profile.rules), draft.before, _twin(profile, rule)
    if before is not None and not 1 <= before <= len(rules) + 1:
        raise RuleError(f"there is no rule {before}: pick from 1 to {len(rules) + 1}")
    if before is None and draft.lift:
        before = effective_index(rules[:at], rule, profile.mode) + 1
    index = len(rules) if before is None else before - 1
    what = f"Adds rule {index + 1}"
    if at is not None:
        what = f"Changes the action of rule {at + 1}"
        if rules.pop(at) == rule:
            what = f"Rule {at + 1} is already there"
        index = at if before is None else index - (at < index)
        if index != at:
            what += f", and moves to {index + 1}"
    rules.insert(index, rule)
    return rules, index + 1, what
