"""The configuration without its secrets, for those who may steer but cannot read the file."""

from turnout.config.chains import describe_node
from turnout.config.groups import describe_group
from turnout.config.model import Config, Profile
from turnout.config.networks import circumstances_of
from turnout.config.profiles import DEFAULT_PROFILE, contents_of
from turnout.control.messages import GroupOutline, InForce, OffRuleInfo, Outcome, Outline, RuleInfo
from turnout.control.rule_rows import Row
from turnout.core.circumstances import Circumstances, has_circumstances
from turnout.core.networks import UNIDENTIFIED, Attachment
from turnout.core.verdict import DIRECT, TUNNEL

_IN_FORCE: dict[bool | None, InForce] = {True: "yes", False: "no", None: "unknown"}


def rule_infos(profile: Profile, row: type[Row], circumstances: Circumstances) -> list[Row]:
    return [
        row(
            number=number,
            rule=rule.text,
            condition=rule.condition_text,
            action=rule.action_in(profile.mode),
            line=line,
            in_force=_IN_FORCE[circumstances.allow(rule.condition)]
            if has_circumstances(rule.condition)
            else None,
            until=profile.ends.get(number - 1),
        )
        for number, (rule, line) in enumerate(zip(profile.rules, profile.lines, strict=True), 1)
    ]


def off_infos(profile: Profile) -> list[OffRuleInfo]:
    return [
        OffRuleInfo(
            number=number,
            rule=each.rule.text,
            condition=each.rule.condition_text,
            action=each.rule.action_in(profile.mode),
            line=each.line,
            until=each.end,
            after=each.index,
        )
        for number, each in enumerate(profile.off, 1)
    ]


def outcomes_of(config: Config) -> dict[str, Outcome]:
    """The actions that a group's choice, or lockdown, turns into something else."""
    is_locked = config.kill_switch == "lockdown"
    outcomes = {DIRECT: Outcome("blocked", "Blocked: lockdown")} if is_locked else {}
    for action, end in config.untunnelled_actions().items():
        group = config.selected if action == TUNNEL else action
        if end == DIRECT:
            outcomes[action] = outcomes.get(DIRECT, Outcome("direct", f"Direct: {group}"))
        else:
            outcomes[action] = Outcome("blocked", f"Blocked: {group}")
    return outcomes


def outline_of(config: Config, attachment: Attachment = UNIDENTIFIED) -> Outline:
    profile = config.active
    profiles = {DEFAULT_PROFILE: config.split_tunnel, **config.profiles}
    return Outline(
        config=str(config.path),
        revision=config.revision,
        profile=config.profile,
        enabled=profile.enabled,
        mode=profile.mode,
        selected=config.selected,
        rules=rule_infos(profile, RuleInfo, circumstances_of(config, attachment)),
        off=off_infos(profile),
        nodes={name: describe_node(config, name) for name in config.nodes}
        | {name: describe_group(config, name) for name in config.groups},
        groups={name: list(group.nodes) for name, group in config.groups.items()},
        subscriptions=list(config.subscriptions),
        profiles={name: contents_of(each) for name, each in profiles.items()},
        presets={name: list(categories) for name, categories in config.presets.items()},
        lists=list(config.lists),
        networks=list(config.networks),
        history=config.history,
        outcomes=outcomes_of(config),
        devices={name: list(ids) for name, ids in config.devices.items()},
        titles={**config.remarks, **{n: g.title for n, g in config.groups.items() if g.title}},
        group_outlines={
            name: GroupOutline(
                pick=group.pick,
                listed=list(group.listed),
                match=group.match,
                exclude=group.exclude,
                members=list(group.members),
                chosen=group.chosen,
            )
            for name, group in config.groups.items()
        },
    )
