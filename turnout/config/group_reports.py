"""What there is to say of a loaded configuration's groups and subscriptions."""

from turnout.config.errors import Problem
from turnout.config.model import Config


def member_warnings(config: Config) -> list[str]:
    """What subscriptions lack, and the names in use that they no longer have."""
    warnings = []
    for name, subscription in config.subscriptions.items():
        causes = [subscription.problem] if subscription.problem else []
        for gone in routes_named(config):
            if subscription.members and gone.startswith(f"{name}.") and gone not in config.nodes:
                causes.append(f"it has no node {gone} now, so what is sent there is refused")
        for group_name, group in config.groups.items():
            for gone in group.listed if subscription.members else ():
                if gone.startswith(f"{name}.") and gone not in config.nodes:
                    causes.append(f"it has no node {gone} now, so {group_name} does without it")
        warnings += [
            str(Problem(config.path, subscription.line, f"subscription {name}: {cause}"))
            for cause in causes
        ]
    return warnings


def routes_named(config: Config) -> list[str]:
    """The selection, and the actions that the active rules spell out."""
    named = [config.selected, *(rule.action for rule in config.active.rules)]
    return list(dict.fromkeys(filter(None, named)))


def describe_group(config: Config, name: str) -> str:
    group = config.groups[name]
    if name in config.subscriptions:
        return f"subscription, fastest of {len(group.nodes)}"
    return f"group, {group.pick} of {', '.join(group.listed)}"
