"""The configuration without its secrets, for those who may steer but cannot read the file."""

from turnout.config.model import Config
from turnout.control.messages import Outline, RuleInfo


def outline_of(config: Config) -> Outline:
    profile = config.active
    return Outline(
        config=str(config.path),
        revision=config.revision,
        profile=config.profile,
        enabled=profile.enabled,
        mode=profile.mode,
        selected=config.selected,
        rules=[
            RuleInfo(
                number=number,
                rule=rule.text,
                condition=rule.condition_text,
                action=rule.action_in(profile.mode),
                line=line,
            )
            for number, (rule, line) in enumerate(zip(profile.rules, profile.lines, strict=True), 1)
        ],
        nodes={name: node.describe() for name, node in config.nodes.items()},
    )
